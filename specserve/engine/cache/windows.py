"""Pages of sliding-window layers. A session gives back those that none of its rows can see."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from specserve.engine.cache.pages import PagePool, addresses
from specserve.engine.compiling import compiled
from specserve.engine.rows import Rows
from specserve.protocol.limits import MAX_TREE_NODES


def most_pages(window: int, page_size: int) -> int:
    """A window and a tree, which may start and end within a page."""
    return -(-(window + MAX_TREE_NODES) // page_size) + 2


def least_pool(window: int, page_size: int, max_rows: int) -> int:
    return most_pages(window, page_size) + max_rows // page_size


class Windows:
    """A session holds the pages from `slid` up to `held`."""

    def __init__(
        self,
        records: np.ndarray,
        pool: PagePool,
        window: int,
        width: int,
        max_rows: int,
        move: Callable[[np.ndarray], None],
    ) -> None:
        self.pool, self._records, self._window, self._move = pool, records, window, move
        self.most = most_pages(window, pool.page_size)
        self.capacity = pool.count - max_rows // pool.page_size  # the rest are for a pass's rows
        self.tables = Rows(width, np.int32).array
        self._slid, self._held = records["slid"], records["held"]

    def can_resume(self, digests: Sequence[bytes], pages: int) -> bool:
        seen = digests[self._first_seen(pages * self.pool.page_size) : pages]
        return all(self.pool.find(digest) is not None for digest in seen)

    def resume(self, slot: int, digests: Sequence[bytes], pages: int) -> None:
        first = self._first_seen(pages * self.pool.page_size)
        self.truncate(slot, 0)
        self.tables[slot, first:pages] = [self.pool.share(each) for each in digests[first:pages]]
        self._slid[slot], self._held[slot] = first, pages
        self._raise_floor(slot)

    def note_prompt(self, slot: int, shared: int) -> None:
        pass

    def before_pass(self, slots: np.ndarray, rows: np.ndarray) -> None:
        for slot, pages in _growing(self._records, slots, rows, self.pool.page_size):
            new = self.tables[slot, self._held[slot] : pages]
            new[:], self._held[slot] = [self.pool.take() for _ in new], pages

    def publish(self, slot: int, index: int, digest: bytes) -> None:
        self.pool.publish(int(self.tables[slot, index]), digest)

    def after_pass(self, slots: np.ndarray) -> None:
        for slot, first in _sliding(self._records, slots, self._window, self.pool.page_size):
            self.pool.give_back(self.tables[slot, self._slid[slot] : first][::-1].tolist())
            self._slid[slot] = first
            self._raise_floor(slot)

    def truncate(self, slot: int, pages: int) -> None:
        self._slid[slot], first = min(self._slid[slot], pages), max(self._slid[slot], pages)
        self.pool.give_back(self.tables[slot, first : self._held[slot]].tolist())
        self._held[slot] = min(self._held[slot], pages)

    def follow(self, moves: np.ndarray) -> None:
        self._move(addresses(self.tables, moves, self.pool.page_size))

    def _first_seen(self, position: int) -> int:
        return max(0, position + 1 - self._window) // self.pool.page_size

    def _raise_floor(self, slot: int) -> None:
        if slid := self._slid[slot]:
            floors = self._records["floor"]
            floors[slot] = max(floors[slot], slid * self.pool.page_size + self._window - 1)


@compiled
def _growing(records: Any, slots: Any, rows: Any, size: int) -> Any:
    ends = [(s, (records[s].computed + rows[i] - 1) // size + 1) for i, s in enumerate(slots)]
    return [(slot, pages) for slot, pages in ends if pages > records[slot].held]


@compiled
def _sliding(records: Any, slots: Any, window: int, size: int) -> Any:
    """The last token may be computed again, so its window stays."""
    firsts = [
        (s, (min(records[s].computed + 1, records[s].length) - window) // size) for s in slots
    ]
    return [(slot, first) for slot, first in firsts if first > records[slot].slid]
