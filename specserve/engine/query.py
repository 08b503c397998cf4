"""How a service talks to the engine.

A call is served by a *program*: a generator that adds guesses to its sequence's tree, yields a
`Query`, and is sent the `Answer`. The engine batches the queries of all programs into passes.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from specserve import v1
from specserve.protocol.decoding import Decoding
from specserve.protocol.noise import Stream

T = TypeVar("T")


@dataclass(frozen=True)
class Query:
    """Compute what the sequence lacks, and sample after each of its last `rows` slots."""

    decoding: Decoding
    rows: int = 1
    candidates: int = 1
    stream: Stream = Stream.SHARED
    # Then add the last row's best candidate to the tree and sample after it, this many times,
    # with no wait for the device in between. The answer has a row for each.
    further_steps: int = 0
    # The q of the guess that follows each row but the last: asks for `Answer.residuals`.
    guesses: Sequence[v1.Distribution] = ()
    logprobs: int | None = None  # alternatives in `Answer.logprobs`


class Residual(NamedTuple):
    p: float  # of the guessed token
    token: int  # a sample of normalised max(0, p - q)


@dataclass
class Answer:
    """`tokens`, `scores` and `probabilities` are [row][candidate]: see `Ranking`."""

    tokens: list[list[int]] = field(default_factory=list)
    scores: list[list[float]] = field(default_factory=list)
    probabilities: list[list[float]] = field(default_factory=list)
    residuals: list[Residual] = field(default_factory=list)
    logprobs: list[dict[int, float]] = field(default_factory=list)  # the likeliest come first
    last_pass: v1.Pass = field(default_factory=v1.Pass)


Program = Generator[Query, Answer, T]
