"""Runs a list of kernel calls on every core, with no Python in between: a CUDA graph for CPUs.

Each call is split into tasks. Threads take the next task once all earlier calls are done, so none
waits for a thread that has not woken yet. Between tapes they sleep, which leaves the cores to
another service on the same machine.
"""

import hashlib
import struct
import threading
import weakref
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch

from specserve.engine.compiling import compile_cached
from specserve.engine.kernels.cpu import attention, cache, matmul, quantised, rowwise, sampling
from specserve.engine.kernels.cpu.intrinsics import (
    atomic_claim,
    atomic_increment,
    atomic_read,
    kernel,
    yield_core,
)
from specserve.engine.kernels.cpu.machine import CACHE_LINE
from specserve.engine.kernels.cpu.memory import allocate

Kernel = IntEnum(
    "Kernel",
    "GATHER RMS_NORM SWIGLU STAGE MULTIPLY STORE MOVE ATTEND MASK RANK STAGE_GROUPS LOOK_UP",
)
_RECORDS = (
    *(rowwise.GATHER, rowwise.RMS_NORM, rowwise.SWIGLU, matmul.STAGE, matmul.MULTIPLY),
    *(cache.STORE, cache.MOVE, attention.ATTEND, sampling.MASK, sampling.RANK),
    *(quantised.STAGE_GROUPS, quantised.LOOK_UP),
)
# A line of a tape: the kernel, its tasks, its first ticket, the one after its last, its record.
_KERNEL, _TASKS, _FIRST, _END, _RECORD = range(5)
# These have tasks so short and so alike that each thread should take its share in one ticket.
_SHORT = frozenset({Kernel.GATHER, Kernel.RMS_NORM, Kernel.SWIGLU, Kernel.STAGE, Kernel.STORE})
_LINE_WORDS = _RECORD + max(record.itemsize // 8 for record in _RECORDS)
_PACKERS = tuple(
    struct.Struct("q" * _RECORD + "".join(record[name].char for name in record.names or ()))
    for record in _RECORDS
)
_SPINS_BEFORE_YIELDING = 4000


class Call(NamedTuple):
    kernel: Kernel
    tasks: int
    arguments: dict[str, Any]  # holds the tensors, so that their addresses stay valid


class Tape:
    def __init__(self, calls: Sequence[Call], threads: int) -> None:
        self._calls = calls
        self.tickets = 0
        self.lines = np.zeros((len(calls), _LINE_WORDS), dtype=np.int64)
        for line, (which, tasks, arguments) in zip(self.lines, calls, strict=True):
            first = self.tickets
            self.tickets += min(tasks, threads) if which in _SHORT else tasks
            values = map(arguments.__getitem__, _RECORDS[which - 1].names or ())
            fields = [v.data_ptr() if hasattr(v, "data_ptr") else v or 0 for v in values]
            _PACKERS[which - 1].pack_into(line.data, 0, which, tasks, first, self.tickets, *fields)


@kernel
def _run_task(which: int, record: int, task: int, scratch: int) -> None:
    if which == Kernel.MULTIPLY:
        matmul.multiply(record, task, scratch)
    elif which == Kernel.STAGE:
        matmul.stage(record, task, scratch)
    elif which == Kernel.STAGE_GROUPS:
        quantised.stage(record, task, scratch)
    elif which == Kernel.LOOK_UP:
        quantised.look_up(record, task, scratch)
    elif which == Kernel.RMS_NORM:
        rowwise.rms_norm(record, task, scratch)
    elif which == Kernel.SWIGLU:
        rowwise.swiglu(record, task, scratch)
    elif which == Kernel.GATHER:
        rowwise.gather(record, task, scratch)
    elif which == Kernel.STORE:
        cache.store(record, task, scratch)
    elif which == Kernel.MOVE:
        cache.move(record, task, scratch)
    elif which == Kernel.ATTEND:
        attention.attend(record, task, scratch)
    elif which == Kernel.MASK:
        sampling.mask(record, task, scratch)
    else:
        sampling.rank(record, task, scratch)


@kernel
def _wait(counter: int, count: int) -> None:
    spins = 0
    while atomic_read(counter) < count:
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:
            yield_core()


def _compile_player() -> Any:
    # Numba checks its cache against this file and the closure, not against the kernels' files.
    engine = Path(__file__).parents[2]
    files = sorted([*engine.glob("kernels/**/*.py"), *engine.glob("weights/*.py")])
    sources = hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()[:7]
    version = int.from_bytes(sources, "little")

    def play(lines: Any, counters: Any, scratch: int, to_the_end: bool) -> int:
        claimed = np.int64(counters.ctypes.data)
        finished = claimed + CACHE_LINE
        for line in lines:
            record = np.int64(line.ctypes.data) + _RECORD * 8
            while True:
                ticket = atomic_read(claimed)
                if ticket >= line[_END]:
                    break
                _wait(finished, line[_FIRST])
                if atomic_claim(claimed, ticket):
                    part, parts = ticket - line[_FIRST], line[_END] - line[_FIRST]
                    tasks = line[_TASKS]
                    for task in range(tasks * part // parts, tasks * (part + 1) // parts):
                        _run_task(line[_KERNEL], record, task, scratch)
                    atomic_increment(finished)
        if to_the_end:
            _wait(finished, lines[-1, _END])
        return version

    return compile_cached(play, "i8(i8[:, ::1], i8[::1], i8, b1)", "kernels")


class Player:
    """The calling thread and `threads - 1` helpers."""

    def __init__(self, threads: int) -> None:
        self._play = _compile_player()
        self._threads = threads
        self._scratch = allocate((threads, CACHE_LINE), torch.uint8)
        self._addresses = [row.data_ptr() for row in self._scratch]
        self._queue: SimpleQueue[tuple[Any, ...] | None] = SimpleQueue()
        for _ in range(threads - 1):
            threading.Thread(target=_help, args=(self._queue, self._play), daemon=True).start()
            weakref.finalize(self, self._queue.put, None)

    def reserve(self, size: int) -> None:
        """Give each thread at least `size` bytes of scratch memory."""
        if size > self._scratch.shape[1]:
            self._scratch = allocate((self._threads, size + -size % 4096), torch.uint8)
            self._addresses = [row.data_ptr() for row in self._scratch]

    def play(self, tape: Tape) -> None:
        counters = np.zeros(2 * CACHE_LINE // 8, dtype=np.int64)
        if tape.tickets > 1:
            for scratch in self._addresses[1:]:
                self._queue.put((tape.lines, counters, scratch, False))
        self._play(tape.lines, counters, self._addresses[0], True)


def _help(queue: SimpleQueue[tuple[Any, ...] | None], play: Any) -> None:
    for arguments in iter(queue.get, None):
        play(*arguments)
