"""The engine's ops on a CPU. Activations are float32; weights and cache keep the model's type."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specserve.engine.kernels.cpu import (
    attention,
    dense,
    experts,
    matmul,
    quantised,
    recurrence,
    rowwise,
    sampling,
)
from specserve.engine.kernels.cpu.cache import store
from specserve.engine.kernels.cpu.machine import PANEL, TILE_ROWS
from specserve.engine.kernels.cpu.memory import ELEMENT_TYPES, allocate
from specserve.engine.kernels.cpu.pages import CpuCache
from specserve.engine.kernels.cpu.products import Products, describe
from specserve.engine.kernels.cpu.tape import Call, Player, Tape
from specserve.engine.kernels.ops import Filters, Ranking
from specserve.engine.kernels.specs import Activation, Attention, Groups, Recurrence
from specserve.engine.kernels.step import Shape, Step
from specserve.engine.resources import available_memory, cores_id
from specserve.engine.settings import DRAFT_CACHE_SHARE
from specserve.engine.weights.quantised import Quantised
from specserve.protocol.limits import MAX_TREE_NODES

_CACHE_SHARE = 0.5  # the machine has other uses for its memory


class CpuOps:
    device = torch.device("cpu")
    page_size = PANEL
    block_rows = 4 * TILE_ROWS
    max_rows = 288
    fixed_rows = 6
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
        self._player.reserve(self.max_rows * PANEL * 4 + dense.SCRATCH_BYTES)
        self._products = Products(threads, self.max_rows)
        self._recorded: list[Any] | None = None  # while it captures

    def enter_thread(self) -> None:
        pass

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def matrix(
        self,
        weight: Tensor | Quantised,
        bias: Tensor | None,
        device: Any = None,
        in_mixture: bool = False,
    ) -> matmul.Matrix:
        return matmul.pack(weight, bias, in_mixture)

    def free_memory(self, device: torch.device) -> int:
        return available_memory()

    def cache_budget(self, device: torch.device, is_draft: bool) -> int:
        return int(self.free_memory(device) * (DRAFT_CACHE_SHARE if is_draft else _CACHE_SHARE))

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return allocate(shape, dtype)

    def cache(self, layers: Sequence[Attention], pages: int, dtype: torch.dtype) -> CpuCache:
        slots = pages * PANEL + MAX_TREE_NODES
        self._player.reserve(attention.scratch_bytes(slots, layers[0].head_dim))
        return CpuCache(layers, pages, dtype, self._run)

    def cache_padding(self, layers: Sequence[Attention]) -> float:
        heads, head_dim = 2 * len(layers) * layers[0].kv_heads, layers[0].head_dim
        return (heads + 1) / heads * (head_dim + -head_dim % PANEL) / head_dim

    def gather(self, table: Any, indices: Tensor, out: Tensor) -> None:
        given = {"indices": indices, "index_stride": indices.stride(0), "width": out.shape[1]}
        if isinstance(table, Tensor):
            kind = ELEMENT_TYPES[table.dtype]
            self._run(rowwise.gather, len(out), **given, out=out, table=table, element_type=kind)
        else:
            self._run(quantised.look_up, len(out), **given, out=out, **describe(table.packed))

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, add: bool = False
    ) -> None:
        given = {"x": x, "weight": weight, "width": x.shape[1], "eps": eps}
        self._run(rowwise.rms_norm, len(x), **given, out=out, add=add)

    def scale(self, x: Tensor, factor: float, soft_cap: bool = False) -> None:
        self._run(rowwise.scale, len(x), x=x, width=x.shape[1], factor=factor, soft_cap=soft_cap)

    def linear(self, x: Tensor, matrix: matmul.Matrix, out: Tensor, add: bool = False) -> None:
        self._submit(*self._products.calls(x, matrix, None, out, add))

    def expert_linear(self, x: Tensor, matrix: matmul.Matrix, starts: Tensor, out: Tensor) -> None:
        self._submit(*self._products.calls(x, matrix, starts, out, False))

    def gated(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        given = {"gate": gate, "gate_stride": gate.stride(0), "up": up, "up_stride": up.stride(0)}
        self._run(
            rowwise.gated, len(out), **given, **activation._asdict(), width=out.shape[1], out=out
        )

    def choose(
        self,
        scores: Tensor,
        normalises: bool,
        scales: Tensor | None,
        chosen: Tensor,
        weights: Tensor,
    ) -> None:
        given = {"scores": scores, "normalises": normalises, "scales": scales}
        given |= {"experts": scores.shape[1], "choices": chosen.shape[1]}
        self._run(experts.choose, len(scores), **given, chosen=chosen, weights=weights)

    def group(self, chosen: Tensor, step: Step, out: Groups) -> None:
        rows, choices = chosen.shape
        sizes = {"row_count": rows, "choices": choices, "experts": len(out.starts) - 1}
        self._run(experts.group, 1, chosen=chosen, rows=step.rows, **sizes, **out._asdict())

    def mix(
        self, x: Tensor, places: Tensor | None, weights: Tensor, out: Tensor, add: bool
    ) -> None:
        given = {"x": x, "places": places, "weights": weights, "choices": weights.shape[1]}
        self._run(experts.mix, len(out), **given, width=out.shape[1], out=out, add=add)

    def recur(
        self, x: Tensor, spec: Recurrence, states: Tensor, log: Tensor, step: Step, out: Tensor
    ) -> None:
        self._player.reserve(recurrence.scratch_bytes(spec.state_size, spec.channels))
        given = vars(spec) | step._asdict() | {"x": x, "states": states, "log": log, "out": out}
        given |= {"x_stride": x.stride(0), "state_stride": states.stride(0)}
        given |= {"entry_stride": log.stride(0), "log_stride": log.stride(1)}
        self._run(recurrence.recur, len(step.blocks) * spec.heads, **given)

    def attention(
        self, qkv: Tensor, spec: Attention, cache: CpuCache, step: Step, out: Tensor
    ) -> None:
        given = vars(spec) | cache.layout(spec.layer) | step._asdict()
        given |= {"qkv": qkv, "stride": qkv.stride(0), "row_count": len(qkv), "out": out}
        given["rotated"] = 0 if spec.rotary is None else spec.rotary.shape[1]
        given["norms"] = 0 if spec.head_norms is None else len(spec.head_norms)
        given["task_heads"] = attention.task_heads(spec.kv_heads, len(step.blocks), self._threads)
        tasks = len(step.blocks) * spec.kv_heads // given["task_heads"]
        self._submit(Call(store, spec.kv_heads, given), Call(attention.attend, tasks, given))

    def mask(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        sizes = {"stride": logits.stride(0), "width": logits.shape[1], "words": bits.shape[1]}
        self._run(sampling.mask, len(rows), logits=logits, rows=rows, bits=bits, **sizes)

    def rank(self, logits: Tensor, filters: Filters, out: Ranking) -> None:
        rows, width = logits.shape
        self._player.reserve(sampling.scratch_bytes(width))
        sizes = {"stride": logits.stride(0), "width": width, "count": out.tokens.shape[1]}
        self._run(sampling.rank, rows, logits=logits, **sizes, **filters._asdict(), **out._asdict())

    def pad(self, shape: Shape) -> Shape:
        return shape

    def pad_ranking(self, rows: int) -> int:
        return rows

    def capture(self, operations: Callable[[], None], device: torch.device) -> Callable[[], None]:
        recorded: list[Any] = []
        self._recorded = recorded
        try:
            operations()
        finally:
            self._recorded = None
        replays: list[Any] = []
        for is_kernel, run in groupby(recorded, lambda each: isinstance(each, Call)):
            calls = [*run]
            replays += (
                [partial(self._player.play, Tape(calls, self._threads))] if is_kernel else calls
            )

        def replay() -> None:
            for each in replays:
                each()

        return replay

    def include(self, function: Callable[[], object]) -> None:
        if self._recorded is None:
            function()
        else:
            self._recorded.append(function)

    def upload(self, array: np.ndarray, out: Tensor) -> None:
        out.numpy()[...] = array

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        copies = [tensor.numpy().copy() for tensor in tensors]
        return lambda: copies

    def mark(self) -> float:
        return time.perf_counter()

    def elapsed_ms(self, start: float, end: float) -> float:
        return (end - start) * 1000

    def _run(self, kernel: Any, tasks: int, /, **arguments: Any) -> None:
        self._submit(Call(kernel, tasks, arguments))

    def _submit(self, *calls: Call) -> None:
        if self._recorded is None:
            self._player.play(Tape(calls, self._threads))
        else:
            self._recorded += calls
