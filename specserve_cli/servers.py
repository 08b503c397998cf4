"""`specserve target`, `draft` and `orchestrator`: one service in this process."""

import dataclasses
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any

import click
import uvloop

from specserve.engine.settings import ModelSettings
from specserve.rpc import logs
from specserve.rpc.security import Tls
from specserve_cli import flags
from specserve_cli.flags import FILE, flag
from specserve_cli.supervisor import exit_with_parent, is_supervised

_DRAFT_WAIT_SECONDS = 60  # so that the first request after "ready to serve" is a fast one


@click.command()
@flag("--model", required=True, help="Hugging Face name, folder, FILE.gguf or NAME:Q4_K_M.")
@flags.group(
    flags.serving, flags.engine, flags.session_ttl, flags.server(50052), flags.service_token
)
def target(**given: Any) -> None:
    """Serve the model whose output users get."""
    _quieten_libraries()
    from target_service.main import run

    _serve_model("target", given, run)


@click.command()
@flag("--model", required=True, help="As for a target; an EAGLE-3 or DFlash head; or lookup.")
@flag("--target", metavar="MODEL", help="For a head, its target. Default: the one that it names.")
@flag("--target-revision", help="The target's --revision.")
@flags.group(
    flags.revision,
    flags.quantization,
    flags.engine,
    flags.session_ttl,
    flags.server(50051),
    flags.service_token,
)
def draft(**given: Any) -> None:
    """Serve draft tokens, from a small model, a head, or by lookup in the text."""
    _quieten_libraries()
    from draft_service.main import run

    _serve_model("draft", given, run)


@click.command()
@flag("--targets", required=True, help="HOST:PORT,... A name stands for all its addresses.")
@flag("--drafts", help="HOST:PORT,... Default: none, which is plain decoding.")
@flag(
    "--target-wait",
    type=click.FloatRange(0),
    default=30,
    help="Seconds that a request waits while no target is up.",
)
@flags.group(flags.server(50050), flags.front, flags.service_token)
@flag("--service-tls-ca", type=FILE, help="Reach drafts and targets over TLS, trusting this CA.")
@flag("--service-tls-cert", type=FILE, help="The client certificate to show them.")
@flag("--service-tls-key", type=FILE, help="Its key.")
def orchestrator(**given: Any) -> None:
    """Answer clients over gRPC and HTTP, using drafts and targets."""
    from orchestrator.fleet.link import Credentials
    from orchestrator.main import OrchestratorSettings, run

    if not flags.split(given["targets"]):
        raise click.BadParameter("name at least one", param_hint="--targets")
    tls = Tls(given["service_tls_cert"], given["service_tls_key"], given["service_tls_ca"])
    token, *_ = *flags.split(given["service_token"]), None
    settings = OrchestratorSettings(
        targets=flags.split(given["targets"]),
        drafts=flags.split(given["drafts"]),
        credentials=Credentials(token, tls if tls.ca or tls.cert else None),
        http_port=None if given["host"].startswith("unix:") else given["http_port"],
        max_requests=given["max_requests"],
        target_wait=given["target_wait"],
        draft_wait=_DRAFT_WAIT_SECONDS if is_supervised() else 0,
        share_anonymous_cache=given["share_anonymous_cache"],
        allowed_origins=[origin.rstrip("/") for origin in flags.split(given["allowed_origins"])],
        trace_file=given["trace_file"] if given["profiling"] else None,
    )
    listening = flags.listening(given, flags.split(given["api_key"]))
    _serve("orchestrator", given, run(settings, listening))


def _quieten_libraries() -> None:
    """They read these as they are imported."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _serve_model(name: str, given: dict[str, Any], run: Callable[..., Any]) -> None:
    settings: dict[str, Any] = {
        field.name: given.get(field.name) for field in dataclasses.fields(ModelSettings)
    }
    listening = flags.listening(given, flags.split(given["service_token"]))
    _serve(name, given, run(ModelSettings(**settings), listening))


def _serve(name: str, given: dict[str, Any], service: Coroutine[Any, Any, None]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # nothing needs saving, even in mid-load
    if is_supervised():
        exit_with_parent()
    logs.configure(name, given["log_level"], given["log_format"])
    if "model" in given:  # importing torch takes the next seconds
        logs.startup.info("starting, with %s", given["model"])
    uvloop.run(service)
