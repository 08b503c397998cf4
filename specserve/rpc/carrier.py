"""Both ends of the Carrier service, which takes many calls over one stream: see carrier.proto."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from specserve import v1
from specserve.errors import DeadlineExceeded, SpecserveError, Unavailable, from_status, require

SERVICE_NAME = "specserve.v1.Carrier"
_BATCH_BYTES = 2**20  # a message is closed once it holds this much


async def _keep_sending(outbox: asyncio.Queue[Any], send: Callable[..., Awaitable[None]]) -> None:
    """What gathers during one write goes out with the next, so nothing waits for company."""
    # A write fails when the stream has ended, which its reader will see too.
    with contextlib.suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
        while True:
            batch = [await outbox.get()]
            size = batch[0].ByteSize()
            while size < _BATCH_BYTES and not outbox.empty():
                batch.append(outbox.get_nowait())
                size += batch[-1].ByteSize()
            await send(batch)


async def answer_calls(
    batches: AsyncIterator[v1.CallBatch],
    answer: Callable[[str, bytes], Awaitable[bytes]],
    write: Callable[[bytes], Awaitable[None]],
) -> None:
    """The server's end. `answer` takes a method and its request, and raises only our errors."""
    running: dict[int, asyncio.Task[None]] = {}
    outbox: asyncio.Queue[v1.Reply] = asyncio.Queue()

    async def run(call: v1.Call) -> None:
        try:
            reply = v1.Reply(id=call.id, response=await answer(call.method, call.request))
        except SpecserveError as error:
            reply = v1.Reply(id=call.id, code=error.code.value[0], details=str(error))
        running.pop(call.id, None)
        outbox.put_nowait(reply)

    async def send(replies: list[v1.Reply]) -> None:
        await write(v1.ReplyBatch(replies=replies).SerializeToString())

    sender = asyncio.create_task(_keep_sending(outbox, send))
    try:
        async for batch in batches:
            for call in batch.calls:
                if call.method:
                    require(call.id not in running, "id is that of a call in progress")
                    running[call.id] = asyncio.create_task(run(call))
                elif task := running.pop(call.id, None):
                    task.cancel()
    finally:
        for task in (sender, *running.values()):
            task.cancel()


class CarrierStream:
    """The caller's end. When it breaks, its calls are Unavailable, and a new one is needed."""

    def __init__(self, channel: grpc.aio.Channel, metadata: tuple[tuple[str, str], ...]) -> None:
        self._stream = v1.CarrierStub(channel).Carry(metadata=metadata)
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[v1.Reply]] = {}
        self._outbox: asyncio.Queue[v1.Call] = asyncio.Queue()
        self._reader = asyncio.create_task(self._read())

    @property
    def is_open(self) -> bool:
        return not self._reader.done()

    def close(self) -> None:
        self._stream.cancel()

    async def call(self, method: str, request: bytes, timeout: float) -> bytes:
        call = v1.Call(id=next(self._ids), method=method, request=request)
        future = self._waiting[call.id] = asyncio.get_running_loop().create_future()
        self._outbox.put_nowait(call)
        try:
            async with asyncio.timeout(timeout):
                reply = await future
        except TimeoutError:
            raise DeadlineExceeded(f"{method} took over {timeout:g} s") from None
        finally:
            if self._waiting.pop(call.id, None):  # not answered, and no longer wanted
                self._outbox.put_nowait(v1.Call(id=call.id))
        if reply.code:
            statuses = (status for status in grpc.StatusCode if status.value[0] == reply.code)
            raise from_status(next(statuses, grpc.StatusCode.UNKNOWN), reply.details)
        return reply.response

    async def _read(self) -> None:
        async def send(calls: list[v1.Call]) -> None:
            await self._stream.write(v1.CallBatch(calls=calls))

        sender, reason = asyncio.create_task(_keep_sending(self._outbox, send)), "it has ended"
        try:
            async for batch in self._stream:
                for reply in batch.replies:
                    future = self._waiting.pop(reply.id, None)
                    if future and not future.done():
                        future.set_result(reply)
        except grpc.aio.AioRpcError as error:
            reason = error.details()
        finally:
            sender.cancel()
            self._stream.cancel()
            for future in self._waiting.values():
                if not future.done():
                    future.set_exception(Unavailable(f"the stream of calls broke: {reason}"))
