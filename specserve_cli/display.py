"""Shows responses on a terminal, or as JSON."""

import re
import sys
from typing import Any

import click
from google.protobuf import json_format
from rich.console import Console

from specserve import v1
from specserve.responses import acceptance_rate

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COLOURS = {v1.ORIGIN_DRAFT: "green", v1.ORIGIN_CORRECTION: "red", v1.ORIGIN_BONUS: "blue"}


def harmless(text: str) -> str:
    """Neither a model nor a file may send the terminal commands."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r", ""))


def show(text: str, origin: v1.Origin | None = None) -> None:
    if sys.stdout.isatty():
        text = harmless(text)
    if origin and text:
        text = click.style(text, fg=_COLOURS[origin])
    click.echo(text, nl=False, color=True)


def show_thinking(text: str) -> None:
    """On standard error, so that standard output is the answer alone."""
    if text:
        click.secho(harmless(text), nl=False, err=True, dim=True, color=wants_colour())


def wants_colour() -> bool:
    return Console().color_system is not None and not Console().no_color


def show_summary(response: v1.GenerateResponse) -> None:
    names = ("draft", "correction", "bonus")
    origins, timings = list(response.origins), response.timings
    counts = [
        click.style(f"{origins.count(origin)} {name}", fg=colour)
        for name, (origin, colour) in zip(names, _COLOURS.items(), strict=True)
    ]
    rate = acceptance_rate(origins)
    acceptance = "no draft tokens" if rate is None else f"acceptance rate {rate:.0%}"
    click.echo(
        f"\n{len(origins)} tokens ({', '.join(counts)}), seed {response.seed}, "
        f"first after {timings.first_token_ms:.0f} ms\n"
        f"{timings.tokens_per_second:.1f} tokens/s, {acceptance}",
        err=True,
        color=wants_colour(),
    )


def as_json(response: v1.GenerateResponse) -> dict[str, Any]:
    fields = json_format.MessageToDict(
        response, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    origins = [name.removeprefix("ORIGIN_").lower() for name in fields["origins"]]
    return fields | {"seed": response.seed, "origins": origins}
