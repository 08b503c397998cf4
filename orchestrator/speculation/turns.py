"""Has a target wait for a draft that runs on the same processors.

Side by side, each would slow the other by more than half, and the batch would split in two.
"""

import asyncio
import contextlib
from collections.abc import Iterator

_LONGEST_SECONDS = 0.5  # so that a long prompt or a stuck draft does not freeze other streams


class Turns:
    def __init__(self) -> None:
        self._proposals = 0  # under way
        self._ended = asyncio.Event()
        self._deadline = 0.0

    @contextlib.contextmanager
    def drafting(self) -> Iterator[None]:
        if not self._proposals:
            self._ended.clear()
            self._deadline = asyncio.get_running_loop().time() + _LONGEST_SECONDS
        self._proposals += 1
        try:
            yield
        finally:
            self._proposals -= 1
            if not self._proposals:
                self._ended.set()

    async def wait_for_draft(self) -> None:
        if self._proposals:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(self._deadline):
                    await self._ended.wait()
