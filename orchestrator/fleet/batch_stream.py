"""The caller's end of ProposeBatch or VerifyBatch."""

import asyncio
import itertools
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from specserve.errors import DeadlineExceeded, SpecserveError, Unavailable, from_status


class BatchStream:
    """When it breaks, its batches fail and its sessions end, and a new one is needed."""

    def __init__(self, call: grpc.aio.StreamStreamCall, response_type: Any) -> None:
        self._call, self._response_type = call, response_type
        self._loop = asyncio.get_running_loop()
        self._ids, self._writing = itertools.count(), asyncio.Lock()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self.is_open, self._has_written = True, False
        self._first_writes: list[asyncio.Task[None]] = []
        self._reader = asyncio.create_task(self._read())

    async def call(self, request: Any, timeout: float) -> Any:
        request.batch.id = next(self._ids)
        future = self._waiting[request.batch.id] = self._loop.create_future()
        timer = self._loop.call_later(timeout, self._time_out, timeout)
        try:
            if self._has_written:
                await self._write(request)
            else:  # gRPC never wakes a first write whose call is cancelled while it connects
                self._first_writes.append(asyncio.create_task(self._write(request)))
            return await future
        finally:
            timer.cancel()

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
        for write in self._first_writes:
            write.cancel()
        for future in self._waiting.values():
            if not future.done():
                future.set_exception(error or Unavailable("the stream of batches has ended"))
        self._waiting.clear()

    def _time_out(self, timeout: float) -> None:
        self.close(DeadlineExceeded(f"a batch took over {timeout:g} s"))

    async def _read(self) -> None:
        error = None
        try:
            while (data := await self._call.read()) is not grpc.aio.EOF:
                response = self._response_type.FromString(data)
                future = self._waiting.pop(response.outcome.id, None)
                if future and not future.done():
                    future.set_result(response)
        except grpc.aio.AioRpcError as failure:
            error = from_status(failure.code(), failure.details())
        except DecodeError:
            error = SpecserveError("a response to a batch is not valid")
        finally:
            self.close(error)
