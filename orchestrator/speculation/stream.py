"""One request while it is being generated: its tokens, its sessions, and its unread responses."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from typing import Any

from orchestrator.fleet.sessions import Session
from orchestrator.request import Request
from orchestrator.speculation import rules
from orchestrator.text.output import Output
from specserve import v1
from specserve.protocol import noise
from specserve.protocol.proposals import Proposal

_BACKLOG = 2  # unread responses, at which a stream leaves the batch until its client reads


class Stream:
    def __init__(self, request: Request, output: Output, opening: v1.Opening) -> None:
        self.request, self.output, self.opening = request, output, opening
        self.rule = rules.by_name(request.decoding.rule)
        self.tokens = list(request.prompt)
        self.final_length = len(request.prompt) + request.max_tokens
        can_stop = request.decoding.end_tokens or request.stop
        least = request.decoding.min_tokens if can_stop else request.max_tokens
        self.certain_length = len(request.prompt) + least
        self.proposal: Proposal | None = None  # this round's; it is kept while the target defers

        self.target: Session | None = None
        self.resume: Callable[[Stream], None] | None = None  # offers it to its target's loop
        self.is_in_round = False
        self.resends = 0  # in a row

        self.draft: Session | None = None
        self.draft_task: asyncio.Task[Any] | None = None  # a prefill, or drafting ahead
        self.ahead_from = 0  # the length of the text that drafting ahead started from
        self.awaits_draft = False
        self.drafted_to = 0  # the length of the text after its last speculative round
        self.no_draft_until = math.inf if request.gamma == 0 else 0.0

        self._unread: deque[v1.GenerateResponse | Exception] = deque()
        self._reader: asyncio.Future[None] | None = None

    @property
    def can_go_on(self) -> bool:
        return len(self._unread) < _BACKLOG and not (self.is_in_round or self.awaits_draft)

    def draw(self, node: int) -> float:
        """The r that the p/q rules test this round's node with."""
        key = noise.key(self.request.decoding.seed, len(self.tokens), noise.Stream.TEST)
        return noise.uniform(key, node)

    def advance(self, tokens: list[int]) -> None:
        if self.drafted_to == len(self.tokens):
            self.drafted_to += len(tokens)
        self.tokens += tokens
        self.proposal = None

    def put(self, item: v1.GenerateResponse | Exception) -> None:
        self._unread.append(item)
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    async def get(self) -> v1.GenerateResponse:
        if not self._unread:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        item = self._unread.popleft()
        if isinstance(item, Exception):
            raise item
        if self.resume and len(self._unread) == _BACKLOG - 1:
            self.resume(self)
        return item

    def leave_target(self, reason: Exception | None = None) -> None:
        if self.target:
            self.target.close()
            self.target = self.resume = None
            if reason:
                self.put(reason)

    def leave_draft(self) -> None:
        if self.draft:
            self.draft.close()
            self.draft, self.drafted_to = None, 0

    def close(self) -> None:
        self.no_draft_until = math.inf
        self.leave_target()
        self.leave_draft()
