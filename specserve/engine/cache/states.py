"""Who holds which recurrent state, and the snapshots that later sessions can go on from.

A state cannot be rolled back, so it stays before a session's last token. The inputs of that token
and of the tree go into a log, and the next pass takes in those that were kept: see `walks.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from specserve.engine.cache.pages import PagePool
from specserve.engine.compiling import compiled

_PROMPT_TAIL = 8  # tokens that open the answer, which a template may leave out of the history


class States:
    """A snapshot is taken at the end of a page.

    Those that stay are where a prompt parts from earlier ones, at its end, and at the text's end.
    """

    most = 1

    def __init__(
        self, records: np.ndarray, pool: PagePool, move: Callable[[np.ndarray], None]
    ) -> None:
        self.pool, self.capacity, self._records, self._move = pool, pool.count, records, move
        self._own: dict[int, int] = {}
        self._marks: dict[int, tuple[int, int]] = {}  # in pages: the parting, and the prompt's end
        self._taken: dict[int, dict[int, int]] = {}  # in this pass: by page, the snapshot after it
        self._latest: dict[int, bytes] = {}  # names the one that the next will replace

    def can_resume(self, digests: Sequence[bytes], pages: int) -> bool:
        return self.pool.find(digests[pages - 1]) is not None

    def resume(self, slot: int, digests: Sequence[bytes], pages: int) -> None:
        source = self.pool.share(digests[pages - 1])
        assert source is not None
        self.pool.give_back([source])  # as the most recent. It may be the only one free.
        if (own := self._hold(slot)) != source:
            self._move(np.array([[source], [own]]))
        record = self._records[slot]
        record["committed"] = record["floor"] = pages * self.pool.page_size

    def note_prompt(self, slot: int, shared: int) -> None:
        end = int(self._records["length"][slot] - 1 - _PROMPT_TAIL) // self.pool.page_size
        self._marks[slot] = (shared, self._marks.get(slot, (0, end))[1])

    def before_pass(self, slots: np.ndarray, rows: np.ndarray) -> None:
        for slot in slots.tolist():
            if slot not in self._own:
                self._hold(slot)
        for slot, first, last in _crossing(self._records, slots, rows, self.pool.page_size):
            parting, end = self._marks.get(slot, (0, 0))
            wanted = {parting, end, last if last > end else 0}
            for index, pages in enumerate(sorted(p for p in wanted if first < p <= last)):
                if self.pool.free:
                    snapshot = self._taken.setdefault(slot, {})[pages - 1] = self.pool.take()
                    self._records["snapshots"][slot, index] = pages * self.pool.page_size, snapshot

    def publish(self, slot: int, index: int, digest: bytes) -> None:
        if (snapshot := self._taken.get(slot, {}).get(index)) is None:
            return
        is_new = self.pool.publish(snapshot, digest)
        if index >= max(self._marks.get(slot, (0, 0))):
            self.pool.forget(self._latest.pop(slot, b""))
            if is_new:
                self._latest[slot] = digest

    def after_pass(self, slots: np.ndarray) -> None:
        while self._taken:
            self.pool.give_back([*self._taken.popitem()[1].values()])

    def truncate(self, slot: int, pages: int) -> None:
        if not pages:
            self.pool.give_back([*self._taken.pop(slot, {}).values()])
            if slot in self._own:
                self.pool.give_back([self._own.pop(slot)])
            self._marks.pop(slot, None)
            self._latest.pop(slot, None)
            self._records["committed"][slot] = 0

    def follow(self, moves: np.ndarray) -> None:
        pass

    def _hold(self, slot: int) -> int:
        if slot not in self._own:
            self._records["state"][slot] = self._own[slot] = self.pool.take()
        return self._own[slot]


@compiled
def _crossing(records: Any, slots: Any, rows: Any, size: int) -> Any:
    """Those whose state passes the end of a page, with its full pages before and after."""
    spans = [
        (
            s,
            records[s].committed // size,
            min(records[s].computed + n, records[s].length - 1) // size,
        )
        for s, n in zip(slots, rows)  # noqa: B905
    ]
    return [(slot, first, last) for slot, first, last in spans if last > first]
