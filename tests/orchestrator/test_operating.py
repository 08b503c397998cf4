"""What operators see and set: origins, request ids, spans and metrics."""

import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import httpx
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from specserve import v1
from tests.support.cluster import Cluster

BODY = {"prompt": [7] * 129, "max_tokens": 4, "gamma": 2, "ignore_eos": True}
TRACE, PARENT = "ab" * 16, "cd" * 8


async def test_only_allowed_origins_may_call(cluster, model):
    await cluster.serve(model(), http_port=0, allowed_origins=["https://chat.example"])
    async with httpx.AsyncClient(base_url=cluster.front.http.url) as http:
        for origin, status in (("https://chat.example", 200), ("https://other.example", 403)):
            asking = {"origin": origin, "access-control-request-method": "POST"}
            replies = [
                await http.options("/v1/completions", headers=asking),
                await http.post("/v1/completions", json=BODY, headers={"origin": origin}),
            ]
            granted = {reply.headers.get("access-control-allow-origin") for reply in replies}
            assert (replies[1].status_code, granted) == (
                status,
                {origin if status == 200 else None},
            )


async def test_a_request_id_comes_back_and_is_in_every_log(cluster, model, caplog):
    await cluster.serve(model(), model(), http_port=0)
    caplog.set_level(logging.INFO)
    async with httpx.AsyncClient(base_url=cluster.front.http.url) as http:
        reply = await http.post("/v1/completions", json=BODY, headers={"x-request-id": "mine-1"})
        refusal = await http.post("/v1/completions", json={}, headers={"x-request-id": "a b"})
    assert reply.headers["x-request-id"] == "mine-1" and len(refusal.headers["x-request-id"]) == 16
    async with grpc.aio.insecure_channel(cluster.front.server.address) as channel:
        request = v1.GenerateRequest(prompt="a", max_tokens=4, gamma=2, ignore_eos=True)
        await v1.OrchestratorStub(channel).Generate(request, metadata=[("x-request-id", "mine-2")])
    logged = [getattr(record, "fields", {}).get("request_id") for record in caplog.records]
    assert logged.count("mine-1") == logged.count("mine-2") == 3


async def test_metrics_of_errors_prompts_and_queues(cluster, model):
    await cluster.serve(model(), http_port=0)
    queue = cluster.nodes[0].server.registry
    before = queue.get_sample_value("specserve_queue_seconds_count")
    async with httpx.AsyncClient(base_url=cluster.front.http.url) as http:
        for body in (BODY, BODY, {}):
            await http.post("/v1/completions", json=body)
    assert [cluster.metric("http_responses_total", status=s) for s in ("200", "400")] == [2, 1]
    assert [cluster.metric(f"{kind}_tokens_total") for kind in ("prompt", "cached")] == [258, 128]
    assert queue.get_sample_value("specserve_queue_seconds_count") == before + 2


async def test_the_three_services_export_one_trace(model, monkeypatch):
    spans = {}

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            for part in ExportTraceServiceRequest.FromString(data).resource_spans:
                named = {a.key: a.value.string_value for a in part.resource.attributes}
                spans[named["service.name"]] = part.scope_spans[0].spans[0]
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        monkeypatch.setenv(
            "OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.server_port}"
        )
        async with Cluster() as cluster, httpx.AsyncClient() as http:
            await cluster.serve(model(), model(), http_port=0)
            headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
            await http.post(f"{cluster.front.http.url}/v1/completions", json=BODY, headers=headers)
            await cluster.wait_until_empty()
        collector.shutdown()
    front, *others = (spans[f"specserve-{name}"] for name in ("orchestrator", "draft", "target"))
    assert {span.trace_id.hex() for span in spans.values()} == {TRACE}
    assert front.parent_span_id.hex() == PARENT
    assert [span.parent_span_id for span in others] == [front.span_id] * 2
