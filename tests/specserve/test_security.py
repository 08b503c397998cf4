"""Keys, TLS, and what callers and logs can learn."""

import logging
import ssl

import grpc
import httpx
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from orchestrator.fleet.link import Credentials
from specserve import v1
from specserve.errors import InvalidRequest, SetupError, Unauthenticated, Unavailable
from specserve.rpc.logs import JsonFormatter
from specserve.rpc.security import Access, Tls
from specserve.rpc.server import Listening

REQUEST = {"token_ids": [7] * 100, "max_tokens": 3, "gamma": 1}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "example.com"])
def test_an_open_address_needs_a_key_or_consent(host):
    with pytest.raises(SetupError, match="set --api-key, or pass --allow-anonymous"):
        Access().check_exposure(host, "--api-key")
    Access(["key"]).check_exposure(host, "")
    Access(allow_anonymous=True).check_exposure(host, "")


async def test_clients_and_services_have_separate_keys(cluster, model, caplog):
    caplog.set_level(logging.INFO)
    inner = Listening(access=Access(["inner-secret"]))
    target, draft = await cluster.target(model(), inner), await cluster.draft("lookup", inner)
    front = Listening(access=Access(["alice-secret", "bob-secret"]))
    await cluster.orchestrator([target], [draft], front, credentials=Credentials("inner-secret"))
    address = cluster.front.server.address
    for key in (None, "inner-secret", "alice"):
        with pytest.raises(Unauthenticated):
            await (await cluster.client(address, api_key=key)).generate(**REQUEST)
    async with grpc.aio.insecure_channel(target.address) as channel:
        with pytest.raises(grpc.aio.AioRpcError, match="UNAUTHENTICATED"):
            await v1.TargetStub(channel).Release(
                v1.ReleaseRequest(), metadata=[("authorization", "Bearer bob-secret")]
            )

    alice, bob = [
        await cluster.client(address, api_key=f"{name}-secret") for name in ("alice", "bob")
    ]
    cached = [
        (await client.generate(**REQUEST)).usage.cached_tokens for client in (alice, alice, bob)
    ]
    assert [bool(tokens) for tokens in cached] == [False, True, False]
    salted = [(alice, "a"), (alice, "a"), (alice, "b"), (bob, "a")]
    replies = [await client.generate(**REQUEST, cache_salt=salt) for client, salt in salted]
    assert [bool(reply.usage.cached_tokens) for reply in replies] == [False, True, False, False]

    caplog.clear()
    await alice.generate("a secret prompt", max_tokens=3, gamma=1)
    (request_id,) = {record.fields["request_id"] for record in caplog.records}
    assert (len(caplog.records), len(request_id)) == (3, 16)  # a line from each service
    with pytest.raises(InvalidRequest):
        await alice.generate("the", regex="secret(")
    assert "secret" not in "".join(map(JsonFormatter("test").format, caplog.records))


async def test_strangers_on_a_network_share_no_prefix_without_a_salt(cluster, model, monkeypatch):
    monkeypatch.setattr("orchestrator.main.is_loopback", lambda _: False)
    client = await cluster.serve(model())
    assert [(await client.generate(**REQUEST)).usage.cached_tokens for _ in range(2)] == [0, 0]
    replies = [await client.generate(**REQUEST, cache_salt="ours") for _ in range(2)]
    assert [bool(reply.usage.cached_tokens) for reply in replies] == [False, True]


async def test_a_wrong_service_token_is_named(cluster, model):
    target = await cluster.target(model(), Listening(access=Access(["right"])))
    await cluster.orchestrator([target], wait=False, credentials=Credentials("wrong"))
    with pytest.raises(SetupError, match="does not accept this orchestrator's --service-token"):
        await cluster.following


async def test_mutual_tls_all_the_way_with_plain_probes(cluster, model, tmp_path):
    authority, files = trustme.CA(), [tmp_path / name for name in ("cert", "key", "ca")]
    leaf = authority.issue_cert("127.0.0.1")
    for blob, file in zip(
        (leaf.cert_chain_pems[0], leaf.private_key_pem, authority.cert_pem), files, strict=True
    ):
        blob.write_to_path(file)
    tls = Tls(*files)
    listening = Listening(access=Access(tls=tls), probe_port=0)
    target = await cluster.target(model(), listening)
    plain = await cluster.orchestrator(
        [target], [], listening, credentials=Credentials(tls=tls), http_port=0
    )
    address = cluster.front.server.address
    assert (await (await cluster.client(address, tls=tls)).generate(**REQUEST)).token_ids
    for client in (plain, await cluster.client(address, tls=Tls(ca=tls.ca))):
        with pytest.raises(Unavailable):
            await client.generate(**REQUEST)

    context = ssl.create_default_context(cafile=tls.ca)
    with pytest.raises(httpx.TransportError):
        async with httpx.AsyncClient(verify=context) as http:
            await http.get(f"{cluster.front.http.url}/health")
    leaf.configure_cert(context)
    async with httpx.AsyncClient(verify=context) as http:
        assert (await http.get(f"{cluster.front.http.url}/health")).status_code == 200

    async with grpc.aio.insecure_channel(f"127.0.0.1:{target.server.probe_port}") as channel:
        answer = await health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service="specserve.v1.Target")
        )
        assert answer.status == answer.SERVING
        with pytest.raises(grpc.aio.AioRpcError, match="UNIMPLEMENTED"):
            await v1.TargetStub(channel).Info(v1.ModelInfoRequest())
