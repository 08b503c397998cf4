"""Runs the three services as child processes that cannot outlive their parent."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from typing import Any, Self

from specserve.engine.settings import DRAFT_CACHE_SHARE
from specserve.errors import SetupError
from specserve_cli import flags

log = logging.getLogger(__name__)
_LONGEST_PAUSE_SECONDS = 120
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
        self._started: dict[str, tuple[Mapping[str, Any], float]] = {}  # with what, and when
        self._draft_restarts = 0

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
        shared = {name: given[name] for name in ("dtype", "device", "threads")}
        shared |= {name: front[name] for name in ("log_level", "log_format")}
        own = ("revision", "served_model_name", "max_model_len", "chat_template", "cache_gb")
        target = shared | {
            name: given[name] for name in (*own, "quantization", "tensor_parallel_size")
        }
        target |= {"model": given["target"] or flags.DEFAULT_TARGET, "host": self.socket("target")}
        draft = shared | {
            "model": flags.chosen_draft(given),
            "revision": given["draft_revision"],
            "target": target["model"],
            "target_revision": given["revision"],
            "host": self.socket("draft"),
            "device": given["draft_device"] or given["device"].split(",")[0],
        }
        if given["cache_gb"] and draft["model"] not in ("none", "lookup"):
            draft["cache_gb"] = given["cache_gb"] * DRAFT_CACHE_SHARE
            target["cache_gb"] -= draft["cache_gb"]

        self._spawn("target", target)
        if has_draft := draft["model"] != "none":
            self._spawn("draft", draft)
        drafts = draft["host"] if has_draft else None
        self._spawn("orchestrator", {**front, "targets": target["host"], "drafts": drafts})

    def check(self) -> None:
        """Raises if a service has ended, but for a draft, without which requests can go on."""
        for name, child in self._children.items():
            if (status := child.poll()) is not None:
                exited = ServiceExited(name, status)
                if name != "draft" or (exited.has_explained and not self._draft_restarts):
                    raise exited
                self._restart_draft(exited)

    def drain(self) -> None:
        """Let the orchestrator finish the requests in hand."""
        self._children["orchestrator"].terminate()
        self._children["orchestrator"].wait()

    def _restart_draft(self, exited: ServiceExited) -> None:
        """It is started less and less often while it keeps ending."""
        pause = min(2.0**self._draft_restarts, _LONGEST_PAUSE_SECONDS)
        if time.monotonic() >= self._started["draft"][1] + pause:
            log.warning("%s; starting it again, and decoding plainly meanwhile", exited)
            self._children["draft"].communicate()
            self._draft_restarts += 1
            self._spawn("draft", self._started["draft"][0])

    def _spawn(self, name: str, settings: Mapping[str, Any]) -> None:
        self._started[name] = (settings, time.monotonic())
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
