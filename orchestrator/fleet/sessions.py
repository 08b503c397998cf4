"""A request's session on one replica, and the batch that brings many up to date."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from orchestrator.fleet.replica import Replica
from specserve import v1
from specserve.errors import NotFound, SpecserveError, from_number
from specserve.protocol import limits
from specserve.protocol.hidden_states import StateLog

_BATCH_BYTES = limits.MAX_REQUEST_BYTES // 2
_ENDING_TOKENS = 256  # so that those of all sessions fit in the other half of a message
_RELEASE_DELAY_SECONDS = 0.002  # in which the next batch may take it along
_RELEASE_SECONDS = 900.0  # it may queue behind a pass, and timing out would end other sessions


class Session:
    __slots__ = (
        "has_new_opening",
        "model",
        "number",
        "opening",
        "replica",
        "sent",
        "skipped",
        "states",
        "tokenizer_id",
        "tokens",
    )

    def __init__(self, replica: Replica[Any], opening: v1.Opening, tokens: list[int]) -> None:
        """`tokens` is the request's own list, which grows."""
        self.replica, self.model = replica, replica.model
        self.opening, self.tokens = opening, tokens
        self.number = next(replica.numbers)
        self.sent = 0  # of those tokens, that the replica is believed to have
        self.skipped = 0  # leading ones that it is not sent
        self.has_new_opening = False
        self.states: StateLog | None = None  # that go with the tokens, to a head
        self.tokenizer_id = b""  # for a draft that translates
        replica.load += 1

    @property
    def unsent(self) -> int:
        return len(self.tokens) - (self.sent or self.skipped)

    def send_ending(self) -> None:
        """Before it closes, so that a draft remembers the whole output."""
        if self.sent and self.replica.link.takes_batches:
            rest = self.tokens[self.sent : self.sent + _ENDING_TOKENS]
            self.replica.endings.append(v1.Ending(session=self.number, tokens=rest))

    def close(self) -> None:
        """If the replica is not reached, the session ends with its stream or its time-to-live."""
        replica = self.replica
        replica.load -= 1
        replica.releases.append(self.number)
        if len(replica.releases) == 1:
            replica.spawn(_flush_releases(replica))


class Answer(NamedTuple):
    """With the times of its passes added up."""

    response: Any
    started: float
    call_ms: float
    trip_ms: float  # the part of that spent in transit
    unanswered: dict[int, SpecserveError | None]  # by entry; None: deferred
    passes: list[v1.Pass]
    model_ms: float
    sampling_ms: float
    prefill_rows: int
    prefill_ms: float


def fill(request: Any, sessions: Sequence[Session], entry_bytes: int = 0) -> int:
    """Add as many leading sessions as a message holds, at least one, and return how many."""
    keeps: list[int] = []
    counts: list[int] = []
    tokens: list[int] = []
    batch, room = request.batch, _BATCH_BYTES
    for session in sessions:
        start = session.sent or session.skipped
        new = session.tokens[start:]
        if log := session.states:
            first, rows = log.read(start, len(session.tokens), _BATCH_BYTES)
            if len(rows) + log.row_bytes > _BATCH_BYTES:  # the rest take another message
                del new[first - start + len(rows) // log.row_bytes :]
            room -= len(rows)
        opens = not session.sent or session.has_new_opening
        room -= 4 * len(new) + entry_bytes + (session.opening.ByteSize() if opens else 0)
        if room < 0 and keeps:
            break
        if log and rows:
            request.states.add(entry=len(keeps), start=first - session.skipped, rows=rows)
        if opens:
            batch.openings.append(session.opening)
            opening, session.has_new_opening = batch.openings[-1], False
            opening.entry, opening.skipped = len(keeps), session.skipped
            opening.tokenizer_id, decoding = session.tokenizer_id, opening.decoding
            decoding.prompt_length -= min(session.skipped, decoding.prompt_length)
            decoding.constraint_start -= min(session.skipped, decoding.constraint_start)
        keeps.append(start - session.skipped)
        counts.append(len(new))
        tokens += new
        session.sent = start + len(new)
    batch.sessions.extend([session.number for session in sessions[: len(keeps)]])
    batch.keeps.extend(keeps)
    batch.counts.extend(counts)
    batch.tokens.extend(tokens)
    return len(keeps)


async def send(
    replica: Replica[Any], request: Any, sessions: Sequence[Session], timeout: float
) -> Answer:
    """Raises if the whole batch fails. A session that the replica has lost will open again."""
    if replica.releases:
        request.batch.releases.extend(replica.releases)
        request.batch.endings.extend(replica.endings)
        replica.releases, replica.endings = [], []
    started = time.perf_counter()
    response = await replica.link.call_batch(request, timeout)
    answer = _read(response, started, len(request.batch.sessions))
    for entry, error in answer.unanswered.items():
        if isinstance(error, NotFound):
            sessions[entry].sent = 0
    return answer


def _read(response: Any, started: float, entries: int) -> Answer:
    call_ms, outcome = (time.perf_counter() - started) * 1000, response.outcome
    total_ms, passes = outcome.total_ms, outcome.passes[:]
    unanswered: dict[int, SpecserveError | None] = dict.fromkeys(outcome.deferred[:])
    for failure in outcome.failures[:]:
        unanswered[failure.entry] = from_number(failure.code, failure.details)
    is_sound = 0 <= total_ms < math.inf and not (unanswered and max(unanswered) >= entries)
    model_ms = sampling_ms = prefill_ms = 0.0
    prefill_rows = 0
    for report in passes:
        model, sampling, rows = report.model_ms, report.sampling_ms, report.rows
        is_sound &= rows > 0 and 0 <= model + sampling < math.inf
        model_ms, sampling_ms = model_ms + model, sampling_ms + sampling
        if is_sound and (prefill := report.prefill_rows):
            prefill_rows += prefill
            prefill_ms += (model + sampling) * prefill / rows
    if not is_sound:
        raise SpecserveError("the outcome of a batch has an entry or a time that cannot be")
    trip_ms, sums = max(0.0, call_ms - total_ms), (model_ms, sampling_ms, prefill_rows, prefill_ms)
    return Answer(response, started, call_ms, trip_ms, unanswered, passes, *sums)


async def _flush_releases(replica: Replica[Any]) -> None:
    await asyncio.sleep(_RELEASE_DELAY_SECONDS)
    if replica.releases:
        with contextlib.suppress(SpecserveError):
            await send(replica, replica.link.new_batch(), [], _RELEASE_SECONDS)
