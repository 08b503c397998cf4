"""Limits the open requests, so that no caller can shut the others out."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from specserve.errors import Overloaded


class Admission:
    def __init__(self, limit: int) -> None:
        self._limit, self.open_requests = limit, 0
        self._by_caller: Counter[bytes] = Counter()

    @contextlib.contextmanager
    def admit(self, caller: bytes) -> Iterator[None]:
        """At the limit, a caller with less than an equal share of it is still let in."""
        share = self._limit / (len(self._by_caller) + (caller not in self._by_caller))
        if self.open_requests >= self._limit and self._by_caller[caller] >= share:
            raise Overloaded(f"{self._limit} requests are open already; try again later")
        self._by_caller[caller] += 1
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1
            self._by_caller[caller] -= 1
            if not self._by_caller[caller]:
                del self._by_caller[caller]
