"""Decides what a batch may spend on speculation, and tells the draft what time is worth.

Tokens per second are highest when each round maximises (expected tokens - rate * time), where rate
is the tokens per second being achieved. So rows and drafting time get a price in tokens, and the
draft, which knows its own confidence, builds the best proposals at those prices.

Every bet is paid from a balance: the time that speculation has saved, plus a small share of all the
target's time. So it cannot have lost more than that share, counted from the first request on.
"""

from dataclasses import dataclass, field

import numpy as np

from orchestrator.fleet.sessions import Answer
from orchestrator.speculation.costs import MAX_ROWS, PassCosts
from specserve import v1
from specserve.estimates import follow
from specserve.protocol.limits import MAX_GAMMA, MAX_TREE_NODES

_ALLOWANCE, _EXPLORING = 0.03, 0.01  # shares of the time: while it wins, and while it loses
_AT_RISK = 0.3  # of the funds, in one round. Once they are gone, the draft falls behind.
_IN_STEP = 0.8  # of what a batch gains on average, that its slowest request gains too
_LAG = 0.5  # plain rounds that it may fall behind even so, for each doubling of the load
_MAKE_UP = 0.15  # of the gain still to come, that is trusted to make up for that
_UNSEEN_WAIT = 1.3  # the target's own host and the writes to clients add to the wait
_HOST_NODE_MS = 0.012  # what a node costs the three hosts, which a GPU's own time leaves out
_SCORING_MS = 50.0
_MOST_STEPS, _STEPS_MS = 4, 64.0  # in one call of plain decoding, which a new request waits for
_MOST_SAVED_MS = 10_000.0
_MEMORY, _PRIOR_ROUNDS = 0.98, 3.0
_PLAIN_EVERY = 200  # passes; a plain round now and then keeps the comparison honest
_FEW = 3  # requests; with more, no size of pass comes often enough to put a hopeful price right
_EXPECTED_TOKENS = 128  # still to come, when weighing the cost of the draft's prefill
LEAST_TOKENS = 32  # of a prompt's end, that are worth drafting from
_BEST_ACCEPTANCE, _FAIR_ACCEPTANCE = 0.9, 0.75
_LEAST_HOPE = 1.1  # for a speedup. Near 1, no prefill would seem worth it, and nothing be learnt.
_FAIR_DRAFT = 0.12  # its cost over the target's, until that has been seen


@dataclass
class Drafted:
    """What a round has spent on its proposals, and what it got."""

    load: int
    is_hidden: bool  # behind the pass of another half-batch
    has_planned: bool  # some request leaves gamma to the planner
    planned: int = 0  # those of them that could have a draft now
    lacking: list[int] = field(default_factory=list)  # tokens, for each that the draft trails
    sharers: int = 0  # those that were drafted for
    can_draft_ahead: bool = False  # its one request has an idle draft on other hardware
    is_plain: bool = True  # no draft was asked, and none drafts ahead
    rows: int = 0  # of the pass, without their nodes
    call_ms: float = 0.0  # what a round loses by not sharing its call with other plain steps
    nodes: int = 0
    kept: int = 0
    waited_ms: float = 0.0
    trip_ms: float = 0.0  # the part of that spent in transit
    prefill_ms: float = 0.0  # the part spent on prompts


@dataclass
class Plan:
    prices: v1.Prices
    verify_ms: np.ndarray  # the target's part of the round, by its number of nodes
    can_wait: bool  # for the draft; if not, only what was drafted ahead is used
    left_ms: float  # of the balance, for prefills
    joining: int  # requests that must share that
    draft_budget_ms: float
    token_ms: float  # of the draft's prefill
    saving_ms: float  # hoped for on each token of a request

    def affordable_tokens(self, remaining: int) -> int:
        worth_ms = self.saving_ms * min(remaining, _EXPECTED_TOKENS) / 2
        share_ms = self.left_ms / max(1, self.joining)
        # A long prefill costs more for each token, and must leave enough to use it.
        share_ms = max(share_ms / 2, min(share_ms, LEAST_TOKENS * self.token_ms))
        return int(min(share_ms, worth_ms) / self.token_ms + 0.5)

    def spend(self, tokens: int) -> bool:
        if can := (tokens - 1) * self.token_ms <= self.left_ms:
            self.left_ms, self.joining = self.left_ms - tokens * self.token_ms, self.joining - 1
        return can


@dataclass
class _Record:
    """Decaying sums over the speculative rounds at one load. Time counts in plain rounds."""

    tokens: float
    time: float = _PRIOR_ROUNDS
    draft_ms: float = 0.0  # 0 until a round has been seen
    credit_ms: float = 0.0  # for trying again while it loses

    @property
    def speedup(self) -> float:
        return self.tokens / self.time


class Planner:
    """One for each target."""

    def __init__(self) -> None:
        self.costs = PassCosts()
        self.balance_ms = 0.0
        self.draft_trip_ms = self._trip_ms = self._token_ms = 0.0
        self._others = 0  # rows of other orchestrators in the last pass
        self._records: dict[int, _Record] = {}  # by the magnitude of the load

    def is_hopeful(self, load: int) -> bool:
        """Whether to keep the draft supplied. For a few requests, that costs next to nothing."""
        record = self._records.get(load.bit_length())
        return load <= _FEW or record is None or record.speedup > 1

    def plan(self, drafted: Drafted, rows: int, certain_tokens: int, room: int) -> Plan | None:
        """None for plain decoding. At least `certain_tokens` follow in all; `room` at most each."""
        load, costs, drafted.rows = drafted.load, self.costs, rows + self._others
        if not costs.has_seen(drafted.rows, within=_PLAIN_EVERY):
            return None
        nodes = np.arange(min(MAX_TREE_NODES * drafted.planned, MAX_ROWS) + 1)
        likely = self._ms(drafted.rows + nodes)
        times = self._ms(drafted.rows + nodes, at_best=True) if load <= _FEW else likely
        drafted.call_ms = self._trip_ms * (1 - 1 / self.plain_steps(drafted.rows))
        plain_ms, extra_ms = float(likely[0]) - drafted.call_ms, times[1:] - times[0]
        record = self._record(load, likely)
        gain = 1 - 1 / max(record.speedup, _LEAST_HOPE)

        draft_ms = record.draft_ms or _FAIR_DRAFT * plain_ms + (self.draft_trip_ms or self._trip_ms)
        token_ms = self._token_ms or _FAIR_DRAFT * costs.prefill_row_ms
        # A few alone would bear the whole cost of the draft's steps, so save up until all can join.
        joining = drafted.lacking if len(drafted.lacking) >= drafted.planned / 2 else []
        trip_ms = 0.0 if drafted.is_hidden else self.draft_trip_ms  # which a hit never shows
        stake_ms = max(draft_ms, trip_ms) + sum(joining) * token_ms
        # Near the end, a batch's slowest request has no time to recover, so hold back its loss.
        free_ms = self.balance_ms - plain_ms * max(0, _LAG * np.log2(load) - _MAKE_UP * room * gain)
        if wins := record.speedup > 1:  # what is sure to be earned may be spent now
            sure_rounds = min(certain_tokens / load, _EXPECTED_TOKENS)
            funds_ms = free_ms + _ALLOWANCE * plain_ms * sure_rounds
        else:
            record.credit_ms = min(record.credit_ms, 2 * stake_ms + plain_ms)
            funds_ms = min(free_ms, record.credit_ms)
        funds_ms -= drafted.call_ms
        left_ms, spare_ms = funds_ms - draft_ms, funds_ms - stake_ms
        could_pay = extra_ms < plain_ms / load * _BEST_ACCEPTANCE * nodes[1:]
        # A bet on fewer nodes than requests cannot pay for the draft's step.
        worst_ms = costs.at_most(drafted.rows, np.maximum(nodes[1:], load))
        if not (can_wait := spare_ms >= worst_ms[0]) and wins and drafted.can_draft_ahead:
            spare_ms = funds_ms
        if load <= _FEW:  # in a crowd, hits and misses even out
            spare_ms = min(spare_ms, max(_AT_RISK * spare_ms, worst_ms[0]))
        (sizes,) = (could_pay & (worst_ms <= spare_ms)).nonzero()
        if not len(sizes):
            return None

        rate = max(1.0, record.speedup) * load / plain_ms
        prices = ((extra_ms + _HOST_NODE_MS * nodes[1:])[: sizes[-1] + 1] * rate).tolist()
        return Plan(
            v1.Prices(nodes=prices, millisecond=rate / (2 if drafted.is_hidden else 1)),
            likely,
            can_wait=bool(can_wait),
            left_ms=left_ms,
            joining=len(joining),
            draft_budget_ms=min(draft_ms + spare_ms, plain_ms if drafted.is_hidden else np.inf),
            token_ms=token_ms,
            saving_ms=gain * plain_ms / load,
        )

    def plain_steps(self, rows: int) -> int:
        """Quick passes share the cost of a call."""
        is_known = self.costs.has_seen(rows, within=_PLAIN_EVERY)
        return min(max(1, int(_STEPS_MS / self.costs.ms(rows))), _MOST_STEPS) if is_known else 1

    def best_chain(self, load: int, chance: float) -> int:
        """The length that gives most tokens a second, if each is kept with that chance."""
        if not self.costs.passes:
            return 1
        lengths = np.arange(1, MAX_GAMMA + 1)
        times = self._ms(self._others + load * (1 + lengths), at_best=load <= _FEW)
        return int(lengths[np.argmax((1 + np.cumsum(chance**lengths)) / times)])

    def most_scored(self) -> int:
        """How many prompts a round may score, so that it holds others up as a prefill would."""
        chain_ms = self.costs.prefill_row_ms * MAX_TREE_NODES if self.costs.passes else np.inf
        return max(2, int(_SCORING_MS / chain_ms))

    def should_split(self, rows: int, away_ms: float) -> bool:
        """Whether two passes of half the rows take no longer than one and the wait for the next."""
        half, whole = self.costs.ms(np.array([max(1, rows // 2), max(2, rows)]), at_best=True)
        return bool(2 * half - whole < _UNSEEN_WAIT * away_ms)

    def observe_draft(self, answer: Answer) -> None:
        self.draft_trip_ms = follow(self.draft_trip_ms, answer.trip_ms)
        if answer.prefill_rows:
            self._token_ms = follow(self._token_ms, answer.prefill_ms / answer.prefill_rows)

    def observe(self, answer: Answer, drafted: Drafted) -> None:
        load, busy_ms = drafted.load, answer.model_ms + answer.sampling_ms
        for report in answer.passes:
            self.costs.observe(report.rows, report.model_ms + report.sampling_ms)
            self._others = max(0, report.sequences - load)
        self._trip_ms = follow(self._trip_ms, answer.trip_ms)
        if not drafted.has_planned:
            return
        record, saved_ms = self._records.get(load.bit_length()), -drafted.prefill_ms
        if not (drafted.is_plain or drafted.sharers):
            saved_ms -= drafted.call_ms
        if record and drafted.sharers:
            saved_ms += self._learn(record, drafted)
        elif record and record.time > _PRIOR_ROUNDS:  # so that a few trials can outweigh old losses
            record.tokens, record.time = record.tokens * _MEMORY, record.time * _MEMORY
        self.balance_ms = min(self.balance_ms + _ALLOWANCE * busy_ms + saved_ms, _MOST_SAVED_MS)
        if record:  # a winner's credit is full, so that a short run of misses does not stop it
            credit_ms = record.credit_ms + _EXPLORING * busy_ms + saved_ms
            record.credit_ms = np.inf if record.speedup > 1 else credit_ms

    def _ms(self, rows: np.ndarray, at_best: bool = False) -> np.ndarray:
        return self.costs.ms(rows, at_best) + self._trip_ms

    def _learn(self, record: _Record, drafted: Drafted) -> float:
        """Returns the milliseconds saved."""
        bare_ms, verify_ms = self._ms(drafted.rows + np.array([0, drafted.nodes])).tolist()
        plain_ms = bare_ms - drafted.call_ms
        draft_ms = max(0.0, drafted.waited_ms - drafted.prefill_ms)
        if record.draft_ms and record.speedup > 1:  # one stall must not turn speculation off
            draft_ms = min(draft_ms, 3 * max(record.draft_ms, plain_ms))
        if drafted.is_hidden:
            draft_ms = max(0.0, draft_ms - verify_ms) / 2
        record.draft_ms = follow(record.draft_ms, max(draft_ms, 1e-3))
        # A batch lasts as long as its slowest request. Tokens of the others may save only rows.
        mean_ms = plain_ms / drafted.load
        row_ms = min(mean_ms, (verify_ms - bare_ms) / max(1, drafted.nodes))
        in_step = 1 if drafted.load == 1 else _IN_STEP * (drafted.sharers / drafted.planned) ** 2
        worth_ms = plain_ms + drafted.kept * (row_ms + (mean_ms - row_ms) * in_step)
        record.tokens = record.tokens * _MEMORY + worth_ms / plain_ms
        record.time = record.time * _MEMORY + (draft_ms + verify_ms) / plain_ms
        return float(worth_ms - draft_ms - verify_ms)

    def _record(self, load: int, times: np.ndarray) -> _Record:
        """Until a round is seen, that of the best short chain from a fair draft."""
        record = self._records.setdefault(load.bit_length(), _Record(_PRIOR_ROUNDS))
        if not record.draft_ms:
            depths = np.arange(1, 5)
            tokens = 1 + np.cumsum(_FAIR_ACCEPTANCE**depths) * (1 if load == 1 else _IN_STEP)
            round_ms = times[np.minimum(depths * load, len(times) - 1)] + _FAIR_DRAFT * times[0]
            hope = np.max(tokens * times[0] / (round_ms + self.draft_trip_ms))
            record.tokens = record.time * min(float(hope), 1.5)
        return record
