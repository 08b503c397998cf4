"""The time for each token in each HTTP dialect, with and without tools, over that of plain chat.

The models are so tiny that the orchestrator's own work shows. They never open a call.
"""

import argparse
import asyncio
import itertools
import json
import statistics
import tempfile
import time

from benchmarks import systems
from tests.support import tiny
from tests.support.talking import FAMILIES, WEATHER

TOKENS = 300
# So that it neither ends nor thinks, and each token is a letter.
_LETTERS = {tiny.byte_level_tokenizer().token_to_id(letter): 20 for letter in "abcdefgh"}


def bodies(count):
    """By dialect, its path and a body with this many tools."""
    tools = [WEATHER | {"name": f"weather_{index}"} for index in range(count)]
    messages = {"messages": [{"role": "user", "content": "Well?"}]}
    own = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in tools]
    nested = [{"type": "function", "function": tool} for tool in tools]
    return {
        "chat": ("/v1/chat/completions", messages | {"tools": nested}),
        "responses": ("/v1/responses", {"input": "Well?", "tools": tools}),
        "messages": ("/v1/messages", messages | {"tools": own}),
    }


async def stream(port, path, data):
    """When its first and its last bytes came. A lighter client than any SDK."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
    writer.write(f"{head}content-length: {len(data)}\r\n\r\n".encode() + data)
    opening, first = await reader.read(2**16), time.perf_counter()
    assert opening.startswith(b"HTTP/1.1 200"), opening
    await reader.read()
    writer.close()
    return first, time.perf_counter()


async def measure(port, path, body, streams):
    """Seconds until the first token, and in all."""
    body = body | {"stream": True, "max_tokens": TOKENS, "logit_bias": _LETTERS, "gamma": 3}
    encoded = [json.dumps(body | {"seed": seed}).encode() for seed in range(streams)]
    started = time.perf_counter()
    times = await asyncio.gather(*(stream(port, path, data) for data in encoded))
    return min(first for first, _ in times) - started, max(end for _, end in times) - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 128])
    parser.add_argument("--tools", type=int, nargs="+", default=[0, 1, 200])
    arguments, family = parser.parse_args(), FAMILIES["hermes"]
    cases = {(name, n): each for n in arguments.tools for name, each in bodies(n).items()}
    # The template leaves the tools out, since a longer prompt would slow the model itself.
    template = family.template.replace("{{ tools | tojson }}", "{{ (tools | tojson)[:0] }}")
    with tempfile.TemporaryDirectory() as folder:
        tiny.save_model(folder, tokenizer=family.tokenizer, template=template)
        with systems.specserve("up", "--target", folder, "--draft", folder, "--threads", 1) as ours:
            for streams in arguments.streams:
                times, plain = {case: [] for case in cases}, cases["chat", arguments.tools[0]]
                for _, case in itertools.product(range(15 if streams < 8 else 7), cases):
                    # Side by side, since the machine's speed drifts.
                    (_, base), (first, whole) = (
                        asyncio.run(measure(ours.http_port, *each, streams))
                        for each in (plain, cases[case])
                    )
                    times[case].append((first, whole / base))
                medians = {
                    c: [*map(statistics.median, zip(*t, strict=True))] for c, t in times.items()
                }
                for (name, count), (first, ratio) in medians.items():
                    title = f"{streams} streams, {name}, {count} tools:"
                    print(
                        title, f"{ratio:.2f}, first token after {first * 1000:.1f} ms", flush=True
                    )


if __name__ == "__main__":
    main()
