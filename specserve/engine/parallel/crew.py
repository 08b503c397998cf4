"""The first rank's side: it starts the others, tells them each pass, and dies with any of them."""

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from specserve.engine.checkpoint import Checkpoint
from specserve.engine.executor import Executor
from specserve.engine.kernels.step import Shape
from specserve.engine.parallel.ranks import Ranks
from specserve.engine.settings import ModelSettings

log = logging.getLogger(__name__)


class Crew(contextlib.ExitStack):
    """One settings for each rank. With only one, nothing is started."""

    def __init__(self, settings: list[ModelSettings], found: Future[Checkpoint]) -> None:
        super().__init__()
        self.ranks, self._is_closing = Ranks(), False
        self._connections: list[Connection] = []
        if len(settings) > 1:
            folder = self.enter_context(tempfile.TemporaryDirectory())
            self.ranks = Ranks(0, len(settings), f"{folder}/ranks", settings[0].device != "cpu")
        for index, own in enumerate(settings[1:], 1):
            checkpoint = found.result()  # so that all read the same revision
            self._start(index).send((own, checkpoint, replace(self.ranks, index=index)))
        self.callback(setattr, self, "_is_closing", True)

    def executor(self, *arguments: Any) -> Executor:
        return _Leader(self._tell, *arguments) if self._connections else Executor(*arguments)

    def _start(self, index: int) -> Connection:
        ours, theirs = Pipe()
        with theirs:
            module, descriptor = "specserve.engine.parallel.worker", theirs.fileno()
            # It ends when its input does. A signal to our group must leave it to finish streams.
            process = subprocess.Popen(
                [sys.executable, "-m", module, str(descriptor)],
                stdin=subprocess.PIPE,
                pass_fds=[descriptor],
                start_new_session=True,
            )
        self.enter_context(ours)
        self.enter_context(process)
        self._connections.append(ours)
        threading.Thread(target=self._watch, args=(index, process), daemon=True).start()
        return ours

    def _watch(self, index: int, process: subprocess.Popen[bytes]) -> None:
        status = process.wait()
        if not self._is_closing:  # a collective would wait for it, and the replica look healthy
            log.error("rank %d has ended with status %d, so the replica stops", index, status)
            os._exit(os.EX_SOFTWARE)

    def _tell(self, *command: Any) -> None:
        for connection in self._connections:
            connection.send(command)


class _Leader(Executor):
    """Has the other ranks' executors do the same."""

    def __init__(self, tell: Callable[..., None], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tell = tell

    def record(self, shape: Shape) -> None:
        self._tell("record", shape)
        super().record(shape)

    def prepare(self, shape: Shape, step: np.ndarray) -> Callable[[], None]:
        self._tell("run", shape, step)
        return _or_exit(_or_exit(super().prepare, shape, step)())

    def move(self, tier: str, pairs: np.ndarray) -> None:
        self._tell("move", tier, pairs)
        super().move(tier, pairs)

    def tap(self, layers: list[int]) -> None:
        self._tell("tap", layers)
        super().tap(layers)


def _or_exit(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """After a pass that only one rank gave up, the next would add up sums of two passes."""

    def call() -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise SystemExit from error

    return call
