"""Runs a list of kernel calls on every core, with no Python in between: a CUDA graph for CPUs.

Each call is split into tasks. Threads take the next task once all earlier calls are done, so none
waits for a thread that has not woken yet. Between tapes they sleep, which leaves the cores to
another service on the same machine.
"""

import functools
import hashlib
import struct
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from queue import SimpleQueue
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

from specserve.engine.compiling import compile_cached
from specserve.engine.kernels.cpu import (
    attention,
    cache,
    experts,
    matmul,
    quantised,
    recurrence,
    rowwise,
    sampling,
)
from specserve.engine.kernels.cpu.intrinsics import (
    atomic_claim,
    atomic_increment,
    atomic_read,
    cases,
    kernel,
    yield_core,
)
from specserve.engine.kernels.cpu.machine import CACHE_LINE
from specserve.engine.kernels.cpu.memory import allocate

_KERNELS = (
    (matmul.multiply, matmul.MULTIPLY),
    (matmul.stage, matmul.STAGE),
    (quantised.stage, quantised.STAGE_GROUPS),
    (rowwise.rms_norm, rowwise.RMS_NORM),
    (rowwise.gated, rowwise.GATED),
    (cache.store, cache.STORE),
    (attention.attend, attention.ATTEND),
    (recurrence.recur, recurrence.RECUR),
    (experts.choose, experts.CHOOSE),
    (experts.group, experts.GROUP),
    (experts.mix, experts.MIX),
    (rowwise.gather, rowwise.GATHER),
    (rowwise.scale, rowwise.SCALE),
    (quantised.look_up, quantised.LOOK_UP),
    (cache.move, cache.MOVE),
    (sampling.mask, sampling.MASK),
    (sampling.rank, sampling.RANK),
)
_FUNCTIONS, _RECORDS = zip(*_KERNELS, strict=True)
_NUMBERS = MappingProxyType({function: number for number, function in enumerate(_FUNCTIONS)})
# A line of a tape: the kernel, its tasks, its first ticket, the one after its last, its record.
_KERNEL, _TASKS, _FIRST, _END, _RECORD = range(5)
# These have tasks so short and so alike that each thread should take its share in one ticket.
_SHORT = frozenset(
    {rowwise.gather, rowwise.rms_norm, rowwise.gated, rowwise.scale, matmul.stage, cache.store}
    | {experts.choose, experts.mix}
)
_LINE_WORDS = _RECORD + max(record.itemsize // 8 for record in _RECORDS)
_PACKERS = tuple(
    struct.Struct("q" * _RECORD + "".join(record[name].char for name in record.names or ()))
    for record in _RECORDS
)
_SPINS_BEFORE_YIELDING = 4000


class Call(NamedTuple):
    kernel: Any
    tasks: int
    arguments: dict[str, Any]  # holds the tensors, so that their addresses stay valid


class Tape:
    def __init__(self, calls: Sequence[Call], threads: int) -> None:
        self._calls = calls
        self.tickets = 0
        self.lines = np.zeros((len(calls), _LINE_WORDS), dtype=np.int64)
        for line, (function, tasks, arguments) in zip(self.lines, calls, strict=True):
            first, which = self.tickets, _NUMBERS[function]
            self.tickets += min(tasks, threads) if function in _SHORT else tasks
            values = map(arguments.__getitem__, _RECORDS[which].names or ())
            fields = [v.data_ptr() if hasattr(v, "data_ptr") else v or 0 for v in values]
            _PACKERS[which].pack_into(line.data, 0, which, tasks, first, self.tickets, *fields)


@intrinsic
def _run_task(typer: Any, which: Any, record: Any, task: Any, scratch: Any) -> Any:
    """A switch over the kernels."""

    def build(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        for index in cases(builder, values[0], range(len(_FUNCTIONS))):
            function, given = types.Dispatcher(_FUNCTIONS[index]), (types.int64,) * 3
            context.get_function(function, function.get_call_type(typer, given, {}))(
                builder, values[1:]
            )
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), build


@kernel
def _wait(counter: int, count: int) -> None:
    spins = 0
    while atomic_read(counter) < count:
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:
            yield_core()


@functools.cache  # loading it takes half a second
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
