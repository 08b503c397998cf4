"""The caller's end of ProposeBatch or VerifyBatch."""

import asyncio
import itertools
import math
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError

from specserve.errors import DeadlineExceeded, SpecserveError, Unavailable, from_status


class _Waiter(NamedTuple):
    deadline: float
    timeout: float
    future: asyncio.Future[Any]


class BatchStream:
    """When it breaks, its batches fail and its sessions end, and a new one is needed."""

    def __init__(self, call: grpc.aio.StreamStreamCall, response_type: Any) -> None:
        self._call, self._response_type = call, response_type
        self._loop = asyncio.get_running_loop()
        self._ids, self._writing = itertools.count(), asyncio.Lock()
        self._waiting: dict[int, _Waiter] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_time = math.inf
        self.is_open, self._has_written = True, False
        self._first_writes: list[asyncio.Task[None]] = []
        self._reader = asyncio.create_task(self._read())

    async def call(self, request: Any, timeout: float) -> Any:
        request.batch.id = number = next(self._ids)
        future, deadline = self._loop.create_future(), self._loop.time() + timeout
        self._waiting[number] = _Waiter(deadline, timeout, future)
        if deadline < self._alarm_time:
            self._set_alarm(deadline)
        if self._has_written:
            await self._write(request)
        else:  # gRPC never wakes a first write whose call is cancelled while it connects
            self._first_writes.append(asyncio.create_task(self._write(request)))
        return await future

    async def _write(self, request: Any) -> None:
        """It fails when the stream has ended, which the reader will see too."""
        try:
            async with self._writing:
                await self._call.write(request.SerializeToString())
            self._has_written = True
        except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            return
        except asyncio.CancelledError:  # which is also how a write learns of `close`
            if (task := asyncio.current_task()) and task.cancelling():
                raise

    def close(self, error: SpecserveError | None = None) -> None:
        self.is_open = False
        self._call.cancel()
        self._set_alarm(math.inf)
        for write in self._first_writes:
            write.cancel()
        for *_, future in self._waiting.values():
            if not future.done():
                future.set_exception(error or Unavailable("the stream of batches has ended"))
        self._waiting.clear()

    def _set_alarm(self, when: float) -> None:
        """One for all the batches: a timer for each would cost as much as parsing it."""
        if self._alarm:
            self._alarm.cancel()
        self._alarm_time = when
        self._alarm = self._loop.call_at(when, self._ring) if when < math.inf else None

    def _ring(self) -> None:
        first = min(self._waiting.values(), key=lambda waiter: waiter.deadline, default=None)
        if first and first.deadline <= self._loop.time():
            self.close(DeadlineExceeded(f"a batch took over {first.timeout:g} s"))
        else:
            self._set_alarm(first.deadline if first else math.inf)

    async def _read(self) -> None:
        error = None
        try:
            while (data := await self._call.read()) is not grpc.aio.EOF:
                response = self._response_type.FromString(data)
                waiter = self._waiting.pop(response.outcome.id, None)
                if waiter and not waiter.future.done():
                    waiter.future.set_result(response)
        except grpc.aio.AioRpcError as failure:
            error = from_status(failure.code(), failure.details())
        except DecodeError:
            error = SpecserveError("a response to a batch is not valid")
        finally:
            self.close(error)
