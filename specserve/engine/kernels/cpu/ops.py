"""The engine's ops on a CPU. Activations are float32; weights and cache keep the model's type."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specserve.engine.kernels.cpu import attention, groups, matmul, sampling
from specserve.engine.kernels.cpu.machine import PANEL, TILE_ROWS
from specserve.engine.kernels.cpu.memory import ELEMENT_TYPES, allocate
from specserve.engine.kernels.cpu.tape import Call, Kernel, Player, Tape
from specserve.engine.kernels.ops import Attention, Filters, Ranking
from specserve.engine.kernels.step import Shape, Step
from specserve.engine.resources import available_memory, cores_id
from specserve.engine.settings import DRAFT_CACHE_SHARE
from specserve.engine.weights.packing import Packed
from specserve.engine.weights.quantised import GROUP, Quantised
from specserve.protocol.limits import MAX_TREE_NODES

_CACHE_SHARE = 0.5  # the machine has other uses for its memory
_TASK_BYTES = 2**18  # of weights, in the shortest task worth having


@dataclass(frozen=True)
class CpuCache:
    pages: Tensor  # [pages, keys or values, layers, kv_heads, elements]
    head_dim: int
    run: Callable[..., None]

    def layout(self, layer: int) -> dict[str, Any]:
        return {
            "keys": self.pages[0, 0, layer],
            "values": self.pages[0, 1, layer],
            "element_type": ELEMENT_TYPES[self.pages.dtype],
            "page_bytes": self.pages.stride(0) * self.pages.itemsize,
            "head_bytes": self.pages.stride(3) * self.pages.itemsize,
            "kv_heads": self.pages.shape[3],
            "head_dim": self.head_dim,
        }

    def move(self, pairs: np.ndarray) -> None:
        given = {"pairs": torch.from_numpy(pairs).contiguous(), "pair_count": pairs.shape[1]}
        self.run(Kernel.MOVE, self.pages.shape[2], **given, **self.layout(0))


class CpuOps:
    device = torch.device("cpu")
    page_size = PANEL
    block_rows = 4 * TILE_ROWS
    max_rows = 288
    cheap_rows = 2 * TILE_ROWS
    chunk_rows = 144
    passes_in_flight = 1
    draft_bits: int | None = 5  # with 4, SmolLM2-135M loses more in agreement than it gains in time
    shapes: Sequence[Shape] = ()
    ranking_rows: Sequence[int] = ()
    # One request's rounds. Recording one takes longer than a draft's step.
    usual_shapes: Sequence[Shape] = tuple(
        Shape(outputs + backlog, 1, outputs) for outputs in range(1, 13) for backlog in (0, 1)
    )

    def __init__(self, threads: int) -> None:
        self.devices = [self.device]
        self.hardware_id = cores_id()
        self._threads = threads
        self._player = Player(threads)
        self._player.reserve(self.max_rows * PANEL * 4)
        self._staged = torch.empty(0)
        self._calls: list[Call] = []  # that are not yet on a tape
        self._is_recording = False

    def enter_thread(self) -> None:
        pass

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def matrix(
        self, weight: Tensor | Quantised, bias: Tensor | None, device: Any = None
    ) -> matmul.Matrix:
        matrix = matmul.pack(weight, bias)
        if len(self._staged) < (size := matrix.staged_bytes(self.max_rows)):
            self._staged = allocate((size,), torch.uint8)
        return matrix

    def free_memory(self, device: torch.device) -> int:
        return available_memory()

    def cache_budget(self, device: torch.device, is_draft: bool) -> int:
        return int(self.free_memory(device) * (DRAFT_CACHE_SHARE if is_draft else _CACHE_SHARE))

    def cache(self, layers: Sequence[Attention], pages: int, dtype: torch.dtype) -> CpuCache:
        kv_heads, head_dim = layers[0].kv_heads, layers[0].head_dim
        elements = (head_dim + -head_dim % PANEL) * PANEL
        self._player.reserve(attention.scratch_bytes(pages * PANEL + MAX_TREE_NODES, head_dim))
        # Page by page, so that only pages in use take memory. The gap after each keeps one head's
        # pages out of the same sets of the processor's cache.
        shape = (2, len(layers), kv_heads, elements)
        storage = allocate((pages, math.prod(shape) + elements), dtype)
        return CpuCache(storage[:, :-elements].unflatten(1, shape), head_dim, self._run)

    def cache_padding(self, layers: Sequence[Attention]) -> float:
        heads, head_dim = 2 * len(layers) * layers[0].kv_heads, layers[0].head_dim
        return (heads + 1) / heads * (head_dim + -head_dim % PANEL) / head_dim

    def gather(self, table: Any, indices: Tensor, out: Tensor) -> None:
        given = {"indices": indices, "index_stride": indices.stride(0), "width": out.shape[1]}
        if isinstance(table, Tensor):
            kind = ELEMENT_TYPES[table.dtype]
            self._run(Kernel.GATHER, len(out), **given, out=out, table=table, element_type=kind)
        else:
            self._run(Kernel.LOOK_UP, len(out), **given, out=out, **_describe(table.packed))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        self._run(Kernel.RMS_NORM, len(x), x=x, weight=weight, width=x.shape[1], out=out, eps=eps)

    def linear(self, x: Tensor, matrix: matmul.Matrix, out: Tensor, add: bool = False) -> None:
        (rows, inputs), packed = x.shape, matrix.packed
        shared = {"rows": rows, "form": matrix.form, "staged": self._staged}
        shared["stride"] = groups.group_stride(packed.scheme, rows) if packed else 0
        given = shared | {"x": x, "inputs": inputs}
        if packed:
            shares = min(rows, self._threads)
            self._calls.append(
                Call(Kernel.STAGE_GROUPS, shares, given | _describe(packed) | {"shares": shares})
            )
        else:
            self._calls.append(Call(Kernel.STAGE, rows, given))
        turns = 1 + int(math.log(max(1, matrix.panels.nbytes / self._threads / _TASK_BYTES), 4))
        self._run(
            Kernel.MULTIPLY,
            turns * self._threads,
            threads=self._threads,
            turns=turns,
            steps=matrix.steps,
            panels=matrix.panels,
            panel_bytes=matrix.panels.stride(0),
            groups=packed.span // GROUP if packed else 0,
            bias=matrix.bias,
            out=out,
            outputs=out.shape[1],
            out_stride=out.stride(0),
            add=add,
            **shared,
        )

    def swiglu(self, gate_up: Tensor, out: Tensor) -> None:
        self._run(Kernel.SWIGLU, len(out), gate_up=gate_up, width=out.shape[1], out=out)

    def attention(
        self, qkv: Tensor, spec: Attention, cache: CpuCache, step: Step, out: Tensor
    ) -> None:
        arguments = vars(spec) | cache.layout(spec.layer) | step._asdict()
        arguments |= {"qkv": qkv, "row_count": len(qkv), "out": out}
        self._calls.append(Call(Kernel.STORE, spec.kv_heads, arguments))
        self._run(Kernel.ATTEND, len(step.blocks) * spec.kv_heads, **arguments)

    def mask(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        sizes = {"stride": logits.stride(0), "width": logits.shape[1], "words": bits.shape[1]}
        self._run(Kernel.MASK, len(rows), logits=logits, rows=rows, bits=bits, **sizes)

    def rank(self, logits: Tensor, filters: Filters, out: Ranking) -> None:
        rows, width = logits.shape
        self._player.reserve(sampling.scratch_bytes(width))
        sizes = {"stride": logits.stride(0), "width": width, "count": out.tokens.shape[1]}
        self._run(Kernel.RANK, rows, logits=logits, **sizes, **filters._asdict(), **out._asdict())

    def pad(self, shape: Shape) -> Shape:
        return shape

    def pad_ranking(self, rows: int) -> int:
        return rows

    def capture(self, operations: Callable[[], None], device: torch.device) -> Callable[[], None]:
        self._is_recording = True
        try:
            operations()
        finally:
            calls, self._calls, self._is_recording = self._calls, [], False
        return functools.partial(self._player.play, Tape(calls, self._threads))

    def upload(self, array: np.ndarray, out: Tensor) -> None:
        out.numpy()[...] = array

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        copies = [tensor.numpy().copy() for tensor in tensors]
        return lambda: copies

    def mark(self) -> float:
        return time.perf_counter()

    def elapsed_ms(self, start: float, end: float) -> float:
        return (end - start) * 1000

    def _run(self, kernel: Kernel, tasks: int, /, **arguments: Any) -> None:
        self._calls.append(Call(kernel, tasks, arguments))
        if not self._is_recording:
            calls, self._calls = self._calls, []
            self._player.play(Tape(calls, self._threads))


def _describe(packed: Packed) -> dict[str, Any]:
    names = ("bits", "zero", "has_offsets", "is_float", "parts", "fine_planes")
    sizes = {"span_bytes": packed.panels.shape[2], "entry_bytes": groups.entry_bytes(packed.scheme)}
    sizes["remainders"] = groups.takes_remainders(packed.scheme)
    sizes["pairs"] = groups.bounds_pairs(packed.scheme)
    return vars(packed) | sizes | {name: getattr(packed.scheme, name) for name in names}
