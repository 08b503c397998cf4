"""Gives a command its client: of a running deployment, or of services started just for it."""

import contextlib
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import click
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from specserve.client import Client, Tls
from specserve.errors import Unavailable
from specserve.rpc import logs
from specserve.rpc.channel import REPLICA_OPTIONS, connect
from specserve_cli import flags
from specserve_cli.supervisor import Supervisor


@contextlib.contextmanager
def open_client(given: Mapping[str, Any]) -> Iterator[Client]:
    """`given` holds the values of `flags.connection` and `flags.pair`."""
    if address := given["address"]:
        source = click.get_current_context().get_parameter_source
        for name in set(flags.PAIR) - {"threads", "cache_gb", "draft_device"}:
            if source(name) == click.core.ParameterSource.COMMANDLINE:
                spelling = "--" + name.replace("_", "-")
                raise click.UsageError(f"{spelling} cannot change the deployment at --address")
        if given.get("profiling"):
            raise click.UsageError("--profiling is for the orchestrator at --address to be given")
        tls = Tls(given["tls_cert"], given["tls_key"], given["tls_ca"])
        is_encrypted = given["tls"] or tls.ca or tls.cert
        with Client(address, api_key=given["api_key"], tls=tls if is_encrypted else None) as client:
            yield client
        return

    if given["model"]:
        raise click.UsageError("--model chooses among those at --address; --target starts one")
    is_watched = given.get("verbose") or sys.stderr.isatty()
    logging = {"log_level": "startup" if is_watched else "error", "log_format": "text"}
    logs.configure("specserve", logging["log_level"], "text")
    with Supervisor() as supervisor:
        address = supervisor.socket("orchestrator")
        profiling = {name: given.get(name) for name in ("profiling", "trace_file")}
        supervisor.start(given, {"host": address, "target_wait": 1, **logging, **profiling})
        _wait_until_ready(address, supervisor)
        with Client(address, timeout=None) as client:
            try:
                yield client
            except Unavailable:
                supervisor.check()  # says which service ended, and why
                raise
    if given.get("profiling"):
        click.echo(f"The trace is in {given['trace_file']}; open it in Perfetto.", err=True)


def _wait_until_ready(address: str, supervisor: Supervisor) -> None:
    question = health_pb2.HealthCheckRequest(service="specserve.v1.Orchestrator")
    with connect(grpc, address, None, REPLICA_OPTIONS) as channel:
        while True:
            supervisor.check()
            with contextlib.suppress(grpc.RpcError):
                answer = health_pb2_grpc.HealthStub(channel).Check(question, timeout=5)
                if answer.status == answer.SERVING:
                    return
            time.sleep(0.1)
