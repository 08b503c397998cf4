"""`specserve generate`."""

import io
import json
import sys
from pathlib import Path
from typing import Any

import click

from specserve import v1
from specserve.client import Client
from specserve.errors import SpecserveError
from specserve.options import Options, build_request
from specserve.protocol.decoding import read_decoding
from specserve.responses import join_responses
from specserve_cli import display, flags
from specserve_cli.batch import Composer, composer, run_prompts
from specserve_cli.deployment import open_client
from specserve_cli.prompts import Prompt, read_prompts
from specserve_cli.race import race


@click.command()
@click.argument("prompt", required=False)
@click.option("--input", "input_text", help="Another way to give PROMPT.")
@click.option(
    "--prompts",
    "file",
    type=flags.FILE,
    help="Run a file (text, JSON or CSV), and write JSON Lines.",
)
@click.option("--concurrency", type=click.IntRange(1), default=8, help="For --prompts.")
@click.option("--raw", is_flag=True, help="Continue the text as it is, with no chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole response as JSON.")
@click.option(
    "--verbose", "-v", is_flag=True, help="Colour tokens by who produced them, and show the speed."
)
@click.option(
    "--benchmark", "-b", is_flag=True, help="Time the target alone, each rule and the draft alone."
)
@click.option("--max-tokens", "--max_tokens", "-M", type=click.IntRange(1), default=512)
@click.option("--temperature", type=float, help="0 is greedy. Default: the model's, or 1.")
@click.option("--stop", multiple=True, help="Stop at this text. May be repeated.")
@flags.group(flags.sampling, flags.pair, flags.connection, flags.profiling)
def generate(prompt: str | None, input_text: str | None, file: Path | None, **given: Any) -> None:
    """Answer PROMPT, or standard input."""
    if sum(source is not None for source in (prompt, input_text, file)) > 1:
        raise click.UsageError("give only one of PROMPT, --input and --prompts")
    defaults = {name: value for name, value in given.items() if name in Options.__annotations__}
    read_decoding(v1.Decoding(sampling=build_request(**defaults).sampling), 1)  # before models load
    prompts = read_prompts(file) if file else [Prompt(1, {"prompt": _text(prompt, input_text)})]
    if given["benchmark"]:
        if file:
            raise click.UsageError("--benchmark times one prompt; `specserve bench` times a file")
        race(given, lambda client: composer(client, defaults, given["raw"])(prompts[0]))
        return

    with open_client(given) as client:
        compose = composer(client, defaults, given["raw"])
        if file:
            failed = _run_file(client, prompts, compose, given["concurrency"])
            sys.exit(1 if failed else 0)
        request = compose(prompts[0])
        if given["as_json"]:
            response = client.generate(**request)
            click.echo(json.dumps(display.as_json(response)))
        else:
            response = _stream(client, request, given["verbose"] and display.wants_colour())
        if given["verbose"]:
            display.show_summary(response)


def _text(prompt: str | None, input_text: str | None) -> str:
    text = input_text if prompt is None else prompt
    if text is None and not sys.stdin.isatty():
        stdin = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", "surrogateescape")
        text = stdin.read().rstrip("\n")
    if not text:
        raise click.UsageError("the prompt is empty: give PROMPT, --prompts, or standard input")
    return text


def _stream(client: Client, request: dict[str, Any], coloured: bool) -> v1.GenerateResponse:
    parts = []
    for part in client.stream(**request, trace=coloured):
        display.show_thinking(part.reasoning_content)
        parts.append(part)
        if coloured:
            for piece, origin in zip(part.pieces, part.origins, strict=True):
                display.show(piece.text, origin)
        else:
            display.show(part.text)
    click.echo()
    return join_responses(parts)


def _run_file(client: Client, prompts: list[Prompt], compose: Composer, concurrency: int) -> int:
    """Returns how many failed."""

    def run(prompt: Prompt) -> dict[str, Any]:
        return display.as_json(client.generate(**compose(prompt)))

    failed = 0
    for prompt, result in run_prompts(prompts, run, concurrency, "Generating"):
        if isinstance(result, SpecserveError):
            failed, result = failed + 1, {"error": str(result)}
        click.echo(json.dumps({"line": prompt.line, **prompt.labels, **result}))
    return failed
