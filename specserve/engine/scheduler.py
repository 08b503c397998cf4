"""Decides which calls get cache and rows in the next pass. It touches no tensors."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from specserve.engine.cache.pages import PagePool
from specserve.engine.cache.sequence import CachedSequence
from specserve.engine.kernels.ops import Ops
from specserve.engine.query import Program, Query
from specserve.engine.sessions import Sessions
from specserve.engine.step_buffer import Span

_BETWEEN_ROUNDS_SECONDS = 2.0  # a session idle for less is probably about to call again
_CATCH_UP_ROWS = 8  # more rows than this ahead of a query's own are treated as a prompt


@dataclass(eq=False)
class Job:
    """A call that is being served."""

    session_id: str
    sequence: CachedSequence
    nodes: int  # the most that its program adds to the tree
    program: Program[Any]
    query: Query
    admitted: bool = False  # it holds all the pages that it can need, so it will finish


class Scheduler:
    def __init__(self, pool: PagePool, sessions: Sessions[CachedSequence], ops: Ops) -> None:
        self._pool, self._sessions, self._ops = pool, sessions, ops
        self._quickest_pass: float | None = None
        self._last_served: list[str] = []
        self.prompt_seconds = 0.0  # spent in passes that read a prompt

    def record(self, batch: list[tuple[Job, Span]], seconds: float) -> None:
        if any(span.outputs for _, span in batch):
            self._quickest_pass = min(self._quickest_pass or seconds, seconds)
        if any(span.rows - span.outputs > _CATCH_UP_ROWS for _, span in batch):
            self.prompt_seconds += seconds
        self._last_served = [job.session_id for job, _ in batch]

    def patience(self, jobs: Iterable[Job]) -> float:
        """Seconds to wait for the sessions of the last pass to call again.

        Without this, the first to return would start a pass alone, the others would form the next,
        and each would be served half as often. Waiting pays if it is shorter than a pass.
        """
        due, limit = 0.0, self._quickest_pass or 0.0
        if sum(job.sequence.pending for job in jobs) >= self._ops.cheap_rows:
            limit /= 4  # the pass in hand is efficient already
        for session_id in self._last_served:
            sequence = self._sessions.by_age.get(session_id)
            if sequence and not sequence.busy and sequence.last_gap < limit:
                due = max(due, sequence.last_used + min(limit, limit / 2 + 2 * sequence.last_gap))
        return max(0, due - time.monotonic())

    def schedule(self, jobs: Iterable[Job]) -> list[tuple[Job, Span]]:
        """`jobs` come oldest first. Decoding goes first, and prompts share what is left."""
        decoding: list[Job] = []
        prompts: list[Job] = []
        for job in self._admit(list(jobs)):
            if job.sequence.pending > job.query.rows + _CATCH_UP_ROWS:
                job.sequence.reuse_prefix()
            backlog = job.sequence.pending - job.query.rows
            (prompts if backlog > _CATCH_UP_ROWS else decoding).append(job)

        batch, chunk_rows = [], self._ops.chunk_rows
        rows = self._ops.max_rows - (chunk_rows // 2 if prompts else 0)
        for job in decoding:
            if job.sequence.pending <= rows:
                batch.append((job, Span(job.sequence, job.sequence.pending, job.query.rows)))
                rows -= job.sequence.pending
        rows = min(chunk_rows, rows + chunk_rows // 2)
        kept_back = chunk_rows // 4  # short prompts overtake long ones, but leave the oldest a part
        for job in sorted(prompts, key=lambda job: job.sequence.pending):
            if job is prompts[0]:
                kept_back = 0
            span = _chunk(job, rows - kept_back)
            if span.rows > 0:
                batch.append((job, span))
                rows -= span.rows
        return batch

    def _admit(self, jobs: list[Job]) -> list[Job]:
        newcomer_waits = False
        for job in jobs:
            is_new = not job.sequence.pages
            if not job.admitted and not (is_new and newcomer_waits):  # first come, first served
                job.admitted = self._make_room(job, jobs, is_new)
                newcomer_waits |= is_new and not job.admitted
        return [job for job in jobs if job.admitted]

    def _make_room(self, job: Job, jobs: list[Job], is_new: bool) -> bool:
        """Reserve the job's pages. A session that loses its own keeps its tokens, to recompute."""
        sequence = job.sequence
        if is_new:
            sequence.reuse_prefix()
        lacking = sequence.pages_lacking(job.nodes)
        if lacking > self._pool.free:
            # A newcomer that evicted running sessions would be evicted by them in turn.
            recent = time.monotonic() - _BETWEEN_ROUNDS_SECONDS
            admitted = {id(other.sequence) for other in jobs if other.admitted}
            for victim in self._sessions.by_age.values():
                if lacking <= self._pool.free or (is_new and victim.last_used > recent):
                    break
                if victim is not sequence and id(victim) not in admitted:
                    victim.release()
        if lacking > self._pool.free:
            if is_new:
                sequence.release()
            return False
        sequence.reserve(job.nodes)
        return True


def _chunk(job: Job, rows: int) -> Span:
    """The job's next span of at most `rows`. The rows that give logits stay in one pass."""
    pending = job.sequence.pending
    if pending <= rows:
        return Span(job.sequence, pending, job.query.rows)
    return Span(job.sequence, min(rows, pending - job.query.rows), 0)
