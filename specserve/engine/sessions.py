"""Sessions are soft state: any of them may vanish, and its caller then sends the tokens again."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from specserve import v1
from specserve.engine import records
from specserve.engine.job import Job, Key
from specserve.engine.rows import Rows
from specserve.errors import InvalidRequest, NotFound, Overloaded, SpecserveError, require
from specserve.protocol import limits
from specserve.protocol.decoding import COUPLED, Decoding, read_decoding
from specserve.rpc import logs

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Session:
    """What does not fit in its record."""

    key: Key
    scope: bytes
    decoding: Decoding
    bias: Any = None  # the sampler's
    grammar: Any = None


class Sessions:
    """Each session has a slot, which is its index in every table."""

    def __init__(self, context_length: int, vocab_size: int | None) -> None:
        """With no `vocab_size`, as for a draft, each opening says which tokens may come."""
        self.context_length, self._vocab_size = context_length, vocab_size
        self.records = np.zeros(limits.MAX_SESSIONS, records.SESSION)
        self._rows = Rows(context_length, np.uint32)
        self.tokens = self._rows.array
        self.slots: dict[Key, int] = {}
        self.by_slot: dict[int, Session] = {}
        self.busy: set[Key] = set()  # in a job
        self.on_open: list[Callable[[int, v1.Opening], None]] = []
        self.on_release: list[Callable[[int], None]] = [self._rows.forget]
        self._free = list(range(limits.MAX_SESSIONS - 1, -1, -1))
        self._epoch = 0

    def update(self, job: Job) -> np.ndarray:
        """Do as the job's batches say, and find its slots. Returns the moves for the KV cache."""
        keeps = job.column(lambda request: request.batch.keeps)
        for call in job.calls:
            for key in call.releases:
                self.release(key)
            for opening in call.request.batch.openings[:]:
                entry = call.entries.start + opening.entry
                try:
                    self._open(call.keys[opening.entry], opening, is_new=not keeps[entry])
                except SpecserveError as error:
                    job.fail(entry, error)
        slots = [self.slots.get(key, -1) for call in job.calls for key in call.keys]
        job.slots[:] = slots
        faults = np.zeros(job.size, np.int64)
        if job.failures or -1 in slots:
            faults[job.slots < 0] = records.UNKNOWN
            job.slots[list(job.failures)] = -1

        counts = job.column(lambda request: request.batch.counts)
        new = job.column(lambda request: request.batch.tokens)
        moves = records.append(self.records, self.tokens, job.slots, keeps, counts, new, faults)
        for entry in faults.nonzero()[0].tolist():
            slot, keep = int(job.slots[entry]), keeps[entry]
            added = new[counts[:entry].sum() :][: counts[entry]]
            job.fail(entry, self._explain(faults[entry], slot, keep + len(added), added))
            if slot >= 0 and not keep:
                self.release(self.by_slot[slot].key)
        self.touch(job.slots)
        return np.asarray(moves)

    def plant(self, job: Job, sizes: np.ndarray, tokens: np.ndarray, parents: np.ndarray) -> None:
        """Give each entry a tree of `sizes` nodes."""
        faults, limit = np.zeros(job.size, np.int64), self.context_length
        records.plant(self.records, limit, job.slots, sizes, tokens, parents, faults)
        for entry in faults.nonzero()[0].tolist():
            nodes = tokens[sizes[:entry].sum() :][: sizes[entry]]
            job.fail(entry, self._explain(faults[entry], job.slots[entry], 0, nodes))

    def touch(self, slots: np.ndarray) -> None:
        records.touch(self.records, slots, time.monotonic())

    def rollback(self, key: Key, keep: int) -> None:
        if key not in self.slots or (record := self.records[self.slots[key]])["length"] < keep:
            raise NotFound(f"this replica does not hold the session's first {keep} tokens")
        record["length"], record["computed"] = keep, min(keep, record["computed"])
        record["nodes"], record["last_used"] = 0, time.monotonic()
        record["epoch"] += 1

    def release(self, key: Key) -> None:
        if (slot := self.slots.pop(key, None)) is not None:
            for forget in self.on_release:
                forget(slot)
            del self.by_slot[slot]
            self._free.append(slot)

    def expire(self, ttl: float) -> None:
        """Free the sessions whose caller seems gone."""
        deadline, last_used = time.monotonic() - ttl, self.records["last_used"]
        slots = np.fromiter(self.by_slot, np.int64)
        for slot in slots[last_used[slots] < deadline].tolist():
            if (key := self.by_slot[slot].key) not in self.busy:
                self.release(key)

    def _open(self, key: Key, opening: v1.Opening, is_new: bool) -> None:
        vocab_size = self._vocab_size or opening.vocab_size or 2**32
        decoding = read_decoding(opening.decoding, vocab_size)
        most = limits.MAX_LOGPROBS
        require(opening.logprobs <= most, f"logprobs must be at most {most}")
        if is_new:
            self.release(key)
            self.slots[key] = slot = self._take_slot()
            self.by_slot[slot] = Session(key, opening.cache_scope, decoding)
            self.records[slot] = 0
            self._epoch += 2**32  # so that no epoch of the slot's last session comes again
            record = self.records[slot]
            record["epoch"], record["tenant"] = self._epoch % 2**62, hash(opening.tenant)
            record["opened"] = record["last_used"] = time.monotonic()
            for note in self.on_open:
                note(slot, opening)
            if opening.request_id:
                log.info("session opened", extra=logs.fields(request_id=opening.request_id[:128]))
        elif (slot := self.slots.get(key, -1)) < 0:
            return
        elif (session := self.by_slot[slot]).decoding != decoding:
            self.by_slot[slot] = Session(key, session.scope, decoding)

        record = self.records[slot]
        for name, _ in records.SETTINGS:
            record[name] = getattr(decoding, name)
        record["is_coupled"], record["is_planned"] = decoding.rule == COUPLED, opening.is_planned
        record["has_bias"], record["priority"] = bool(decoding.logit_bias), opening.priority
        record["has_grammar"] = bool(decoding.constraint)
        record["vocab_size"], record["skipped"] = vocab_size, opening.skipped
        record["logprobs"] = opening.logprobs if opening.HasField("logprobs") else -1
        record["ends"] = (*decoding.end_tokens, *[-1] * records.ENDS)[: records.ENDS]

    def _take_slot(self) -> int:
        if not self._free:
            busy = self.busy
            oldest_first = np.argsort(self.records["last_used"]).tolist()
            idle = (key for slot in oldest_first if (key := self.by_slot[slot].key) not in busy)
            if (oldest := next(idle, None)) is None:
                raise Overloaded(f"{limits.MAX_SESSIONS} sessions are being served already")
            self.release(oldest)
        return self._free.pop()

    def _explain(self, fault: int, slot: int, length: int, tokens: np.ndarray) -> SpecserveError:
        if fault == records.UNKNOWN:
            return NotFound("this replica does not hold the tokens that were to be kept")
        limit, vocab_size = self.context_length, self.records["vocab_size"][slot]
        ids = f"has token {tokens.max(initial=0)}; ids must be below {vocab_size}"
        messages = {
            records.BAD_LENGTH: f"context has {length} tokens; it must have 1 to {limit}",
            records.BAD_TOKEN: f"context.append {ids}",
            records.BAD_NODE: f"proposal.tokens {ids}",
            records.BAD_PARENT: "proposal.parents must each be -1 or an earlier node",
            records.TWINS: "proposal.tokens must differ among siblings",
            records.TOO_DEEP: f"proposal goes past the context of {limit} tokens",
            records.NO_CHAIN: "proposal must be a chain under the p/q rules",
        }
        return InvalidRequest(messages[fault])
