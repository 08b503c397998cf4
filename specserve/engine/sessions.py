"""Sessions are soft state: any of them may vanish, and its caller then sends the tokens again."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from specserve import v1
from specserve.errors import NotFound, require
from specserve.protocol import limits
from specserve.rpc import logs

log = logging.getLogger(__name__)
T = TypeVar("T")
SESSION_TTL_SECONDS = 120.0


class TokenSequence:
    """The tokens of one session."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.last_used = 0.0
        self.last_gap = 0.0  # seconds between its last answer and the call after
        self.busy = False  # a call is being served
        self._derived: dict[Callable[..., Any], tuple[tuple[Any, ...], Any]] = {}

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        self._derived.clear()

    def extend(self, tokens: list[int]) -> None:
        self.tokens += tokens

    def release(self) -> None:
        """Give back whatever is shared with other sessions."""

    def derived(self, build: Callable[..., T], *arguments: Any) -> T:
        """State that follows the tokens as they grow, such as an index. A truncation drops it."""
        held = self._derived.get(build)
        if held is None or held[0] != arguments:
            held = self._derived[build] = (arguments, build(*arguments))
        result: T = held[1]
        return result


S = TypeVar("S", bound=TokenSequence)


class Sessions(Generic[S]):
    def __init__(
        self, create: Callable[[bytes], S], context_length: int, ttl: float = SESSION_TTL_SECONDS
    ) -> None:
        self._create, self._context_length, self._ttl = create, context_length, ttl
        self.by_age: OrderedDict[str, S] = OrderedDict()  # least recently used first

    def open(self, context: v1.Context) -> S:
        """Keep the session's first `context.keep` tokens, then add `context.append`."""
        session_id, length = context.session_id, context.keep + len(context.append)
        require(0 < len(session_id) <= 128, "session_id must have 1 to 128 characters")
        limit = self._context_length
        require(0 < length <= limit, f"context has {length} tokens; it must have 1 to {limit}")
        if context.keep == 0:
            self.release(session_id)
            self.by_age[session_id] = self._create(context.cache_scope)
            details = logs.fields(request_id=logs.request_id(session_id), tokens=length)
            log.info("session opened", extra=details)
        sequence = self.rollback(session_id, context.keep)
        sequence.extend(list(context.append))
        return sequence

    def rollback(self, session_id: str, keep: int) -> S:
        sequence = self.by_age.get(session_id)
        if sequence is None or len(sequence.tokens) < keep:
            raise NotFound(f"this replica does not hold the session's first {keep} tokens")
        if keep < len(sequence.tokens):
            sequence.truncate(keep)
        self.touch(session_id)
        return sequence

    def touch(self, session_id: str) -> None:
        self.by_age[session_id].last_used = time.monotonic()
        self.by_age.move_to_end(session_id)

    def release(self, session_id: str) -> None:
        if (sequence := self.by_age.pop(session_id, None)) is not None:
            sequence.release()

    def expire(self) -> None:
        """Free the sessions whose caller seems gone, and the oldest of too many."""
        deadline, surplus = time.monotonic() - self._ttl, len(self.by_age) - limits.MAX_SESSIONS
        expired: list[str] = []
        for session_id, sequence in self.by_age.items():
            if sequence.last_used > deadline and len(expired) >= surplus:
                break
            if not sequence.busy:
                expired.append(session_id)
        for session_id in expired:
            self.release(session_id)
