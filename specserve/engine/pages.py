"""Which pages of the cache are in use, and which free ones still hold a known prefix."""

from collections import OrderedDict


class PagePool:
    """A full page is published under a digest of all tokens up to its end, for others to share."""

    def __init__(self, count: int, page_size: int) -> None:
        self.count, self.page_size = count, page_size
        self.most_unused = count  # beyond this, an old prefix is reused before a blank page
        self._users = [0] * count
        self._blank = list(range(count - 1, -1, -1))
        self._unused: OrderedDict[int, None] = OrderedDict()  # published; the oldest goes first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._unused)

    def take(self) -> int:
        if self._blank and len(self._unused) <= self.most_unused:
            page = self._blank.pop()
        else:
            page, _ = self._unused.popitem(last=False)
            del self._page_of[self._digest_of.pop(page)]
        self._users[page] = 1
        return page

    def share(self, digest: bytes) -> int | None:
        page = self._page_of.get(digest)
        if page is not None:
            self._users[page] += 1
            self._unused.pop(page, None)
        return page

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self._page_of:
            self._page_of[digest], self._digest_of[page] = page, digest

    def give_back(self, pages: list[int]) -> None:
        for page in reversed(pages):  # the end of a prefix is useless without its start
            self._users[page] -= 1
            if self._users[page] == 0:
                if page in self._digest_of:
                    self._unused[page] = None
                else:
                    self._blank.append(page)
