"""The engine's ops on GPUs. With a CPU as the device, Triton's interpreter runs them, for tests."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from specserve.engine.kernels.cuda import attention, graphs, matrices, rowwise, sampling, sizes
from specserve.engine.kernels.cuda.cache import CudaCache
from specserve.engine.kernels.cuda.matrices import Matrix
from specserve.engine.kernels.ops import Attention, Filters, Ranking
from specserve.engine.kernels.step import Shape, Step
from specserve.engine.resources import available_memory
from specserve.engine.weights.quantised import Quantised

_HEAVY_TOKENS = 16384  # of a row, that top-k and top-p can set aside to search


class CudaOps:
    page_size = 64
    block_rows = 16
    cheap_rows = 128
    usual_shapes: Sequence[Shape] = ()
    draft_bits: int | None = None  # its step waits for launches, not for memory

    def __init__(self, devices: Sequence[torch.device], max_rows: int = 512) -> None:
        self.devices, self.device = list(devices), devices[0]
        self.max_rows, self.chunk_rows = max_rows, max_rows * 3 // 4
        self._is_gpu = self.device.type == "cuda"
        self._graphs = {device: graphs.Graphs(device) for device in devices if self._is_gpu}
        self._scratches: dict[tuple[str, torch.device, int], Tensor] = {}
        self.passes_in_flight = 2 if self._is_gpu else 1
        self.shapes: Sequence[Shape] = sizes.shapes(max_rows) if self._is_gpu else ()
        self.ranking_rows: Sequence[int] = sizes.ranking_rows(max_rows) if self._is_gpu else ()
        self.hardware_id = ""
        if self._is_gpu:
            self.hardware_id = str(torch.cuda.get_device_properties(self.device).uuid)
            # Partial sums stay in float32.
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def enter_thread(self) -> None:
        if self._is_gpu:  # every thread uses the default stream, which keeps their work in order
            torch.cuda.set_device(self.device)

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    def matrix(self, weight: Tensor | Quantised, bias: Tensor | None, device: Any = None) -> Matrix:
        return matrices.prepare(weight, bias, device)

    def free_memory(self, device: torch.device) -> int:
        if not self._is_gpu:
            return available_memory()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]

    def cache_budget(self, device: torch.device, is_draft: bool) -> int:
        free = self.free_memory(device)
        if not self._is_gpu:
            return sizes.cache_budget(free, free, 0, is_draft)
        total, own = torch.cuda.mem_get_info(device)[1], torch.cuda.memory_reserved(device)
        return sizes.cache_budget(total, free, own, is_draft)

    def cache(self, layers: Sequence[Attention], pages: int, dtype: torch.dtype) -> CudaCache:
        return CudaCache(self, layers, pages, dtype)

    def cache_padding(self, layers: Sequence[Attention]) -> float:
        return 1

    def gather(self, table: Any, indices: Tensor, out: Tensor) -> None:
        if isinstance(table, Tensor):
            torch.index_select(table, 0, indices, out=out)
        else:
            matrices.look_up(self.launch, table.weight, indices, out)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        rows, width = x.shape
        fixed = {"WIDTH": width, "PADDED": next_power_of_2(width)}
        self.launch(rowwise.rms_norm, (rows,), x, weight, out, eps, **fixed, num_warps=8)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool = False) -> None:
        weight, bias = matrix
        if not isinstance(weight, Tensor):
            matrices.multiply(self.launch, x, weight, out, add)
        elif add and out.dtype != x.dtype:  # an adapter's part of the logits
            part = self._scratch("logits", out, self.max_rows * out.shape[1])[: out.numel()]
            self.wide_product(x, weight, part.view_as(out))
            out += part.view_as(out)
        elif out.dtype != x.dtype:
            self.wide_product(x, weight, out)
        elif add:
            out.addmm_(x, weight)
        else:
            torch.mm(x, weight, out=out)
        if bias is not None:
            out += bias

    def wide_product(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """Into float32: logits rounded to 16 bits would often tie."""
        if self._is_gpu:
            torch.mm(x, weight, out_dtype=out.dtype, out=out)
        else:
            torch.mm(x.float(), weight.float(), out=out)

    def swiglu(self, gate_up: Tensor, out: Tensor) -> None:
        rows, width = out.shape
        self.launch(
            rowwise.swiglu, (rows, cdiv(width, 1024)), gate_up, out, WIDTH=width, BLOCK=1024
        )

    def attention(
        self, qkv: Tensor, spec: Attention, cache: CudaCache, step: Step, out: Tensor
    ) -> None:
        rows, (keys, values) = len(qkv), cache.layers[spec.layer]
        padded = max(16, next_power_of_2(spec.head_dim))
        fixed = {"HEADS": spec.heads, "DIM": spec.head_dim, "PADDED": padded}
        self.launch(
            rowwise.rotate_and_store,
            (rows, spec.heads + spec.kv_heads),
            *(qkv, step.rows, spec.rotary, spec.head_norms, keys, values, spec.eps),
            **fixed,
            KV_HEADS=spec.kv_heads,
            num_warps=1,
        )

        splits, parts = sizes.splits(rows), sizes.most_parts(self.max_rows) * spec.heads
        sums = self._scratch("sums", qkv, parts * spec.head_dim)
        stats = self._scratch("stats", qkv, parts * 2)
        block_queries = self.block_rows * spec.heads // spec.kv_heads
        queries, run = sizes.tiles(block_queries, padded, qkv.itemsize)
        self.launch(
            attention.attend,
            (len(step.blocks), cdiv(block_queries, queries) * spec.kv_heads, splits),
            *(qkv, keys, values, step.rows, step.blocks, step.pages),
            *(spec.slopes, sums, stats, spec.scale),
            **fixed,
            KV_HEADS=spec.kv_heads,
            WINDOW=spec.window,
            SOFT_CAP=spec.soft_cap,
            PAGE=self.page_size,
            KEYS=run,
            QUERIES=queries,
            SPLITS=splits,
            num_stages=2,
        )
        partial = (sums, stats, step.rows, out)
        self.launch(attention.combine, (rows, spec.heads), *partial, **fixed, SPLITS=splits)

    def mask(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        width = logits.shape[1]
        arguments = (logits, rows, bits, logits.stride(0), width, bits.shape[1])
        self.launch(rowwise.mask, (len(rows), cdiv(width, 2048)), *arguments, BLOCK=2048)

    def rank(self, logits: Tensor, filters: Filters, out: Ranking) -> None:
        (rows, width), count, chunk = logits.shape, out.tokens.shape[1], 2048
        chunks, settings, stride = cdiv(width, chunk), filters.settings, logits.stride(0)
        room = min(next_power_of_2(width), _HEAVY_TOKENS)
        heavy = self._scratch("heavy", logits, self.max_rows * room)
        best = self._scratch("best", logits, self.max_rows * chunks * count, torch.int64)
        totals = self._scratch("totals", logits, self.max_rows * chunks)
        self.launch(
            sampling.find_floors,
            (rows,),
            *(logits, settings, out.normalisers, heavy, stride, width),
            ROOM=room,
            BLOCK=min(room, 8192),
            num_warps=16,
        )
        self.launch(
            sampling.rank_chunks,
            (rows, chunks),
            *(logits, settings, filters.keys, out.normalisers, best, totals, stride, width),
            COUNT=count,
            CHUNK=chunk,
        )
        self.launch(
            sampling.merge_chunks,
            (rows,),
            *(logits, settings, best, totals, *out, stride, chunks),
            COUNT=count,
            PADDED=next_power_of_2(chunks * count),
        )

    def pad(self, shape: Shape) -> Shape:
        padded = sizes.pad(shape)
        if self.shapes:
            return padded
        return padded._replace(blocks=min(shape.blocks + 1, padded.blocks))  # interpreting is slow

    def pad_ranking(self, rows: int) -> int:
        return sizes.pad_ranking(rows) if self.ranking_rows else rows

    def capture(self, operations: Callable[[], None], device: torch.device) -> Callable[[], None]:
        if self._is_gpu:
            return self._graphs[device].capture(operations)
        operations()  # as a real capture does
        return operations

    def upload(self, array: np.ndarray, out: Tensor) -> None:
        source = torch.from_numpy(array)
        out.copy_(source.pin_memory() if self._is_gpu else source, non_blocking=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        copied = self.mark()

        def wait() -> list[np.ndarray]:
            if self._is_gpu:
                copied.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def mark(self) -> Any:
        if not self._is_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def elapsed_ms(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) if self._is_gpu else (end - start) * 1000)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device
            kernel[grid](*arguments, **constants, enable_fp_fusion=True)  # its default changes

    def _scratch(
        self, name: str, beside: Tensor, size: int, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Never freed, since graphs hold its address."""
        if (key := (name, beside.device, size)) not in self._scratches:
            self._scratches[key] = beside.new_empty(size, dtype=dtype)
        return self._scratches[key]
