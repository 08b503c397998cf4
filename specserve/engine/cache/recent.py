"""A tier of the cache that holds only a session's recent past."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from specserve.engine.cache.pages import PagePool


class Recent(Protocol):
    """A session can go back no further than the `floor` in its record. Then it starts again.

    It gets pages as it needs them. That cannot fail, since it was admitted with a claim to them.
    """

    pool: PagePool
    most: int  # a session claims this many, or as many as it has full pages if that is fewer
    capacity: int  # for all claims

    def can_resume(self, digests: Sequence[bytes], pages: int) -> bool:
        """Whether a session could go on after its first `pages`. digests[i] names page i."""

    def resume(self, slot: int, digests: Sequence[bytes], pages: int) -> None: ...

    def note_prompt(self, slot: int, shared: int) -> None:
        """It begins, and the full tier has its first `shared` pages from other sessions."""

    def before_pass(self, slots: np.ndarray, rows: np.ndarray) -> None: ...

    def publish(self, slot: int, index: int, digest: bytes) -> None:
        """The session has filled this page."""

    def after_pass(self, slots: np.ndarray) -> None: ...

    def truncate(self, slot: int, pages: int) -> None: ...

    def follow(self, moves: np.ndarray) -> None:
        """Kept draft tokens go into place. Each row is a slot and two positions."""
