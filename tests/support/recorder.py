"""The CUDA ops on a CPU, watched for what would be a fault or a cost on a GPU.

Triton's kernels are counted and not run: their outputs are zeros, so every token drawn is 0.
"""

import contextlib
import threading
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves

from specserve.engine.kernels.cuda import sizes
from specserve.engine.kernels.cuda.ops import CudaOps
from tests.support.torch_watcher import Functions, Operations, address

_OUTPUTS = {
    "out",
    "tokens",
    "scores",
    "probabilities",
    "normalisers",
    "sources",
}  # of kernels, by name


class GraphFault(AssertionError):
    """A captured region that a CUDA graph would refuse, or would replay wrongly."""


@dataclass
class _Region:
    """One run of captured operations."""

    may_allocate: bool
    calls: list = field(default_factory=list)
    pool: dict = field(default_factory=dict)  # the address of each allocation: its number
    held: list = field(default_factory=list)  # so that no address is handed out twice

    def describe(self, value):
        if not isinstance(value, torch.Tensor):
            return repr(value)
        self.held.append(value.untyped_storage())
        start = address(value)
        place = ("pool", self.pool[start]) if start in self.pool else start
        return place, value.storage_offset(), tuple(value.shape), value.stride(), value.dtype


class _Thread(threading.local):
    is_watched = False
    is_paused = False
    region = None


class RecordingOps(CudaOps):
    """`counts` has launches (a replay is one), uploads, downloads (tensors), syncs and captures.

    torch's operations are seen in threads that called `enter_thread`, inside `watching`, and in
    captured regions. `graphs_allocate` is for the general path, whose graphs have a pool; `rank`
    never may. A fault is raised and also kept in `faults`, since an engine may catch it.
    """

    def __init__(self, max_rows=64, graphs_allocate=False):
        super().__init__([torch.device("cpu")], max_rows)
        self.passes_in_flight = 2
        self.shapes, self.ranking_rows = sizes.shapes(max_rows), sizes.ranking_rows(max_rows)
        self.counts, self.faults = Counter(), []
        self._graphs_allocate = graphs_allocate
        self._thread, self._lock = _Thread(), threading.Lock()

    def enter_thread(self):
        self._thread.watch = self.watching()  # lasts as long as the thread
        self._thread.watch.__enter__()

    @contextlib.contextmanager
    def watching(self):
        if self._thread.is_watched:
            yield
            return
        with self._setting(is_watched=True), Functions(self), Operations(self):
            yield

    def launch(self, kernel, grid, *arguments, **constants):
        with self.paused():
            for name, argument in zip(kernel.arg_names, arguments, strict=False):
                if name in _OUTPUTS:
                    argument.zero_()
        self.note_launch(kernel.fn.__name__, [grid, arguments, constants])

    def wide_product(self, x, weight, out):
        with self.paused():  # one call of cuBLAS, for which a CPU needs copies
            super().wide_product(x, weight, out)
        self.note_launch("wide_product", [x, weight, out])

    def rank(self, logits, filters, out):
        if region := self._thread.region:
            region.may_allocate = False
        super().rank(logits, filters, out)

    def capture(self, operations, device):
        self._count("captures")
        with self.paused():
            operations()  # as on a GPU, this run may set things up
        recorded = self._trace(operations)

        def replay():
            # A graph ignores what Python would do differently the next time, so that is a fault.
            calls = self._trace(operations).calls
            if calls != recorded.calls:
                pairs = zip([*recorded.calls, None], [*calls, None], strict=False)
                before, after = next(pair for pair in pairs if pair[0] != pair[1])
                self._fail(f"a changed address or argument: {before} became {after}")
            self.note_launch("graph", [])

        return replay

    def upload(self, array, out):
        self._transfer("uploads", "an upload")
        with self.paused():
            super().upload(array, out)

    def download(self, tensors):
        self._transfer("downloads", "a download", len(tensors))
        with self.paused():
            wait = super().download(tensors)

        def counted():
            self.note_sync("download")
            with self.paused():
                return wait()

        return counted

    def paused(self):
        return self._setting(is_paused=True)

    @property
    def is_paused(self):
        return self._thread.is_paused

    def note_launch(self, name, arguments):
        if region := self._thread.region:
            region.calls.append((name, *map(region.describe, tree_leaves(arguments))))
        elif not self.is_paused:
            self._count("launches")

    def note_sync(self, name):
        self._transfer("syncs", f"a host sync ({name})")

    def note_allocation(self, name, tensor, on_host=False):
        if region := self._thread.region:
            if not (region.may_allocate or on_host):
                self._fail(f"an allocation ({name})")
            region.pool[address(tensor)] = len(region.pool)
            region.held.append(tensor.untyped_storage())

    def _transfer(self, kind, description, count=1):
        if self._thread.region:
            self._fail(description)
        if not self.is_paused:
            self._count(kind, count)

    def _count(self, kind, count=1):
        with self._lock:
            self.counts[kind] += count

    def _fail(self, description):
        self.faults.append(f"a captured region holds {description}")
        raise GraphFault(self.faults[-1])

    def _trace(self, operations):
        region = _Region(self._graphs_allocate)
        with self.watching(), self._setting(region=region):
            operations()
        return region

    @contextlib.contextmanager
    def _setting(self, **changes):
        ((name, value),) = changes.items()
        before = getattr(self._thread, name)
        setattr(self._thread, name, value)
        try:
            yield
        finally:
            setattr(self._thread, name, before)
