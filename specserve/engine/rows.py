"""Tables with a long row for each session, which take memory only where they are written."""

import contextlib
import mmap
from typing import Any

import numpy as np

from specserve.protocol.limits import MAX_SESSIONS

_MAP_NORESERVE = 0x4000  # Python names it from 3.13


class Rows:
    def __init__(self, width: int, dtype: Any) -> None:
        size = np.dtype(dtype).itemsize
        self._bytes = width * size
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        self._memory = mmap.mmap(-1, MAX_SESSIONS * self._bytes, flags)
        with contextlib.suppress(OSError):  # a kernel with no huge pages
            self._memory.madvise(mmap.MADV_NOHUGEPAGE)  # or each row in use would take 2 MB
        self.array: np.ndarray = np.frombuffer(self._memory, dtype).reshape(MAX_SESSIONS, width)

    def forget(self, slot: int) -> None:
        """Give a row's memory back, but for its first pages, which the next session will want."""
        start = (slot * self._bytes // mmap.PAGESIZE + 4) * mmap.PAGESIZE
        end = (slot + 1) * self._bytes // mmap.PAGESIZE * mmap.PAGESIZE
        if end > start:
            self._memory.madvise(mmap.MADV_DONTNEED, start, end - start)
