"""Decode tokens per second of edits to a file: plainly, by default, and with a prediction."""

import argparse
import inspect
import textwrap

from benchmarks import systems
from benchmarks.workload import chat
from specserve_cli.flags import DEFAULT_DRAFT, DEFAULT_TARGET
from specserve_cli.measure import summarise

# Functions of the standard library, each with a name to change: the first has it once.
EDITS = ((inspect.cleandoc, "cleandoc"), (textwrap.indent, "prefix"), (inspect.unwrap, "memo"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default=DEFAULT_TARGET)
    pair = ("--target", parser.parse_args().target, "--draft", DEFAULT_DRAFT)
    with systems.specserve("up", *pair) as ours:
        for function, name in EDITS:
            code = f"```python\n{inspect.getsource(function)}```"
            task = (
                f"Rename `{name}` to `given`. Give the whole code, with its comments, and no more."
            )
            prompt, settings = chat(f"{code}\n{task}"), {"temperature": 0, "max_tokens": 300}
            kinds = ({"gamma": 0}, {}, {"prediction": code, "cache_prompt": False})
            runs = [ours(prompt, **settings, **options) for options in kinds]
            plain, default, predicted = (summarise([r])["decode_tokens_per_second"] for r in runs)
            usage = runs[-1].response.usage
            print(
                f"{name}: {plain:.1f} tokens/s plainly, {default / plain:.2f} times by default,",
                f"{predicted / plain:.2f} with a prediction, from which came",
                f"{usage.accepted_prediction_tokens} of {usage.completion_tokens} tokens",
                f"({usage.rejected_prediction_tokens} rejected)",
            )


if __name__ == "__main__":
    main()
