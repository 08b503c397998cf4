"""Many calls over one stream, which must behave as calls of their own do."""

import asyncio

import grpc
import pytest

import draft_service.main
from specserve import v1
from specserve.errors import DeadlineExceeded, InvalidRequest, SpecserveError, Unavailable
from specserve.rpc import carrier, handlers
from specserve.rpc.carrier import CarrierStream
from specserve.rpc.security import Access, bearer
from specserve.rpc.server import Listening
from tests.support.cluster import until


class Sleeper:
    """Takes `gamma` milliseconds, and answers with that number."""

    def __init__(self):
        self.asleep = 0

    async def Propose(self, request, caller):
        self.asleep += 1
        try:
            await asyncio.sleep(request.gamma / 1000)
        finally:
            self.asleep -= 1
        return v1.ProposeResponse(steps=request.gamma)

    async def Release(self, request, caller):
        raise KeyError("a secret")


FOREVER = 10**8


async def sleep(stream, ms, timeout=30, **fields):
    request = v1.ProposeRequest(gamma=ms, **fields).SerializeToString()
    return v1.ProposeResponse.FromString(await stream.call("Propose", request, timeout)).steps


@pytest.fixture
async def node(cluster):
    return await cluster.fake(draft_service.main, Sleeper())


@pytest.fixture
async def channel(cluster, node):
    return await cluster.enter_async_context(grpc.aio.insecure_channel(node.address))


async def test_a_slow_call_holds_up_no_other_and_ends_when_cancelled(node, channel):
    stream = CarrierStream(channel, ())
    slow = asyncio.create_task(sleep(stream, FOREVER))
    times = [index * 7 % 20 for index in range(300)]
    assert await asyncio.gather(*(sleep(stream, ms) for ms in times)) == times
    with pytest.raises(DeadlineExceeded):
        await sleep(stream, FOREVER, timeout=0.05)
    await until(lambda: node.service.asleep == 1)
    slow.cancel()
    await until(lambda: node.service.asleep == 0)


async def test_calls_that_together_pass_the_limit_of_a_message_get_through(channel):
    stream, context = CarrierStream(channel, ()), v1.Context(cache_scope=bytes(900_000))
    assert await asyncio.gather(*(sleep(stream, 1, context=context) for _ in range(40))) == [1] * 40


async def test_a_failure_ends_only_its_own_call(channel):
    stream = CarrierStream(channel, ())
    with pytest.raises(SpecserveError, match=r"^Release failed; the server's log has the cause$"):
        await stream.call("Release", b"", 30)
    with pytest.raises(InvalidRequest, match="method must be one of Propose, Release, Info"):
        await stream.call("__init__", b"", 30)
    assert await sleep(stream, 1) == 1


@pytest.mark.parametrize("end", ["server", "caller"])
async def test_calls_end_with_their_stream(node, channel, end):
    stream = CarrierStream(channel, ())
    calls = asyncio.gather(*(sleep(stream, FOREVER) for _ in range(3)), return_exceptions=True)
    await until(lambda: node.service.asleep == 3)
    await (node.server.stop(grace=0) if end == "server" else channel.close())
    assert [type(error) for error in await calls] == [Unavailable] * 3
    assert not stream.is_open
    await until(lambda: node.service.asleep == 0)


TWICE = [v1.Call(id=1, method="Propose", request=b"\x18\x7f")] * 2


@pytest.mark.parametrize("data", [b"\xff", v1.CallBatch(calls=TWICE).SerializeToString()])
async def test_a_bad_message_ends_the_stream_with_its_cause(channel, data):
    call = channel.stream_stream(f"/{carrier.SERVICE_NAME}/Carry")(timeout=30)
    await call.write(data)
    assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT


async def test_the_stream_needs_the_token(cluster):
    draft = await cluster.draft("lookup", Listening(access=Access(["token"])))
    async with grpc.aio.insecure_channel(draft.address) as channel:
        await CarrierStream(channel, bearer("token")).call("Info", b"", 30)
        with pytest.raises(Unavailable, match="send a valid key"):
            await CarrierStream(channel, bearer("wrong")).call("Info", b"", 30)


async def test_a_service_with_no_carrier_is_called_directly(cluster, model, monkeypatch):
    request = {"token_ids": [5, 6], "max_tokens": 30, "ignore_eos": True, "seed": 1, "gamma": 3}
    expected = await (await cluster.serve(model(), model())).generate(**request)
    by_service = handlers.Handlers.by_service
    monkeypatch.setattr(
        handlers.Handlers,
        "by_service",
        lambda self: {k: v for k, v in by_service(self).items() if k != carrier.SERVICE_NAME},
    )
    response = await (await cluster.serve(model(), model())).generate(**request)
    assert (response.token_ids, response.origins) == (expected.token_ids, expected.origins)
    await cluster.wait_until_empty()
