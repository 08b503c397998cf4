"""Shows the results of `specserve bench`."""

from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_RATE = "decode_tokens_per_second"


def _rows(results: Mapping[str, Any]) -> dict[str, Any]:
    return {**results["categories"], "overall": results["overall"]}


def print_table(results: Mapping[str, Any]) -> None:
    title = f"{results['target']}, drafted by {results['draft'] or 'nothing'}"
    table = Table("category", title=Text(title), box=box.SIMPLE_HEAD)
    for heading in ("tokens/s", "plain", "speed-up", "accepted", "per round", "first ms"):
        table.add_column(heading, justify="right")
    for name, row in _rows(results).items():
        fast = row["speculative"]
        table.add_row(
            Text(name),
            f"{fast[_RATE]:.1f}",
            f"{row['plain'][_RATE]:.1f}",
            f"{row['speedup']:.2f}x",
            "-" if fast["acceptance_rate"] is None else f"{fast['acceptance_rate']:.0%}",
            f"{fast.get('tokens_per_round', 1):.2f}",
            f"{fast['first_token_ms']['p50']:.0f}",
        )
    console, overall = Console(highlight=False), results["overall"]["speculative"]
    console.print(table)
    for label, key in (
        ("first token", "first_token_ms"),
        ("each token", "token_ms"),
        ("a round", "round_ms"),
    ):
        parts = (f"{name} {ms:.1f}" for name, ms in overall.get(key, {}).items())
        console.print(f"{label}, ms: {', '.join(parts)}")
    total = overall["total_tokens_per_second"]
    console.print(
        f"{total:.1f} tokens/s in all, prompts included, at {results['concurrency']} at a time"
    )


def speeds(results: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    rows = _rows(results)
    return {
        run: {name: row[run][_RATE] for name, row in rows.items()}
        for run in ("speculative", "plain")
    }


def plot_speeds(series: Mapping[str, Mapping[str, float]], file: IO[bytes]) -> None:
    """Bars of tokens per second: a group for each category, with a bar for each series."""
    from matplotlib.figure import Figure  # slow to import

    categories = list(next(iter(series.values())))
    figure = Figure(figsize=(max(6, 0.75 * len(categories)), 4), layout="constrained")
    axes, width = figure.subplots(), 0.84 / len(series)
    for index, (label, rates) in enumerate(series.items()):
        places = [place - 0.42 + (index + 0.5) * width for place in range(len(categories))]
        axes.bar(places, [rates[name] for name in categories], width, label=label)
    axes.set_xticks(range(len(categories)), categories, rotation=30, ha="right", parse_math=False)
    axes.set_ylabel("decode tokens/s")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(series), frameon=False)
    kind = Path(file.name).suffix.lower()[1:]
    figure.savefig(file, format=kind if kind in ("svg", "pdf") else "png", dpi=110)
