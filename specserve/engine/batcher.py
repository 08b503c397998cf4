"""The engine's loop: take the batches that wait, serve them as one job, and answer each.

Its threads take turns under one lock, which a job lets go of only while it waits for the device.
So with two, one prepares the next pass while the other's runs. The event loop never waits for them.
"""

import asyncio
import contextlib
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from specserve.engine.job import Call, Job
from specserve.engine.sessions import Sessions
from specserve.errors import SpecserveError

log = logging.getLogger(__name__)
_TICK_SECONDS = 0.2  # how often it looks for expired sessions
_RETRY_SECONDS = 0.005  # before it says that all must wait, or the caller would ask in a tight loop


class Turn:
    """The right to touch the sessions and to queue work on the device."""

    def __init__(self) -> None:
        self.lock = threading.Lock()

    def wait[T](self, result: Callable[[], T]) -> T:
        self.lock.release()
        try:
            return result()
        finally:
            self.lock.acquire()


class Backend(Protocol):
    sessions: Sessions
    turn: Turn
    jobs_in_flight: int

    def thread(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds all that one of the batcher's threads does."""


class Batcher:
    def __init__(
        self, backend: Backend, serve: Callable[[Job], Sequence[Any]], session_ttl: float
    ) -> None:
        """`serve` gives a response for each call of a job. SystemExit ends the process."""
        self._backend, self._serve, self._ttl = backend, serve, session_ttl
        self._sessions, self._turn = backend.sessions, backend.turn
        self._loop = asyncio.get_running_loop()
        self._inbox: deque[Call] = deque()
        self._bell: SimpleQueue[None] = SimpleQueue()  # rung when there may be more to take
        self._expected = _Returns()
        self._next_tick = 0.0
        self._running = True
        self._threads = [
            threading.Thread(target=self._run_or_exit, name="batcher", daemon=True)
            for _ in range(backend.jobs_in_flight)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def waiting(self) -> int:
        """Entries that have arrived and are not yet answered."""
        return len(self._sessions.busy) + sum(len(call.keys) for call in self._inbox.copy())

    def has_queue(self) -> bool:
        return bool(self._inbox)

    def submit(self, call: Call) -> None:
        self._inbox.append(call)
        self._bell.put(None)

    def stop(self) -> None:
        self._running = False
        for _ in self._threads:
            self._bell.put(None)
        for thread in self._threads:
            thread.join()

    def _run_or_exit(self) -> None:
        try:
            with self._backend.thread():
                wait = _TICK_SECONDS
                while self._running:
                    with contextlib.suppress(Empty):
                        self._bell.get(timeout=wait)
                    with self._turn.lock:
                        wait = self._work()
        except BaseException:  # a replica that looked healthy and answered nothing would be worse
            log.exception("the engine has failed")
            os._exit(os.EX_SOFTWARE)

    def _work(self) -> float:
        """Returns the seconds after which to look again."""
        while self._running:
            if (now := time.perf_counter()) > self._next_tick:
                self._next_tick = now + _TICK_SECONDS
                self._sessions.expire(self._ttl)
                self._expected.forget(now)
            if not self._inbox:
                break
            if patience := self._expected.patience(self._inbox.copy(), now):
                return patience
            if not (calls := self._take()):
                break
            self._run(Job(calls))
        return _TICK_SECONDS

    def _take(self) -> list[Call]:
        """In order, as far as one that needs a session which is being served."""
        calls, busy = [], self._sessions.busy
        while self._inbox:
            call = self._inbox[0]
            if not (busy.isdisjoint(call.keys) and busy.isdisjoint(call.releases)):
                break
            if call.command and any(owner == call.owner for owner, _ in busy):
                break
            self._inbox.popleft()
            if call.command:
                self._loop.call_soon_threadsafe(call.reply, _attempt(call.command))
            else:
                busy.update(call.keys)
                calls.append(call)
        return calls

    def _run(self, job: Job) -> None:
        began = time.perf_counter()
        try:
            responses = self._serve(job)
        except Exception:  # its sessions may be half changed, so they go too
            log.exception("a batch failed")
            responses = [SpecserveError("a batch failed; the server's log has the cause")] * len(
                job.calls
            )
            for key in (key for call in job.calls for key in call.keys):
                self._sessions.release(key)
        for call in job.calls:
            self._sessions.busy.difference_update(call.keys)
        self._expected.note(job, began)
        reply: tuple[Any, ...] = (_reply, job.calls, responses)
        if job.deferred and not job.passes:
            reply = (self._loop.call_later, _RETRY_SECONDS, *reply)
        self._loop.call_soon_threadsafe(*reply)  # last, since the loop will want the GIL at once


class _Returns:
    """Waits a moment for the callers of the last job, where they usually come straight back.

    Otherwise two orchestrators would alternate, and each be served half as often.
    """

    def __init__(self) -> None:
        self._quickest_job = float("inf")
        self._answered: dict[Hashable, float] = {}
        self._due: dict[Hashable, float] = {}

    def note(self, job: Job, began: float) -> None:
        if job.passes:
            now, self._due = time.perf_counter(), {}
            limit = self._quickest_job = min(self._quickest_job, now - began)
            for call in job.calls:
                if (gap := call.arrived - self._answered.get(call.owner, 0)) < limit:
                    self._due[call.owner] = now + min(limit, limit / 2 + 2 * gap)
                self._answered[call.owner] = now

    def patience(self, waiting: Sequence[Call], now: float) -> float:
        for call in waiting:
            self._due.pop(call.owner, None)
        return max(0, max(self._due.values()) - now) if self._due else 0

    def forget(self, now: float) -> None:
        self._answered = {owner: at for owner, at in self._answered.items() if at > now - 10}


def _attempt(command: Callable[[], object]) -> object:
    try:
        return command()
    except SpecserveError as error:
        return error


def _reply(calls: list[Call], responses: Sequence[Any]) -> None:
    for call, response in zip(calls, responses, strict=True):
        call.reply(response)
