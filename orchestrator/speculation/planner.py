"""Decides each round whether to speculate, and tells the draft what time is worth.

Tokens per second are highest when each round maximises (expected tokens - rate * time), where rate
is the tokens per second being achieved. So the planner prices verified rows and drafting time in
tokens, and the draft, which knows its own confidence, builds the best proposal at those prices.
"""

import numpy as np

from orchestrator.speculation.costs import PassCosts
from orchestrator.speculation.odds import Odds
from specserve import v1
from specserve.protocol import limits

_NODES = np.arange(limits.MAX_TREE_NODES + 1)
_PLAIN_EVERY = 200  # passes; a plain round now and then keeps the comparison honest
_FIRST_PASSES = 3  # of a new target, that show what its rows cost before a batch bets on them
_FEW = 3  # requests; with more, no size of pass comes often enough to put a hopeful price right
_USUAL_UNREAD = 16  # more tokens than a round usually adds
_BEST_ACCEPTANCE = 0.9
_FAIR_ACCEPTANCE, _FAIR_DRAFT_COST = 0.75, 0.15  # assumed until seen; the cost is in plain rounds


class Planner:
    """One for each target replica. `load` is always the number of requests that share it."""

    def __init__(self) -> None:
        self._costs = PassCosts()
        self._last_pass = v1.Pass()
        self._trip_ms = 0.0  # of a Verify, outside the target
        self._catch_up_ms_per_token = 0.0
        self._odds: dict[int, Odds] = {}  # by the magnitude of the load

    def plan(
        self, load: int, unread: int, remaining: int, draft_trip_ms: float
    ) -> v1.Prices | None:
        """Prices for this round's proposal, or None for plain decoding.

        The draft has yet to read `unread` tokens, and at most `remaining` are still to come.
        """
        if load == 1 and self._costs.passes_since(1) > _PLAIN_EVERY:
            return None
        if load > 1 and self._costs.passes < _FIRST_PASSES:
            return None
        estimate = self._costs.lowest if load <= _FEW else self._costs.likely
        times = estimate(load * (_NODES + 1)) + self._trip_ms
        plain_ms = times[0]
        could_pay = np.flatnonzero(times[1:] - plain_ms < plain_ms * _BEST_ACCEPTANCE * _NODES[1:])
        if not len(could_pay):
            return None
        if (odds := self._odds.get(load.bit_length())) is None:
            odds = self._odds[load.bit_length()] = _first_odds(load, times, draft_trip_ms)
        is_new = unread > _USUAL_UNREAD
        catch_up_ms = is_new * unread * self._catch_up_ms_per_token
        if not odds.admit(plain_ms / load, remaining, catch_up_ms, is_new):
            return None
        rate = max(1.0, odds.speedup) / plain_ms
        prices = (times[1 : could_pay[-1] + 2] - plain_ms) * rate
        return v1.Prices(nodes=prices.tolist(), millisecond=rate)

    def verify_ms(self, load: int, nodes: int) -> float:
        """The target's time if each request sent this many nodes."""
        return float(self._costs.likely(load * (_NODES[nodes] + 1))) + self._trip_ms

    def observe_verify(self, verdict: v1.VerifyResponse, call_ms: float) -> None:
        last_pass = verdict.last_pass
        if last_pass != self._last_pass:  # each request of a batch reports the same pass
            self._costs.observe(last_pass.rows, last_pass.model_ms + last_pass.sampling_ms)
            self._last_pass = last_pass
        trip_ms = max(0.0, call_ms - verdict.total_ms)
        self._trip_ms += 0.1 * (min(trip_ms, 2 * self._trip_ms + 1) - self._trip_ms)

    def observe_plain(self, load: int) -> None:
        if odds := self._odds.get(load.bit_length()):
            odds.add_plain(load, self.verify_ms(load, 0))

    def observe_speculation(self, load: int, nodes: int, tokens: int, draft_ms: float) -> None:
        """`draft_ms` is the wait for the proposal, less any catching up."""
        if odds := self._odds.get(load.bit_length()):
            plain_ms, verify_ms = self.verify_ms(load, 0), self.verify_ms(load, nodes)
            odds.add_speculation(load, plain_ms, tokens, draft_ms, verify_ms)

    def observe_catch_up(self, tokens: int, ms: float) -> None:
        if tokens > _USUAL_UNREAD:  # a wait behind other prompts must not pass for this one's cost
            most = 1.3 * self._catch_up_ms_per_token or np.inf
            self._catch_up_ms_per_token = min(ms / tokens, most)


def _first_odds(load: int, times: np.ndarray, draft_trip_ms: float) -> Odds:
    """Those of the best short chain from a fair draft. `times` are of a round, by its nodes."""
    tokens, steps_ms = 1 + np.cumsum(_FAIR_ACCEPTANCE ** _NODES[1:8]), _FAIR_DRAFT_COST * times[0]
    speedup = float(np.max(tokens * times[0] / (times[1:8] + steps_ms + draft_trip_ms)))
    return Odds(load, min(speedup, 1.5), steps_ms / load + draft_trip_ms)
