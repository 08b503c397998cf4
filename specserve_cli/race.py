"""`specserve generate -b`: one prompt's speed with the target alone, the draft, and each rule."""

import secrets
from collections.abc import Callable, Iterator
from typing import Any

import click

from specserve.client import Client
from specserve.protocol.decoding import RULES
from specserve.responses import acceptance_rate
from specserve_cli import flags
from specserve_cli.deployment import open_client
from specserve_cli.measure import summarise, time_request

_WARM_UP = 64  # tokens, in which a new planner learns what rounds cost
_Compose = Callable[[Client], dict[str, Any]]


def race(given: dict[str, Any], compose: _Compose) -> None:
    seed, plain = given["seed"] if given["seed"] is not None else secrets.randbits(32), 0.0
    click.echo(f"{'':<14}{'tokens':>7}{'tokens/s':>10}{'speed-up':>10}{'acceptance':>12}")
    for name, client, options in _runs(given, compose):
        timed = time_request(client, options | {"seed": seed})
        speed, rate = (
            summarise([timed])["decode_tokens_per_second"],
            acceptance_rate(timed.response.origins[:]),
        )
        plain = plain or speed
        ratio, accepted = (
            f"{speed / plain:.2f}" if plain else "",
            "" if rate is None else f"{rate:.0%}",
        )
        click.echo(f"{name:<14}{timed.tokens:>7}{speed:>10.1f}{ratio:>10}{accepted:>12}".rstrip())
    click.echo(f"seed {seed}", err=True)


def _runs(given: dict[str, Any], compose: _Compose) -> Iterator[tuple[str, Client, dict[str, Any]]]:
    with open_client(given) as client:
        options = compose(client) | {"cache_prompt": False}  # or the draft would recall the answer
        warm_up: dict[str, Any] = options | {"max_tokens": _WARM_UP}
        client.generate(**warm_up)  # or the first rule would pay for it
        yield "target alone", client, options | {"gamma": 0}
        for rule in RULES:
            yield rule, client, options | {"rule": rule}
    if given["address"] or (draft := flags.chosen_draft(given)) in ("none", "lookup"):
        click.echo("There is no draft model here to time alone.", err=True)
        return
    own = {"target": draft, "revision": given["draft_revision"], "draft": "none"}
    own |= dict.fromkeys(("quantization", "chat_template", "max_model_len", "profiling"))
    own["tensor_parallel_size"] = None
    with open_client(given | own | {"device": given["draft_device"] or given["device"]}) as client:
        yield "draft alone", client, compose(client) | {"gamma": 0}
