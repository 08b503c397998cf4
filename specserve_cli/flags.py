"""Flags that several commands share."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from specserve.engine.settings import QUANTIZATIONS, SESSION_TTL_SECONDS
from specserve.protocol.decoding import RULES
from specserve.rpc import logs
from specserve.rpc.security import Access, Tls
from specserve.rpc.server import Listening

Decorator = Callable[[Any], Any]
DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PORT = click.IntRange(0, 65535)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def variable(name: str) -> str:
    return "SPECSERVE_" + name.removeprefix("--").replace("-", "_").upper()


def flag(name: str, *aliases: str, **settings: Any) -> Decorator:
    """A flag that its SPECSERVE_* variable can set too."""
    return click.option(name, *aliases, envvar=variable(name), show_envvar=True, **settings)


def group(*flags: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for add in reversed(flags):
            command = add(command)
        return command

    return decorate


def chosen_draft(given: Mapping[str, Any]) -> str:
    return str(given["draft"] or ("lookup" if given["target"] else DEFAULT_DRAFT))


def split(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]


engine = group(
    flag(
        "--dtype",
        type=click.Choice(["auto", "bfloat16", "float16", "float32"]),
        default="auto",
        help="Of weights and cache. auto: the checkpoint's.",
    ),
    flag("--device", default="auto", help="auto, cpu, cuda, cuda:N, or for a target cuda:N,M,..."),
    flag("--threads", type=click.IntRange(1), help="CPU threads. Default: one for each core."),
    flag(
        "--cache-gb",
        type=click.FloatRange(0, min_open=True),
        help="Memory for KV caches, in all. Default: a share of what is free.",
    ),
)
revision = flag("--revision", help="A branch, tag or commit on the Hub. Default: main.")
quantization = flag(
    "--quantization",
    type=click.Choice([*QUANTIZATIONS]),
    help="Round the model's 16-bit weights as it loads. A target's text then changes.",
)
serving = group(
    revision,
    quantization,
    flag("--served-model-name", help="The name that clients choose it by. Default: the model's."),
    flag(
        "--max-model-len", type=click.IntRange(2), help="Most tokens of prompt and output together."
    ),
    flag("--chat-template", metavar="FILE", help="A Jinja template, in place of the model's."),
    flag(
        "--tensor-parallel-size",
        type=click.IntRange(1),
        help="GPUs, or CPU processes, that share every layer of the target. Default: 1.",
    ),
)
session_ttl = flag(
    "--session-ttl",
    type=click.FloatRange(0, min_open=True),
    default=SESSION_TTL_SECONDS,
    help="Seconds after which an idle session is freed.",
)
pair = group(
    flag(
        "--target",
        "--target_model_name",
        metavar="MODEL",
        help=f"Hugging Face name, folder, FILE.gguf or NAME:Q4_K_M. Default: {DEFAULT_TARGET}.",
    ),
    flag(
        "--draft",
        "--approx_model_name",
        metavar="MODEL",
        help=f"A model, head, lookup or none. Default: {DEFAULT_DRAFT}, or with --target, lookup.",
    ),
    serving,
    flag("--draft-revision", help="The draft's --revision."),
    engine,
    flag("--draft-device", help="Default: the same as --device."),
)
PAIR = (
    *("target", "draft", "revision", "served_model_name", "max_model_len", "chat_template"),
    *("draft_revision", "quantization", "dtype", "device", "threads", "cache_gb", "draft_device"),
    "tensor_parallel_size",
)
service_token = flag(
    "--service-token", help="The secret that orchestrators present to drafts and targets."
)
profiling = group(
    flag("--profiling", "-p", is_flag=True, help="Trace all three services' rounds, for Perfetto."),
    flag(
        "--trace-file",
        type=click.Path(dir_okay=False, path_type=Path),
        default="specserve-trace.json",
        help="Where --profiling writes.",
    ),
)
front = group(
    flag("--http-port", type=PORT, default=8000, help="OpenAI API and playground."),
    flag("--api-key", help="Keys that clients must present, separated by commas."),
    flag("--allowed-origins", help="Web pages that may call HTTP: https://HOST,... or * for any."),
    flag(
        "--max-requests",
        type=click.IntRange(1),
        default=1024,
        help="Requests running or queued. More are refused, but for a key under its equal share.",
    ),
    flag(
        "--share-anonymous-cache",
        is_flag=True,
        help="With --allow-anonymous, let all callers share cached prefixes, as on loopback.",
    ),
    profiling,
)
connection = group(
    flag(
        "--address",
        metavar="HOST:PORT",
        help="A running orchestrator. Default: start the services.",
    ),
    flag("--api-key", help="For --address."),
    click.option("--model", help="Which of the models at --address. Default: its first."),
    click.option("--tls", is_flag=True, help="Encrypt the connection to --address."),
    click.option("--tls-ca", type=FILE, help="The CA to trust. Implies --tls."),
    click.option("--tls-cert", type=FILE, help="A client certificate. Implies --tls."),
    click.option("--tls-key", type=FILE, help="Its key."),
)
sampling = group(
    click.option("--top-k", type=int, help="Keep the k likeliest tokens."),
    click.option(
        "--top-p", type=float, help="Keep the likeliest tokens that hold this probability."
    ),
    click.option(
        "--min-p", type=float, help="Keep tokens this fraction as likely as the likeliest."
    ),
    click.option("--seed", "-s", type=int, help="Fixes the text. Default: random."),
    click.option(
        "--gamma",
        "-g",
        type=click.IntRange(0),
        help="Draft tokens per round; 0 is plain decoding. Default: planned.",
    ),
    click.option("--rule", type=click.Choice(RULES), help="The acceptance rule. Default: coupled."),
)


def server(port: int) -> Decorator:
    return group(
        flag(
            "--host",
            default="127.0.0.1",
            help="An address, or unix:PATH. Any but loopback needs a key.",
        ),
        flag("--port", type=PORT, default=port, help="gRPC."),
        flag("--allow-anonymous", is_flag=True, help="Serve beyond loopback with no key."),
        flag("--tls-cert", type=FILE, help="This server's certificate, as PEM."),
        flag("--tls-key", type=FILE, help="Its key."),
        flag("--tls-client-ca", type=FILE, help="Require client certificates signed by this CA."),
        flag("--probe-port", type=PORT, help="gRPC health alone, unencrypted, for probes."),
        flag("--metrics-port", type=PORT, help="Prometheus metrics."),
        flag(
            "--drain-seconds",
            type=click.FloatRange(0),
            default=30,
            help="How long SIGTERM waits for work in hand.",
        ),
        flag(
            "--log-level",
            type=click.Choice(logs.LEVELS),
            default="info",
            help="startup is info without a line for each request.",
        ),
        flag(
            "--log-format",
            type=click.Choice(["auto", "json", "text"]),
            default="auto",
            help="auto: text on a terminal, and otherwise JSON.",
        ),
    )


def listening(flags: dict[str, Any], keys: list[str]) -> Listening:
    tls = Tls(flags["tls_cert"], flags["tls_key"], flags["tls_client_ca"])
    return Listening(
        host=flags["host"],
        port=flags["port"],
        access=Access(keys, flags["allow_anonymous"], tls),
        probe_port=flags["probe_port"],
        metrics_port=flags["metrics_port"],
        drain_seconds=flags["drain_seconds"],
    )
