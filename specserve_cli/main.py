"""The entry point. Anything that a user can put right ends in one line, with no traceback."""

import os
import sys

import click

from specserve import __version__
from specserve.errors import SpecserveError
from specserve_cli import bench, generate, servers, up
from specserve_cli.supervisor import ServiceExited


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="specserve")
def specserve() -> None:
    """Speculative decoding, with exactly the target model's output."""


for command in (
    generate.generate,
    up.up,
    servers.target,
    servers.draft,
    servers.orchestrator,
    bench.bench,
):
    specserve.add_command(command)


def main() -> None:
    try:
        specserve(prog_name="specserve")
    except SpecserveError as error:
        if not (isinstance(error, ServiceExited) and error.has_explained):
            click.echo(f"error: {error}", err=True)
        sys.stdout.flush()
        os._exit(1)  # a half-started server has threads that would complain on a normal exit
