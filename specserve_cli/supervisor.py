"""Runs the three services as child processes that cannot outlive their parent."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from typing import Any, Self

from specserve.errors import SetupError
from specserve_cli import flags

_SUPERVISED = "SPECSERVE_SUPERVISED"  # holds the folder of the sockets


class ServiceExited(SetupError):
    def __init__(self, name: str, status: int) -> None:
        reason = signal.Signals(-status).name if status < 0 else f"status {status}"
        hint = "; the machine may be out of memory" if status == -signal.SIGKILL else ""
        super().__init__(f"the {name} ended with {reason}{hint}")
        self.has_explained = status in (1, 2)


def is_supervised() -> bool:
    return _SUPERVISED in os.environ


def exit_with_parent() -> None:
    """Standard input is a pipe from the parent, which closes however the parent ends."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        shutil.rmtree(os.environ[_SUPERVISED], ignore_errors=True)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


class Supervisor:
    """The models listen on sockets in a private folder, so they need neither ports nor a token."""

    def __init__(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="specserve-")
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children.values():
            child.kill()
        for child in self._children.values():
            child.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)

    def socket(self, name: str) -> str:
        return f"unix:{self._folder}/{name}"

    def start(self, given: Mapping[str, Any], front: Mapping[str, Any]) -> None:
        """`given` holds the values of `flags.pair`, and `front` the orchestrator's flags."""
        target = given["target"] or flags.DEFAULT_TARGET
        draft = given["draft"] or ("lookup" if given["target"] else flags.DEFAULT_DRAFT)
        shared = {name: given[name] for name in ("dtype", "device", "threads", "cache_gb")}
        shared["log_level"] = front["log_level"]
        drafts = None if draft == "none" else self.socket("draft")

        self._spawn("target", shared | {"model": target, "host": self.socket("target")})
        if drafts:
            device = given["draft_device"] or given["device"].split(",")[0]
            self._spawn("draft", shared | {"model": draft, "host": drafts, "device": device})
        self._spawn("orchestrator", {**front, "targets": self.socket("target"), "drafts": drafts})

    def check(self) -> None:
        for name, child in self._children.items():
            if (status := child.poll()) is not None:
                raise ServiceExited(name, status)

    def drain(self) -> None:
        """Let the orchestrator finish the requests in hand."""
        self._children["orchestrator"].terminate()
        self._children["orchestrator"].wait()

    def _spawn(self, name: str, settings: Mapping[str, Any]) -> None:
        # Settings travel as variables, which keeps keys out of the process list.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("SPECSERVE_")}
        environment |= {flags.variable(k): str(v) for k, v in settings.items() if v is not None}
        environment |= {_SUPERVISED: self._folder, "TQDM_POSITION": str(len(self._children))}
        self._children[name] = subprocess.Popen(
            [sys.executable, "-P", "-m", "specserve_cli", name],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=sys.stderr,
            process_group=0,  # Ctrl-C goes to the parent alone
        )
