"""`specserve up`: the three services on this machine."""

import signal
import threading
from typing import Any

import click

from specserve_cli import flags
from specserve_cli.supervisor import Supervisor

_MODEL_FLAGS = ("target", "draft", "dtype", "device", "draft_device", "threads", "cache_gb")


@click.command()
@flags.group(flags.pair, flags.server(50050), flags.front)
def up(**given: Any) -> None:
    """Run a target, a draft and an orchestrator, as three processes."""
    front = {name: value for name, value in given.items() if name not in _MODEL_FLAGS}
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    with Supervisor() as supervisor:
        supervisor.start(given, front)
        while not terminated.wait(0.2):
            supervisor.check()
        supervisor.drain()
