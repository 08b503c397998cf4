"""Continuous batching. One thread owns model and sessions; the event loop never waits on it."""

import asyncio
import contextlib
import functools
import logging
import os
import threading
import time
from asyncio import Future
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import torch
from prometheus_client import Counter

from specserve import v1
from specserve.engine.cache.sequence import CachedSequence
from specserve.engine.query import Answer, Program
from specserve.engine.runner import Runner
from specserve.engine.sampling.sampler import Draw
from specserve.engine.scheduler import Job, Scheduler
from specserve.engine.sessions import Sessions
from specserve.errors import NotFound, Overloaded, Superseded

log = logging.getLogger(__name__)
T = TypeVar("T")
_TICK_SECONDS = 0.2  # how often an idle batcher looks for expired sessions and freed pages


class Batcher:
    def __init__(self, runner: Runner, session_ttl: float, queues_for_cache: bool) -> None:
        self.runner, self._queues_for_cache = runner, queues_for_cache
        self.sessions = Sessions(runner.new_sequence, runner.context_length, session_ttl)
        self.scheduler = Scheduler(runner.pool, self.sessions, runner.ops)
        self._jobs: dict[str, tuple[Job, Future[Any]]] = {}  # by session, oldest first
        self._inbox: SimpleQueue[tuple[Callable[[Future[Any]], None], Future[Any]]] = SimpleQueue()
        self._outcomes: list[tuple[Future[Any], object]] = []  # not yet delivered
        self.busy_seconds = Counter("specserve_busy_seconds", "Time in passes", registry=None)
        self.rows = Counter("specserve_rows", "Tokens computed", registry=None)
        self._running = True
        self._thread = threading.Thread(target=self._run_or_exit, name="batcher", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        """Calls that have arrived and are not yet answered."""
        return len(self._jobs) + self._inbox.qsize()

    async def serve(
        self, context: v1.Context, nodes: int, start: Callable[[CachedSequence], Program[T]]
    ) -> T:
        """Update a session, and run a program that adds at most `nodes` guesses to it."""
        command = functools.partial(self._start, time.monotonic(), context, nodes, start)
        result: T = await self._post(command)
        return result

    async def rollback(self, session_id: str, keep: int) -> None:
        await self._change(session_id, lambda: self.sessions.rollback(session_id, keep))

    async def release(self, session_id: str) -> None:
        await self._change(session_id, lambda: self.sessions.release(session_id))

    def stop(self) -> None:
        self._running = False
        self._thread.join()

    def _post(self, command: Callable[[Future[Any]], None]) -> Future[Any]:
        future = asyncio.get_running_loop().create_future()
        self._inbox.put((command, future))
        return future

    async def _change(self, session_id: str, change: Callable[[], object]) -> None:
        def command(future: Future[None]) -> None:
            self._interrupt(session_id)
            change()
            self._outcomes.append((future, None))

        await self._post(command)

    # Everything below runs on the batcher's thread.

    def _run_or_exit(self) -> None:
        try:
            self._loop()
        except Exception:  # a replica that looked healthy and answered nothing would be worse
            log.exception("the engine has failed")
            os._exit(os.EX_SOFTWARE)

    @torch.inference_mode()
    def _loop(self) -> None:
        wait = _TICK_SECONDS
        while self._running:
            self._take_commands(wait)
            for session_id, (_, future) in list(self._jobs.items()):
                if future.cancelled():  # the caller hung up, and may never send Release
                    self._abandon(session_id, None)
            self._deliver()
            self.sessions.expire()
            wait = self.scheduler.patience(job for job, _ in self._jobs.values())
            if not wait and not self._run_pass():
                wait = _TICK_SECONDS
            self._deliver()

    def _take_commands(self, wait: float) -> None:
        with contextlib.suppress(Empty):
            while True:
                command, future = self._inbox.get(timeout=wait)
                wait = 0
                try:
                    command(future)
                except Exception as error:
                    self._outcomes.append((future, error))

    def _start(
        self,
        arrived: float,
        context: v1.Context,
        nodes: int,
        start: Callable[[CachedSequence], Program[Any]],
        future: Future[Any],
    ) -> None:
        self._interrupt(context.session_id)
        if known := self.sessions.by_age.get(context.session_id):
            known.last_gap = max(0.0, arrived - known.last_used)
        sequence = self.sessions.open(context)
        program = start(sequence)
        job = Job(context.session_id, sequence, nodes, program, next(program))
        sequence.busy = True
        self._jobs[job.session_id] = (job, future)

    def _run_pass(self) -> bool:
        batch = self.scheduler.schedule(job for job, _ in self._jobs.values())
        if not self._queues_for_cache:
            self._turn_away_the_queue()
        if not batch:
            return False
        answered = [job for job, span in batch if span.outputs]
        draws = [Draw(job.sequence, job.query) for job in answered]
        started = time.perf_counter()
        try:
            answers = self.runner.run([span for _, span in batch], draws)
            seconds = time.perf_counter() - started
            self.scheduler.record(batch, seconds)
            self.busy_seconds.inc(seconds)
            self.rows.inc(sum(span.rows for _, span in batch))
        except (MemoryError, torch.OutOfMemoryError):
            job, _ = max(batch, key=lambda entry: entry[1].rows)
            for other, _ in batch:  # the others start again from their tokens
                if other is not job:
                    self._abandon(other.session_id, NotFound("the pass was dropped"))
            self._abandon(job.session_id, Overloaded("the device is out of memory"))
        except torch.AcceleratorError:
            raise  # every later call to the device would fail too
        except Exception as error:
            for job, _ in batch:
                self._abandon(job.session_id, error)
        else:
            for job, draw, answer in zip(answered, draws, answers, strict=True):
                self._resume(job, draw.error or answer)
        return True

    def _turn_away_the_queue(self) -> None:
        for job, _ in list(self._jobs.values()):
            if not job.sequence.pages:
                self._abandon(job.session_id, Overloaded("the cache is full"))

    def _resume(self, job: Job, answer: Answer | Exception) -> None:
        try:
            if isinstance(answer, Exception):
                raise answer
            job.query = job.program.send(answer)
        except StopIteration as finished:
            self._finish(job.session_id, finished.value)
        except Exception as error:
            self._abandon(job.session_id, error)

    def _interrupt(self, session_id: str) -> None:
        if session_id in self._jobs:
            self._finish(session_id, Superseded("a later call took over the session"))

    def _finish(self, session_id: str, outcome: object) -> None:
        job, future = self._jobs.pop(session_id)
        job.sequence.busy = False
        self.sessions.touch(session_id)
        self._outcomes.append((future, outcome))

    def _abandon(self, session_id: str, error: Exception | None) -> None:
        _, future = self._jobs.pop(session_id)
        self.sessions.release(session_id)
        self._outcomes.append((future, error))

    def _deliver(self) -> None:
        """All at once, so that a batch wakes the event loop once and goes back in one message."""
        if outcomes := self._outcomes:
            self._outcomes = []
            outcomes[0][0].get_loop().call_soon_threadsafe(_settle, outcomes)


def _settle(outcomes: list[tuple[Future[Any], object]]) -> None:
    for future, outcome in outcomes:
        if future.cancelled():  # the caller may hang up at any moment
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
