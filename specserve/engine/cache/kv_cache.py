"""Each session's block table, and the prefix cache. It holds no tensors."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from specserve.engine.cache.pages import PagePool, addresses
from specserve.engine.cache.recent import Recent
from specserve.engine.cache.states import States
from specserve.engine.cache.storage import FULL, STATE, WINDOW, Sizes
from specserve.engine.cache.windows import Windows
from specserve.engine.compiling import compiled
from specserve.engine.kernels.ops import Ops
from specserve.engine.rows import Rows
from specserve.engine.sessions import Sessions
from specserve.protocol.limits import MAX_TREE_NODES


class KvCache:
    def __init__(
        self, sessions: Sessions, ops: Ops, sizes: Sizes, move: Callable[[str, np.ndarray], None]
    ) -> None:
        self._sessions, self._size, self._move = sessions, ops.page_size, partial(move, FULL)
        self._records = records = sessions.records
        self.pool, windowed, states = (PagePool(n, self._size, sizes.idle_share) for n in sizes[:3])
        width = -(-(sessions.context_length + MAX_TREE_NODES) // self._size)
        self.tables = Rows(width, np.int32).array
        self.all_tables = [self.tables]
        self.recent: list[Recent] = []
        if sizes.window:
            given = (sizes.window, width, ops.max_rows, partial(move, WINDOW))
            self.recent.append(windows := Windows(records, windowed, *given))
            self.all_tables.append(windows.tables)
        if sizes.states:
            self.recent.append(States(records, states, partial(move, STATE)))
        self._length, self._computed = records["length"], records["computed"]
        self._pages, self._sealed, self._reused = (
            records[n] for n in ("pages", "sealed", "reused")
        )
        self._digests: dict[int, list[bytes]] = {}  # of the scope, then of each sealed page
        self._copies: list[tuple[int, int]] = []
        sessions.on_release.append(self.release)

    def follow(self, slots: np.ndarray, moves: np.ndarray) -> None:
        """After `Sessions.update`: move kept draft tokens into place, and leave shared pages be."""
        if len(moves):
            self._move(addresses(self.tables, moves, self._size))
            for tier in self.recent:
                tier.follow(moves)
        for slot in _rewound(self._records, slots, self._size):
            pages = self._computed[slot] // self._size
            self._truncate(slot, pages * (pages * self._size >= self._records["floor"][slot]))

    def use(self) -> float:
        """The share that is taken, of the fullest tier."""
        claims = (np.minimum(self._pages, tier.most).sum() / tier.capacity for tier in self.recent)
        return float(max([self.pool.used / self.pool.count, *claims]))

    def lacking(self, slot: int, nodes: int) -> int:
        """Further pages needed for the tokens and a tree of `nodes`."""
        return int(-(-(self._length[slot] + nodes) // self._size) - self._pages[slot])

    def has_room(self, slot: int, lacking: int, without: Sequence[int] = ()) -> bool:
        """In every tier, once the sessions `without` have been released."""
        freed = self._pages[list(without)]
        has_pages = bool(lacking <= self.pool.free + freed.sum())
        return has_pages and self._can_claim(slot, lacking, freed)

    def reserve(self, slot: int, nodes: int) -> None:
        for _ in range(self.lacking(slot, nodes)):
            self.tables[slot, self._pages[slot]] = self.pool.take()
            self._pages[slot] += 1

    def release(self, slot: int) -> None:
        """The session keeps its tokens, so a preempted one can compute them again."""
        self._truncate(slot, 0)
        self._digests.pop(slot, None)

    def share_prefix(self, slot: int) -> None:
        """Take over the pages that any session has computed for the same leading tokens."""
        size, table, first = self._size, self.tables[slot], int(self._sealed[slot])
        chain = self._chain(slot)
        while len(chain) <= (self._length[slot] - 1) // size:
            digest = self._next_digest(slot)
            if self.pool.find(digest) is None:
                break
            chain.append(digest)
        pages, digests = len(chain) - 1, chain[1:]
        for tier in self.recent if not self._computed[slot] else ():
            tier.note_prompt(slot, pages)
        while pages > first and not all(tier.can_resume(digests, pages) for tier in self.recent):
            pages -= 1
        more = max(0, pages - self._pages[slot])
        if pages * size <= self._computed[slot] or not self._can_claim(slot, more):
            del chain[first + 1 :]
            return
        del chain[pages + 1 :]
        own = table[first : pages - more].tolist()
        table[first:pages] = [self.pool.share(digest) for digest in digests[first:pages]]
        self.pool.give_back(own)
        self._pages[slot], self._sealed[slot] = self._pages[slot] + more, pages
        for tier in self.recent:
            tier.resume(slot, digests, pages)
        self._skip_to(slot, pages * size)

    def copy_prefix(self, slot: int) -> None:
        """Part of a page, such as a short system prompt, cannot be shared, but it can be copied."""
        size, index = self._size, self._sealed[slot]
        if self._computed[slot] == (start := index * size) and not self.recent:
            wanted = self._sessions.tokens[slot, start : min(start + size, self._length[slot] - 1)]
            page, count = self.pool.partial_match(self._chain(slot)[-1], wanted.tolist())
            own = int(self.tables[slot, index])
            self._copies += [(page * size + i, own * size + i) for i in range(count)]
            self._skip_to(slot, start + count)

    def flush(self) -> None:
        """Make all those copies at once."""
        if self._copies:
            self._move(np.array(self._copies).T)
            self._copies = []

    def before_pass(self, slots: np.ndarray, rows: np.ndarray) -> None:
        for tier in self.recent:
            tier.before_pass(slots, rows)

    def publish(self, slots: np.ndarray) -> None:
        """After a pass: offer the pages that are full of computed tokens to other sessions."""
        for slot in _filled(self._records, slots, self._size):
            full = min(self._computed[slot], self._length[slot] - 1) // self._size
            for index in range(self._sealed[slot], full):
                chain, digest = self._chain(slot), self._next_digest(slot)
                tokens = self._next_page(slot).tolist()
                self.pool.publish(int(self.tables[slot, index]), digest, chain[-1], *tokens)
                chain.append(digest)
                for tier in self.recent:
                    tier.publish(slot, index, digest)
            self._sealed[slot] = full
        for tier in self.recent:
            tier.after_pass(slots)

    def _can_claim(self, slot: int, more: int, freed: Any = 0) -> bool:
        for tier in self.recent:
            before, after = (min(tier.most, self._pages[slot] + n) for n in (0, more))
            claims = np.minimum(self._pages, tier.most).sum() if after > before else 0
            if claims - np.minimum(freed, tier.most).sum() + after - before > tier.capacity:
                return False
        return True

    def _chain(self, slot: int) -> list[bytes]:
        if slot not in self._digests:
            self._digests[slot] = [hashlib.sha256(self._sessions.by_slot[slot].scope).digest()]
        return self._digests[slot]

    def _next_page(self, slot: int) -> np.ndarray:
        start = (len(self._chain(slot)) - 1) * self._size
        return self._sessions.tokens[slot, start : start + self._size]

    def _next_digest(self, slot: int) -> bytes:
        return hashlib.sha256(self._chain(slot)[-1] + self._next_page(slot).tobytes()).digest()

    def _skip_to(self, slot: int, length: int) -> None:
        self._reused[slot] += length - self._computed[slot]
        self._computed[slot] = length

    def _truncate(self, slot: int, pages: int) -> None:
        self.pool.give_back(self.tables[slot, pages : self._pages[slot]].tolist())
        for tier in self.recent:
            tier.truncate(slot, pages)
        self._records["floor"][slot] *= pages > 0
        del self._digests.get(slot, [])[pages + 1 :]
        self._pages[slot] = self._sealed[slot] = pages
        self._computed[slot] = pages * self._size
        self._reused[slot] = min(self._reused[slot], pages * self._size)


@compiled
def _rewound(records: Any, slots: Any, size: int) -> Any:
    """Those that would write to a page which others may be reading, or need what is gone."""
    return [
        s
        for s in slots
        if s >= 0 and records[s].computed < max(records[s].sealed * size, records[s].floor)
    ]


@compiled
def _filled(records: Any, slots: Any, size: int) -> Any:
    return [
        s
        for s in slots
        if min(records[s].computed, records[s].length - 1) // size > records[s].sealed
    ]
