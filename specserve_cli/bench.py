"""`specserve bench`: how fast a deployment is, with and without speculation."""

import json
import secrets
from collections import defaultdict
from pathlib import Path
from typing import Any

import click

from specserve.client import Client
from specserve.errors import SpecserveError, require
from specserve.options import Options
from specserve_cli import display, flags, report
from specserve_cli.batch import composer, run_prompts
from specserve_cli.deployment import open_client
from specserve_cli.measure import Timed, summarise, time_request
from specserve_cli.prompts import Prompt, read_prompts

_OWN_PROMPTS = Path(__file__).parent / "bench_prompts.jsonl"


@click.command()
@click.option(
    "--prompts",
    "file",
    type=flags.FILE,
    help="Text, JSON, CSV or Spec-Bench. Default: a small built-in set.",
)
@click.option(
    "--per-category", type=click.IntRange(1), help="Use only the first N prompts of each category."
)
@click.option("--concurrency", type=click.IntRange(1), default=1, help="Requests at a time.")
@click.option("--max-tokens", type=click.IntRange(2), default=128)
@click.option("--temperature", type=float, default=0.0)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@click.option(
    "--plot",
    type=click.File("wb", lazy=False),
    help="Draw the speeds by category, as .png, .svg or .pdf.",
)
@flags.group(flags.sampling, flags.pair, flags.connection)
def bench(file: Path | None, per_category: int | None, concurrency: int, **given: Any) -> None:
    """Time a set of prompts with speculation, then again with plain decoding."""
    by_category = defaultdict(list)
    for prompt in read_prompts(file or _OWN_PROMPTS):
        by_category[_category(prompt)].append(prompt)
    prompts = [prompt for group in by_category.values() for prompt in group[:per_category]]
    defaults = {name: value for name, value in given.items() if name in Options.__annotations__}
    defaults["seed"] = defaults["seed"] or 0  # both runs then produce the same text

    with open_client(given) as client:
        info = client.info(given["model"])
        speculative = _run(client, prompts, defaults, concurrency, "Speculative")
        served = [prompt for prompt in prompts if prompt in speculative]
        plain = _run(client, served, defaults | {"gamma": 0}, concurrency, "Plain")

    def compare(group: list[Prompt]) -> dict[str, Any]:
        fast, slow = (summarise([runs[p] for p in group]) for runs in (speculative, plain))
        rates = (fast["decode_tokens_per_second"], slow["decode_tokens_per_second"])
        return {
            "speculative": fast,
            "plain": slow,
            "speedup": rates[0] / rates[1] if rates[1] else 1,
        }

    served = [prompt for prompt in served if prompt in plain]
    groups = {name: [p for p in served if _category(p) == name] for name in by_category}
    results = {
        "target": info.target_model,
        "draft": info.draft_model,
        "concurrency": concurrency,
        "categories": {name: compare(group) for name, group in groups.items() if group},
        "overall": compare(served),
    }
    if given["as_json"]:
        click.echo(json.dumps(results, indent=2))
    else:
        report.print_table(results)
    if given["plot"]:
        report.plot_speeds(report.speeds(results), given["plot"])
    click.get_current_context().exit(1 if len(served) < len(prompts) else 0)


def _category(prompt: Prompt) -> str:
    return display.harmless(str(prompt.labels.get("category", "prompts")))


def _run(
    client: Client, prompts: list[Prompt], defaults: dict[str, Any], concurrency: int, title: str
) -> dict[Prompt, Timed]:
    """The times of the prompts that were served."""
    defaults = defaults | {"cache_salt": secrets.token_hex(8)}  # no run finds another's prompts
    compose = composer(client, defaults)

    def run(prompt: Prompt) -> Timed:
        return time_request(client, compose(prompt))

    results = run_prompts(prompts, run, concurrency, title)
    runs = {p: timed for p, timed in results if not isinstance(timed, SpecserveError)}
    require(runs, "no prompt could be served")
    return runs
