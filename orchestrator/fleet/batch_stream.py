"""The caller's end of ProposeBatch or VerifyBatch."""

import asyncio
import contextlib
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
        self.is_open = True
        self._reader = asyncio.create_task(self._read())

    async def call(self, request: Any, timeout: float) -> Any:
        request.batch.id = next(self._ids)
        future = self._waiting[request.batch.id] = self._loop.create_future()
        timer = self._loop.call_later(timeout, self._time_out, timeout)
        try:
            async with self._writing:
                # A write fails when the stream has ended, which the reader will see too.
                with contextlib.suppress(
                    grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError
                ):
                    await self._call.write(request.SerializeToString())
        except asyncio.CancelledError:  # which is also how a write learns of `close`
            if (task := asyncio.current_task()) and task.cancelling():
                future.cancel()
                timer.cancel()
                raise
        try:
            return await future
        finally:
            timer.cancel()

    def close(self, error: SpecserveError | None = None) -> None:
        self.is_open = False
        self._call.cancel()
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
