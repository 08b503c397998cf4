"""Decides each round whether to speculate, and tells the draft what time is worth.

Tokens per second are highest when each round maximises (expected tokens - rate * time), where rate
is the tokens per second being achieved. So the planner prices verified rows and drafting time in
tokens, and the draft, which knows its own confidence, builds the proposal worth most at those prices.
"""

import numpy as np

from orchestrator.costs import PassCosts
from specserve import limits, v1

_NODES = np.arange(limits.MAX_TREE_NODES + 1)
_EXPLORING = 0.015  # share of plain decoding's time that may be lost to trying speculation again
_PLAIN_EVERY = 150  # passes; a plain round now and then keeps the comparison honest
_EXPECTED_TOKENS = 128  # still to come, when weighing the cost of the draft reading a prompt
_MEMORY = 0.97  # of the averages, per round


class Planner:
    """One for each target replica. What it learns is soft state: it makes for speed, nothing else."""

    def __init__(self) -> None:
        self.costs = PassCosts()
        self._trip_ms = 0.0  # of a Verify, outside its pass
        self._catch_up_ms_per_token = 0.0
        # Recent speculative rounds, in units of a plain round. They start hopeful.
        self._tokens, self._time = 6.0, 4.0
        self._credit_ms = 0.0

    @property
    def speedup(self) -> float:
        return self._tokens / self._time

    def plan(self, load: int, unread: int, remaining: int) -> v1.Prices | None:
        """Prices for this round's proposal, or None for plain decoding.

        `load` requests share the target, and the draft has yet to read `unread` tokens.
        """
        if load == 1 and self.costs.passes_since(1) > _PLAIN_EVERY:
            return None
        times = self._round_ms(load, _NODES)
        plain_ms, catch_up_ms = times[0], unread * self._catch_up_ms_per_token
        saved_ms = (1 - 1 / self.speedup) * plain_ms * min(remaining, _EXPECTED_TOKENS)
        if not plain_ms or (saved_ms <= catch_up_ms and self._credit_ms <= catch_up_ms):
            return None
        rate = max(1.0, self.speedup) / plain_ms
        prices = (times[1:] - plain_ms) * rate
        return v1.Prices(nodes=_affordable(prices), millisecond=rate)

    def observe_verify(self, verdict: v1.VerifyResponse, call_ms: float) -> None:
        last_pass = verdict.last_pass
        self.costs.observe(last_pass.rows, last_pass.model_ms + last_pass.sampling_ms)
        trip_ms = max(0.0, call_ms - verdict.total_ms)
        self._trip_ms += 0.1 * (min(trip_ms, 2 * self._trip_ms + 1) - self._trip_ms)

    def observe_plain(self, load: int) -> None:
        earned = _EXPLORING * self._round_ms(load, _NODES[:1])[0]
        self._credit_ms = min(self._credit_ms + earned, 10_000)

    def observe_speculation(self, load: int, nodes: int, tokens: int, draft_ms: float) -> None:
        """`draft_ms` is the wait for the proposal, less any catching up."""
        plain_ms, verify_ms = self._round_ms(load, np.array([0, nodes]))
        if self.speedup <= 1:
            self._credit_ms -= max(0, draft_ms + verify_ms - tokens * plain_ms)
        # One stall must not turn speculation off.
        spent = min((draft_ms + verify_ms) / plain_ms, 3 * self._time * (1 - _MEMORY) + 3)
        self._tokens = self._tokens * _MEMORY + tokens
        self._time = self._time * _MEMORY + spent

    def observe_catch_up(self, tokens: int, ms: float) -> None:
        if self.speedup <= 1:
            self._credit_ms -= ms
        self._catch_up_ms_per_token += 0.3 * (ms / tokens - self._catch_up_ms_per_token)

    def _round_ms(self, load: int, nodes: np.ndarray) -> np.ndarray:
        """The target's time if each of `load` requests sent this many nodes."""
        return self.costs.estimate(load * (nodes + 1)) + self._trip_ms


def _affordable(prices: np.ndarray) -> list[float]:
    """Leave out sizes that could not pay even if nearly every node were kept."""
    pays = np.flatnonzero(prices < 0.9 * _NODES[1:])
    result: list[float] = prices[: pays[-1] + 1].tolist() if len(pays) else []
    return result
