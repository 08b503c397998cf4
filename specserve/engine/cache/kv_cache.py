"""Each session's block table, and the prefix cache. It holds no tensors."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from specserve.engine.cache.pages import PagePool
from specserve.engine.compiling import compiled
from specserve.engine.rows import Rows
from specserve.engine.sessions import Sessions
from specserve.protocol.limits import MAX_TREE_NODES


class KvCache:
    def __init__(
        self, sessions: Sessions, pool: PagePool, move: Callable[[np.ndarray], None]
    ) -> None:
        self.pool, self._sessions, self._move = pool, sessions, move
        self._size = pool.page_size
        width = -(-(sessions.context_length + MAX_TREE_NODES) // self._size)
        self.tables = Rows(width, np.int32).array
        self._records = records = sessions.records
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
            pages, offsets = np.divmod(moves[:, 1:].T, self._size)
            self._move(self.tables[moves[:, 0], pages] * np.int64(self._size) + offsets)
        for slot in _rewound(self._records, slots, self._size):
            self._truncate(slot, self._computed[slot] // self._size)

    def lacking(self, slot: int, nodes: int) -> int:
        """Further pages needed for the tokens and a tree of `nodes`."""
        return int(-(-(self._length[slot] + nodes) // self._size) - self._pages[slot])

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
        size, table = self._size, self.tables[slot]
        while (index := int(self._sealed[slot])) < (self._length[slot] - 1) // size:
            digest, end = self._next_digest(slot), (index + 1) * size
            if self._computed[slot] >= end or (page := self.pool.share(digest)) is None:
                break
            self.pool.give_back(table[index : min(index + 1, self._pages[slot])].tolist())
            table[index], self._pages[slot] = page, max(index + 1, self._pages[slot])
            self._seal(slot, digest)
            self._skip_to(slot, end)

    def copy_prefix(self, slot: int) -> None:
        """Part of a page, such as a short system prompt, cannot be shared, but it can be copied."""
        size, index = self._size, self._sealed[slot]
        if self._computed[slot] == (start := index * size):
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

    def publish(self, slots: np.ndarray) -> None:
        """Offer the pages that are full of computed tokens to other sessions."""
        for slot in _filled(self._records, slots, self._size):
            full = min(self._computed[slot], self._length[slot] - 1) // self._size
            for page in self.tables[slot, self._sealed[slot] : full].tolist():
                digest, previous = self._next_digest(slot), self._chain(slot)[-1]
                self.pool.publish(page, self._next_page(slot).tolist(), digest, previous)
                self._seal(slot, digest)

    def _chain(self, slot: int) -> list[bytes]:
        if slot not in self._digests:
            self._digests[slot] = [hashlib.sha256(self._sessions.by_slot[slot].scope).digest()]
        return self._digests[slot]

    def _next_page(self, slot: int) -> np.ndarray:
        start = self._sealed[slot] * self._size
        return self._sessions.tokens[slot, start : start + self._size]

    def _next_digest(self, slot: int) -> bytes:
        return hashlib.sha256(self._chain(slot)[-1] + self._next_page(slot).tobytes()).digest()

    def _seal(self, slot: int, digest: bytes) -> None:
        self._chain(slot).append(digest)
        self._sealed[slot] += 1

    def _skip_to(self, slot: int, length: int) -> None:
        self._reused[slot] += length - self._computed[slot]
        self._computed[slot] = length

    def _truncate(self, slot: int, pages: int) -> None:
        self.pool.give_back(self.tables[slot, pages : self._pages[slot]].tolist())
        del self._digests.get(slot, [])[pages + 1 :]
        self._pages[slot] = self._sealed[slot] = pages
        self._computed[slot] = pages * self._size
        self._reused[slot] = min(self._reused[slot], pages * self._size)


@compiled
def _rewound(records: Any, slots: Any, size: int) -> Any:
    """Those that would write to a page which others may be reading."""
    return [s for s in slots if s >= 0 and records[s].computed < records[s].sealed * size]


@compiled
def _filled(records: Any, slots: Any, size: int) -> Any:
    return [
        s
        for s in slots
        if min(records[s].computed, records[s].length - 1) // size > records[s].sealed
    ]
