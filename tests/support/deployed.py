"""Runs the commands and environments of a deployment as processes, each on a host of its own.

Standard input is JSON: {"containers": [{"name", "args", "env", "probe"}], "api_key"}.
"""

import json
import subprocess
import sys
import tempfile
import urllib.request

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.processes import Network, wait_for_replicas


def main():
    plan = json.load(sys.stdin)
    containers, key = plan["containers"], plan["api_key"]
    with Network() as network, tempfile.NamedTemporaryFile("w") as names:
        hosts = [(container, network.host()) for container in containers]
        names.writelines(f"{host.address} {container['name']}\n" for container, host in hosts)
        names.flush()
        subprocess.run(
            ["mount", "--bind", names.name, "/etc/hosts"], check=True
        )  # in our namespace
        for container, host in hosts:
            network.start(*container["args"], prefix=host.prefix, environment=container["env"])

        counts = [sum(c["name"] == name for c in containers) for name in ("target", "draft")]
        front = next(
            host.address for container, host in hosts if container["name"] == "orchestrator"
        )
        wait_for_replicas(f"{front}:50050", *counts, api_key=key)
        body = {
            "prompt": [5, 6, 7],
            "temperature": 0,
            "gamma": 3,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        request = urllib.request.Request(
            f"http://{front}:8000/v1/completions",
            json.dumps(body).encode(),
            {"authorization": f"Bearer {key}"},
        )
        reply, metrics = json.load(urllib.request.urlopen(request)), ""
        for container, host in hosts:
            metrics += urllib.request.urlopen(f"http://{host.address}:9090/metrics").read().decode()
            if probe := container.get("probe"):
                with grpc.insecure_channel(f"{host.address}:{probe['port']}") as channel:
                    question = health_pb2.HealthCheckRequest(service=probe["service"])
                    answer = health_pb2_grpc.HealthStub(channel).Check(question, timeout=5)
                    assert answer.status == answer.SERVING
        print(json.dumps({"reply": reply, "metrics": metrics}))


if __name__ == "__main__":
    main()
