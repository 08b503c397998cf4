"""Which pages of the cache are in use, and which free ones still hold a known prefix."""

from collections import OrderedDict
from itertools import takewhile
from operator import eq

import numpy as np

_LEAST_UNUSED = 4


def addresses(tables: np.ndarray, moves: np.ndarray, page_size: int) -> np.ndarray:
    """Rows of a slot and two positions, as the pairs that a cache moves."""
    pages, offsets = np.divmod(moves[:, 1:].T, page_size)
    pairs: np.ndarray = tables[moves[:, 0], pages] * np.int64(page_size) + offsets
    return pairs


class PagePool:
    """A full page is published under a digest of all tokens up to its end, for others to share."""

    def __init__(self, count: int, page_size: int, idle_share: float = 1) -> None:
        self.count, self.page_size = count, page_size
        # Beyond this, an old prefix is reused before a blank page.
        self.most_unused = max(_LEAST_UNUSED, int(count * idle_share))
        self._users = [0] * count
        self._blank = list(range(count - 1, -1, -1))
        self._unused: OrderedDict[int, None] = OrderedDict()  # published; the oldest goes first
        self._page_of: dict[bytes, int] = {}
        self._names: dict[int, tuple[bytes, bytes]] = {}  # its digest, and that of the page before
        self._latest_after: dict[bytes, tuple[int, tuple[int, ...]]] = {}  # a page, its tokens

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._unused)

    @property
    def used(self) -> int:
        return self.count - self.free

    def take(self) -> int:
        if self._blank and len(self._unused) <= self.most_unused:
            page = self._blank.pop()
        else:
            self._unpublish(page := next(iter(self._unused)))
        self._users[page] = 1
        return page

    def find(self, digest: bytes) -> int | None:
        return self._page_of.get(digest)

    def forget(self, digest: bytes) -> None:
        """Unless it is in use."""
        if (page := self._page_of.get(digest, -1)) in self._unused:
            self._unpublish(page)
            self._blank.append(page)

    def share(self, digest: bytes) -> int | None:
        page = self._page_of.get(digest)
        if page is not None:
            self._users[page] += 1
            self._unused.pop(page, None)
        return page

    def partial_match(self, previous: bytes, tokens: list[int]) -> tuple[int, int]:
        """A page that follows the same prefix, and how many of its leading tokens are these."""
        page, theirs = self._latest_after.get(previous, (0, ()))
        return page, len(list(takewhile(bool, map(eq, tokens, theirs))))

    def publish(self, page: int, digest: bytes, previous: bytes = b"", *tokens: int) -> bool:
        """False if another page has that name already."""
        if is_new := digest not in self._page_of:
            self._page_of[digest], self._names[page] = page, (digest, previous)
            self._latest_after[previous] = (page, tokens)
        return is_new

    def give_back(self, pages: list[int]) -> None:
        for page in reversed(pages):  # the end of a prefix is useless without its start
            self._users[page] -= 1
            if self._users[page] == 0:
                if page in self._names:
                    self._unused[page] = None
                else:
                    self._blank.append(page)

    def _unpublish(self, page: int) -> None:
        digest, previous = self._names.pop(page)
        del self._page_of[digest], self._unused[page]
        if previous in self._latest_after and self._latest_after[previous][0] == page:
            del self._latest_after[previous]
