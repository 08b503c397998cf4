"""Decides which entries of a job get cache and rows. The others are deferred."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from specserve.engine.cache.kv_cache import KvCache
from specserve.engine.compiling import compiled
from specserve.engine.job import Job
from specserve.engine.kernels.ops import Ops
from specserve.engine.sessions import Sessions
from specserve.errors import Overloaded
from specserve.protocol.limits import MAX_TREE_NODES

_IDLE_SECONDS = 2.0  # a session that was used more lately is probably between rounds
DECODE_BACKLOG = 8  # an entry with more tokens than this to compute before its last is a prefill


class Spans(NamedTuple):
    """For each of some entries, its next `rows` positions, with logits for the last `outputs`."""

    entries: np.ndarray
    slots: np.ndarray
    rows: np.ndarray
    outputs: np.ndarray

    def split(self, count: int) -> "tuple[Spans, Spans | None]":
        if count == len(self.slots):
            return self, None
        return Spans(*[part[:count] for part in self]), Spans(*[part[count:] for part in self])


class Scheduler:
    def __init__(self, sessions: Sessions, cache: KvCache, ops: Ops, queues: bool) -> None:
        """Unless it `queues` for cache, an entry that finds none fails."""
        self._sessions, self._records, self._cache = sessions, sessions.records, cache
        self._queues, self._max_rows = queues, ops.max_rows
        self._chunk_rows = min(ops.chunk_rows, ops.max_rows - MAX_TREE_NODES - 1)

    def schedule(self, job: Job, room: np.ndarray, outputs: np.ndarray) -> Spans:
        """An entry wants cache for a tree of `room` nodes, and logits for its last `outputs`."""
        rows, size = np.zeros(job.size, np.int64), self._cache.pool.page_size
        lacking, prefills, is_shared = _survey(self._records, job.slots, room, size, rows)
        if lacking:
            self._reserve(job, room, lacking)
            _, prefills, is_shared = _survey(self._records, job.slots, room, size, rows)
        if is_shared:
            self._share_rows(job, rows)
        slots = job.slots.copy()
        if prefills:
            self._chunk(job, rows)
            outputs = np.where(job.slots < 0, 0, outputs)
        (entries,) = rows.nonzero()
        if len(entries) == job.size:
            return Spans(entries, slots, rows, outputs)
        return Spans(entries, slots[entries], rows[entries], outputs[entries])

    def _reserve(self, job: Job, room: np.ndarray, pages: int) -> None:
        cache, records = self._cache, self._records
        (entries,) = (job.slots >= 0).nonzero()
        slots = job.slots[entries]
        needs = records["length"][slots] + room[entries]
        short = entries[records["pages"][slots] * cache.pool.page_size < needs]
        is_tight = pages > cache.pool.free or (cache.recent and not records["pages"][slots].all())
        ranks = self._ranks() if is_tight else np.zeros(len(records))
        short = short[np.lexsort((records["opened"][job.slots[short]], ranks[job.slots[short]]))]

        newcomer_waits = False
        for entry, slot in zip(short.tolist(), job.slots[short].tolist(), strict=True):
            if is_new := not records["pages"][slot]:
                if newcomer_waits:  # or short prompts would keep a long one out for ever
                    continue
                cache.share_prefix(slot)
            lacking = cache.lacking(slot, room[entry])
            if cache.has_room(slot, lacking) or self._preempt(job, slot, lacking, ranks):
                cache.reserve(slot, room[entry])
            elif is_new:
                cache.release(slot)
                newcomer_waits = True

        left_out = entries[records["pages"][slots] * cache.pool.page_size < needs].tolist()
        for entry in left_out if not self._queues else ():
            self._sessions.release(self._sessions.by_slot[job.slots[entry]].key)
            job.fail(entry, Overloaded("the cache is full"))
        job.defer(left_out)

    def _ranks(self) -> np.ndarray:
        """By slot, its tenant's more urgent or older sessions. A lower rank has the first claim."""
        slots, ranks = np.fromiter(self._sessions.by_slot, np.int64), np.zeros(len(self._records))
        ranks[slots] = _places(*(self._records[n][slots] for n in ("tenant", "priority", "opened")))
        return ranks

    def _preempt(self, job: Job, slot: int, lacking: int, ranks: np.ndarray) -> bool:
        cache, victims = self._cache, list(self._victims(job, slot, ranks))
        for victim in victims if cache.has_room(slot, lacking, victims) else ():
            cache.release(victim)
            if cache.has_room(slot, lacking):
                return True
        return False

    def _victims(self, job: Job, slot: int, ranks: np.ndarray) -> Iterator[int]:
        """Idle sessions, and then those with a lesser claim. Not those in another job's pass."""
        sessions, records, here = self._sessions, self._records, set(job.slots.tolist())
        slots = np.fromiter(sessions.by_slot, np.int64)
        slots = slots[records["pages"][slots] > 0]
        last_used = records["last_used"][slots]
        is_idle = last_used < time.monotonic() - _IDLE_SECONDS
        is_lesser = ranks[slots] > ranks[slot]
        if records["pages"][slot]:  # between equals, one must give way, or both could be stuck
            is_younger = records["opened"][slots] > records["opened"][slot]
            is_lesser |= (ranks[slots] == ranks[slot]) & is_younger
        order = np.lexsort((-ranks[slots], np.where(is_idle, last_used, np.inf)))
        for victim in slots[order[(is_idle | is_lesser)[order]]].tolist():
            if victim in here or sessions.by_slot[victim].key not in sessions.busy:
                yield victim

    def _share_rows(self, job: Job, rows: np.ndarray) -> None:
        """Tenants take turns to fill one pass, so that a crowd does not slow another's stream."""
        (entries,) = rows.nonzero()
        slots, last_served = job.slots[entries], self._records["last_served"]
        places = _places(self._records["tenant"][slots], last_served[slots])
        entries = entries[np.lexsort((last_served[slots], places))]
        is_late = rows[entries].cumsum() > self._max_rows
        last_served[job.slots[entries[~is_late]]] = time.monotonic()
        rows[entries[is_late]] = 0
        job.defer(entries[is_late].tolist())

    def _chunk(self, job: Job, rows: np.ndarray) -> None:
        """Short prompts overtake long ones, but leave a part to the one with the first claim."""
        records, cache = self._records, self._cache
        (entries,) = ((rows == 0) & (job.slots >= 0)).nonzero()
        slots = job.slots[entries]
        first = entries[np.lexsort((records["opened"][slots], self._ranks()[slots]))[0]]
        shortest = np.argsort(records["length"][slots] - records["computed"][slots], kind="stable")
        budget = self._chunk_rows * (1 + int(rows.sum()) // self._max_rows)
        kept_back, unfinished = self._chunk_rows // 4, []
        for entry, slot in zip(entries[shortest].tolist(), slots[shortest].tolist(), strict=True):
            kept_back *= entry != first
            if (most := min(budget - kept_back, self._chunk_rows)) > 0:
                cache.share_prefix(slot)
                cache.copy_prefix(slot)
                record = records[slot]
                tokens = record["length"] - record["computed"]
                # The last token stays with the tree, since their logits are wanted together.
                rows[entry] = tokens + record["nodes"] if tokens <= most else min(most, tokens - 1)
                budget -= rows[entry]
            if most <= 0 or tokens > most:
                unfinished.append(entry)
        cache.flush()
        job.defer(unfinished)


def _places(tenants: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Each one's place among those of its tenant, lowest keys first."""
    order, places = np.lexsort((*keys[::-1], tenants)), np.empty(len(tenants), np.int64)
    places[order] = np.arange(len(order)) - np.searchsorted(tenants[order], tenants[order])
    return places


@compiled
def _survey(records: Any, slots: Any, room: Any, page_size: int, rows: Any) -> Any:
    """Give decodes their rows. Count lacking pages and prefills, and say if tenants differ."""
    lacking, prefills, first, is_shared = 0, 0, -1, False
    for entry, slot in enumerate(slots):
        rows[entry] = 0
        if slot < 0:
            continue
        session = records[slot]
        lacking += max(0, (session.length + room[entry] - 1) // page_size + 1 - session.pages)
        if session.length - 1 - session.computed > DECODE_BACKLOG:
            prefills += 1
        else:
            rows[entry] = session.length + session.nodes - session.computed
        first = slot if first < 0 else first
        is_shared |= session.tenant != records[first].tenant
    return lacking, prefills, is_shared
