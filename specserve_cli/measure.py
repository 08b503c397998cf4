"""Times streams at the client, and sums the times up."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from specserve import v1
from specserve.client import Client
from specserve.responses import acceptance_rate, join_responses


@dataclass
class Timed:
    """One stream. Decoding is everything after the first message."""

    started: float
    first: float
    ended: float
    tokens: int
    decoded: int
    response: v1.GenerateResponse = field(default_factory=v1.GenerateResponse)


def time_stream(token_counts: Iterable[int]) -> Timed:
    """`token_counts` must send its request when first iterated."""
    started = time.perf_counter()
    arrivals = [(time.perf_counter(), count) for count in token_counts if count]
    tokens = sum(count for _, count in arrivals)
    return Timed(started, arrivals[0][0], arrivals[-1][0], tokens, tokens - arrivals[0][1])


def time_request(client: Client, request: dict[str, Any]) -> Timed:
    parts: list[v1.GenerateResponse] = []

    def counts() -> Iterable[int]:
        for part in client.stream(**request):
            parts.append(part)
            yield len(part.token_ids)

    timed = time_stream(counts())
    timed.response = join_responses(parts)
    return timed


def summarise(runs: Sequence[Timed]) -> dict[str, Any]:
    def percentiles(values: list[float]) -> dict[str, float]:
        return {f"p{q}": float(np.percentile(values or [0], q)) for q in (50, 90, 99)}

    seconds = sum(run.ended - run.first for run in runs)
    rounds = sum(max(0, run.response.timings.rounds - 1) for run in runs)
    per_token = [(run.ended - run.first) / run.decoded * 1000 for run in runs if run.decoded]
    span = max(run.ended for run in runs) - min(run.started for run in runs)
    summary = {
        "requests": len(runs),
        "tokens": sum(run.tokens for run in runs),
        "decode_tokens_per_second": sum(run.decoded for run in runs) / seconds if seconds else 0,
        "total_tokens_per_second": sum(run.tokens for run in runs) / span,
        "first_token_ms": percentiles([(run.first - run.started) * 1000 for run in runs]),
        "token_ms": percentiles(per_token),
        "acceptance_rate": acceptance_rate([o for run in runs for o in run.response.origins]),
    }
    if rounds:
        parts = {
            name: sum(getattr(run.response.timings, f"{name}_ms") for run in runs) / rounds
            for name in ("draft", "verify", "sampling", "rpc")
        }
        summary["tokens_per_round"] = sum(run.decoded for run in runs) / rounds
        summary["round_ms"] = parts | {
            "idle": max(0, seconds * 1000 / rounds - sum(parts.values()))
        }
    return summary
