"""What the draft and target services have in common: streams of batches, and batches of one."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from prometheus_client import CollectorRegistry

from specserve import v1
from specserve.engine.batcher import Backend, Batcher
from specserve.engine.job import Call, Job
from specserve.engine.session_spans import SessionSpans
from specserve.errors import SetupError, SpecserveError, Superseded, from_number, require
from specserve.protocol import limits
from specserve.rpc import logs
from specserve.rpc.metrics import watch

_UNANSWERED = 64  # batches of one stream; it is not read meanwhile


def trial_batch(rule: str) -> v1.Batch:
    """For a warm-up: one token, with settings that take every path."""
    sampling = v1.Sampling(top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1})
    decoding = v1.Decoding(sampling=sampling, rule=rule)
    opening = v1.Opening(decoding=decoding, logprobs=1, is_planned=True)
    return v1.Batch(openings=[opening], sessions=[0], keeps=[0], counts=[1], tokens=[0])


class BatchService:
    def __init__(
        self, backend: Backend, role: str, session_ttl: float, registry: CollectorRegistry
    ) -> None:
        self.sessions, self._backend = backend.sessions, backend
        self._latest: dict[str, object] = {}  # the call that each lone session is serving
        self._spans = SessionSpans(self.sessions, role)
        self.batcher = Batcher(backend, self.serve, session_ttl)
        watch(registry, "sessions", "Open sessions", lambda: self.session_count)
        watch(registry, "calls_waiting", "Entries not yet answered", lambda: self.batcher.waiting)

    def check(self, request: Any) -> None:
        """Refuse a batch whose arrays do not fit together."""
        raise NotImplementedError

    def serve(self, job: Job) -> list[Any]:
        """A response for each call. It runs in one of the batcher's threads."""
        raise NotImplementedError

    @property
    def session_count(self) -> int:
        return len(self.sessions.slots)

    def close(self) -> None:
        self.batcher.stop()
        self._spans.close()

    def warm_up(self, request: Any) -> None:
        """Serve a batch that nobody waits for, so that its kernels are compiled. Then forget it."""
        call = self._call(self, request, lambda _: None)
        with self._backend.thread(), self._backend.turn.lock:
            self.serve(job := Job([call], is_trial=True))
            self._release_all(self)
        if any(type(error) is SpecserveError for error in job.failures.values()):
            raise SetupError("a trial pass of the model failed; the log has the cause")

    async def exchange(
        self, read: Callable[[], Awaitable[Any]], write: Callable[[Any], Awaitable[None]]
    ) -> None:
        """Answer a stream of batches."""
        owner, room = object(), asyncio.Semaphore(_UNANSWERED)
        outbox: asyncio.Queue[Any] = asyncio.Queue()

        async def receive() -> None:
            try:
                while await room.acquire() and (request := await read()) is not None:
                    self.batcher.submit(self._call(owner, request, outbox.put_nowait))
                for _ in range(_UNANSWERED - 1):  # the caller has finished, but still reads
                    await room.acquire()
                outbox.put_nowait(None)
            except Exception as error:
                outbox.put_nowait(error)

        receiver = asyncio.create_task(receive())
        try:
            while (response := _checked(await outbox.get())) is not None:
                await write(response)
                room.release()
        finally:
            receiver.cancel()
            self._command(owner, lambda: self._release_all(owner))

    async def alone(self, context: v1.Context, opening: v1.Opening, request: Any) -> Any:
        """Serve one session's call as a batch of one, until it is answered."""
        owner, batch = context.session_id, request.batch
        require(0 < len(owner) <= 128, "session_id must have 1 to 128 characters")
        opening.cache_scope, opening.request_id = context.cache_scope, logs.request_id(owner)
        batch.openings.append(opening)
        batch.sessions.append(0)
        batch.keeps.append(context.keep)
        batch.counts.append(len(context.append))
        batch.tokens.extend(context.append)
        earlier = v1.Outcome()
        self._latest[owner] = marker = object()
        try:
            while self._latest.get(owner) is marker:
                future = asyncio.get_running_loop().create_future()
                self.batcher.submit(self._call(owner, request, _settler(future)))
                outcome = (response := _checked(await future)).outcome
                for failure in outcome.failures:
                    raise from_number(failure.code, failure.details)
                earlier.total_ms += outcome.total_ms
                earlier.passes.extend(outcome.passes)
                if not outcome.deferred:
                    outcome.CopyFrom(earlier)
                    return response
                batch.keeps[0], batch.counts[0] = batch.keeps[0] + batch.counts[0], 0
                del batch.tokens[:], batch.openings[:]
            raise Superseded("a later call took over the session")
        except asyncio.CancelledError:  # the caller hung up, and may never send Release
            if self._latest.get(owner) is marker:
                self._command(owner, lambda: self.sessions.release((owner, 0)))
            raise
        finally:
            if self._latest.get(owner) is marker:
                del self._latest[owner]

    async def change(self, session_id: str, command: Callable[[], object]) -> None:
        """Change a lone session, in place of any call that it is serving."""
        self._latest.pop(session_id, None)
        _checked(await self._command(session_id, command))

    async def Release(self, request: v1.ReleaseRequest, caller: bytes) -> v1.ReleaseResponse:
        key = (request.session_id, 0)
        await self.change(request.session_id, lambda: self.sessions.release(key))
        return v1.ReleaseResponse()

    def _call(self, owner: Hashable, request: Any, reply: Callable[[Any], None]) -> Call:
        batch = request.batch
        sessions, openings = batch.sessions[:], batch.openings[:]
        require(
            len(set(sessions)) == len(sessions) == len(batch.keeps) == len(batch.counts)
            and sum(batch.counts[:]) == len(batch.tokens)
            and not (openings and max(opening.entry for opening in openings) >= len(sessions)),
            "a batch must have a different session, a keep and a count for each entry",
        )
        require(len(sessions) <= limits.MAX_SESSIONS, "a batch has more entries than can be held")
        self.check(request)
        keys = [(owner, number) for number in sessions]
        releases = [(owner, number) for number in batch.releases[:]]
        return Call(owner, keys, reply, request, releases)

    def _command(self, owner: Hashable, command: Callable[[], object]) -> asyncio.Future[Any]:
        """It runs once none of the owner's sessions is being served."""
        future = asyncio.get_running_loop().create_future()
        self.batcher.submit(Call(owner, [], _settler(future), command=command))
        return future

    def _release_all(self, owner: Hashable) -> None:
        for key in [key for key in self.sessions.slots if key[0] is owner]:
            self.sessions.release(key)


def _checked(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise reply
    return reply


def _settler(future: asyncio.Future[Any]) -> Callable[[Any], None]:
    return lambda result: None if future.cancelled() else future.set_result(result)
