"""The Python client. Failures raise the classes of `specserve.errors`.

with Client("localhost:50050") as client:
    for part in client.stream(messages=[{"role": "user", "content": "Hello"}]):
        print(part.text, end="")
"""

from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, Unpack

import grpc

from specserve import v1
from specserve.errors import Unavailable, from_status, require
from specserve.options import Options, build_request
from specserve.protocol import limits
from specserve.rpc.channel import CLIENT_OPTIONS, connect
from specserve.rpc.security import Tls, bearer

__all__ = ["AsyncClient", "Client", "Options", "Tls"]


class _Connection:
    _api: Any

    def __init__(
        self,
        address: str = "localhost:50050",
        *,
        api_key: str | None = None,
        tls: Tls | None = None,
        timeout: float | None = 3600,
    ) -> None:
        """`timeout` is the deadline of a whole call, in seconds. `Tls()` trusts public CAs."""
        self._address, self._metadata, self._timeout = address, bearer(api_key), timeout
        self._channel = connect(self._api, address, tls, CLIENT_OPTIONS)
        self._stub = v1.OrchestratorStub(self._channel)

    def _start(self, method: Any, request: Any, timeout: float | None) -> Any:
        # gRPC would answer RESOURCE_EXHAUSTED, which invites the caller to try again.
        size, limit = request.ByteSize(), limits.MAX_REQUEST_BYTES
        require(size <= limit, f"the request takes {size} bytes; the limit is {limit}")
        timeout = self._timeout if timeout is None else timeout
        return method(request, timeout=timeout, metadata=self._metadata)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as failure:
            error = from_status(failure.code(), failure.details())
            if isinstance(error, Unavailable):
                error = Unavailable(f"{self._address} is unavailable: {error}")
            raise error from None


class Client(_Connection):
    """Safe to share between threads."""

    _api = grpc

    def generate(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> v1.GenerateResponse:
        with self._translated():
            return self._start(self._stub.Generate, build_request(prompt, **options), timeout)

    def stream(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[v1.GenerateResponse, None, None]:
        """The last part has the finish reason and totals. Closing the stream stops the work."""
        call = self._start(self._stub.GenerateStream, build_request(prompt, **options), timeout)
        try:
            with self._translated():
                yield from call
        finally:
            call.cancel()

    def tokenize(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[int]:
        with self._translated():
            request = build_request(prompt, **options)
            return list(self._start(self._stub.Tokenize, request, timeout).token_ids)

    def detokenize(
        self, token_ids: Sequence[int], model: str | None = None, *, timeout: float | None = None
    ) -> str:
        with self._translated():
            request = v1.DetokenizeRequest(model=model, token_ids=token_ids)
            return self._start(self._stub.Detokenize, request, timeout).text

    def info(self, model: str | None = None, *, timeout: float | None = None) -> v1.InfoResponse:
        with self._translated():
            return self._start(self._stub.Info, v1.InfoRequest(model=model), timeout)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """`Client` for asyncio. Create it inside the event loop that uses it."""

    _api = grpc.aio

    async def generate(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> v1.GenerateResponse:
        with self._translated():
            return await self._start(self._stub.Generate, build_request(prompt, **options), timeout)

    async def stream(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[v1.GenerateResponse, None]:
        call = self._start(self._stub.GenerateStream, build_request(prompt, **options), timeout)
        try:
            with self._translated():
                async for response in call:
                    yield response
        finally:
            call.cancel()

    async def tokenize(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[int]:
        with self._translated():
            request = build_request(prompt, **options)
            return list((await self._start(self._stub.Tokenize, request, timeout)).token_ids)

    async def detokenize(
        self, token_ids: Sequence[int], model: str | None = None, *, timeout: float | None = None
    ) -> str:
        with self._translated():
            request = v1.DetokenizeRequest(model=model, token_ids=token_ids)
            return (await self._start(self._stub.Detokenize, request, timeout)).text

    async def info(
        self, model: str | None = None, *, timeout: float | None = None
    ) -> v1.InfoResponse:
        with self._translated():
            return await self._start(self._stub.Info, v1.InfoRequest(model=model), timeout)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
