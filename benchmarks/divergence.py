"""How far rounding the activations moves a quantised model, here and in llama.cpp.

Each is compared with itself on the same weights in float32, by llama-perplexity's method: the mean
KL divergence over the second half of each chunk of the text.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path

import torch

from benchmarks.workload import Workload, tokenizer
from specserve.engine.devices import open_device
from tests.support.engine import open_runner, prefill

CHUNK = 512


def ours(quantised, exact, tokens):
    def logprobs(file):
        runner = open_runner(file, open_device("cpu"), cache_bytes=2**29)
        starts = range(0, len(tokens), CHUNK)
        rows = (prefill(runner, tokens[at : at + CHUNK])[CHUNK // 2 : -1] for at in starts)
        return torch.cat([torch.stack(chunk).double().log_softmax(1) for chunk in rows])

    p, q = logprobs(exact), logprobs(quantised)
    return float((p.exp() * (p - q)).sum(1).mean())


def theirs(programs, quantised, exact, text, chunks):
    command = [programs / "llama-perplexity", "-f", text, "-c", CHUNK, "--chunks", chunks]
    command += ["--kl-divergence-base", text.with_suffix(".logits")]
    run(*command, "-m", exact, "-ctk", "f32", "-ctv", "f32", "-fa", "off")
    return float(
        re.search(r"Mean +KLD: +(\S+)", run(*command, "-m", quantised, "--kl-divergence"))[1]
    )


def run(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="the default target as GGUF")
    parser.add_argument("--questions", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--programs", type=Path, required=True, help="llama.cpp's bin folder")
    parser.add_argument("--chunks", type=int, default=2)
    arguments = parser.parse_args()
    programs, chunks = arguments.programs, arguments.chunks
    document = Workload(arguments.questions).document(0, (chunks + 1) * CHUNK)
    for file in arguments.files:
        with tempfile.TemporaryDirectory() as folder:
            exact, text = Path(folder, "exact.gguf"), Path(folder, "text.txt")
            text.write_text(document)
            run(programs / "llama-quantize", "--allow-requantize", file, exact, "F32")
            figures = {
                "specserve": ours(file, exact, tokenizer().encode(document)[: chunks * CHUNK]),
                "llama.cpp": theirs(programs, file, exact, text, chunks),
            }
        print(file.name, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
