"""Real `specserve` processes, and network hosts to run them on."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from specserve.client import Client
from specserve.errors import SpecserveError
from tests.support.tools import find_tool, lack

COMMAND = [sys.executable, "-m", "specserve_cli"]
PYTHON_IN_OWN_NETWORK = ["unshare", "--map-root-user", "--net", "--mount", sys.executable]


def need_hosts():
    probe = [*PYTHON_IN_OWN_NETWORK[:-1], find_tool("ip"), "link", "add", "hub", "type", "bridge"]
    if subprocess.run(probe, capture_output=True).returncode:
        lack("network namespaces")


def free_port():
    """A closed connection lingers on it, so that the system does not hand it out again."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return listener.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def wait_for_replicas(address, targets, drafts, **options):
    def has_them():
        with contextlib.suppress(SpecserveError), Client(address, **options) as client:
            info = client.info(timeout=2)
            return (info.target_replicas, info.draft_replicas) == (targets, drafts)

    wait_for(has_them)


class Processes(contextlib.ExitStack):
    def start(self, *arguments, prefix=(), environment=None, module=COMMAND[-1], **options):
        command = [*prefix, *COMMAND[:-1], module, *map(str, arguments)]
        process = subprocess.Popen(command, env=os.environ | (environment or {}), **options)
        self.enter_context(process)
        self.callback(process.kill)
        return process


def _ip(command, prefix=()):
    subprocess.run([*prefix, "ip", *command.split()], check=True)


class Network(Processes):
    """Hosts on a bridge that leads nowhere else. Use it under PYTHON_IN_OWN_NETWORK."""

    def __init__(self):
        super().__init__()
        links = subprocess.run(["ip", "route"], capture_output=True, check=True).stdout
        assert not links, "this must run in a network namespace of its own"
        for command in (
            "link set lo up",
            "link add hub type bridge",
            "addr add 10.77.0.1/24 dev hub",
            "link set hub up",
        ):
            _ip(command)
        self._count = 1

    def host(self):
        self._count += 1
        holder = self.enter_context(
            subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        )
        wait_for(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "cat\n")
        return Host(self._count, holder.pid)


class Host:
    def __init__(self, number, pid):
        self.address, self._link = f"10.77.0.{number}", f"host{number}"
        self.prefix = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        _ip(f"link add {self._link} type veth peer name eth0 netns {pid}")
        for command in (
            f"addr add {self.address}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
        ):
            _ip(command, self.prefix)
        self.connect()

    def connect(self):
        _ip(f"link set {self._link} master hub up")

    def cut_off(self):
        """Packets vanish, with no error to either side."""
        _ip(f"link set {self._link} nomaster")
