"""`specserve up`: the three services on this machine."""

import signal
import threading
from typing import Any

import click

from specserve.rpc import logs
from specserve_cli import flags
from specserve_cli.supervisor import Supervisor


@click.command()
@flags.group(flags.pair, flags.server(50050), flags.front)
def up(**given: Any) -> None:
    """Run a target, a draft and an orchestrator, as three processes."""
    front = {name: value for name, value in given.items() if name not in flags.PAIR}
    logs.configure("up", given["log_level"], given["log_format"])
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    with Supervisor() as supervisor:
        supervisor.start(given, front)
        while not terminated.wait(0.2):
            supervisor.check()
        supervisor.drain()
