"""Times passes of one model inside the engine, with no services around it."""

import argparse
import statistics
import time

import torch

from specserve.engine.devices import open_device
from tests.support.engine import Sequence, open_runner, prepare


def time_passes(runner, context, row_counts, repeats):
    """Median milliseconds of a pass of each size, after `context` tokens."""
    sequence = Sequence(runner)
    sequence.extend(torch.randint(1000, (context + 1,)).tolist())
    while count := min(runner.ops.chunk_rows, sequence.pending - 1):
        prepare(runner, [(sequence, count, 0)])()

    times = {rows: [] for rows in row_counts}
    for _ in range(repeats):  # interleaved, so that a noisy moment hits every size alike
        for rows in row_counts:
            sequence.extend([], tree=[(node, node - 1) for node in range(rows - 1)])
            started = time.perf_counter()
            runner.ops.download([prepare(runner, [(sequence, rows, rows)])()[:1, :1]])()
            times[rows].append((time.perf_counter() - started) * 1000)
    sequence.release()
    return {rows: statistics.median(values) for rows, values in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", action="store_true", help="quantise, as the draft service does")
    parser.add_argument("--contexts", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 6, 8, 12, 16, 24])
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()

    runner = open_runner(arguments.model, open_device(), None, arguments.draft)
    for context in arguments.contexts:
        times = time_passes(runner, context, arguments.rows, arguments.repeats)
        print(f"context {context}:", *(f"{rows} rows {ms:.2f} ms |" for rows, ms in times.items()))


if __name__ == "__main__":
    main()
