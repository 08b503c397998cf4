"""The engine's ops on GPUs. With a CPU as the device, Triton's interpreter runs them, for tests."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from specserve.engine.kernels.cuda import attention, graphs, rowwise, sampling
from specserve.engine.kernels.ops import Attention, Filters, Ranking
from specserve.engine.kernels.step import Shape, Step
from specserve.engine.resources import available_memory
from specserve.protocol import limits

_SORTED_ROWS = 32  # at a time, which bounds the memory of top-k and top-p


class Matrix(NamedTuple):
    transposed: Tensor
    bias: Tensor | None


class CudaCache:
    def __init__(
        self, ops: "CudaOps", layers: Sequence[Attention], pages: int, dtype: torch.dtype
    ) -> None:
        self._ops = ops
        self._storage: list[Tensor] = []  # on each device: [layers, keys or values, slots, ...]
        self.layers: dict[int, Tensor] = {}
        for device in dict.fromkeys(spec.device for spec in layers):
            local = [spec for spec in layers if spec.device == device]
            shape = (len(local), 2, pages * ops.page_size, local[0].kv_heads, local[0].head_dim)
            self._storage.append(torch.empty(shape, dtype=dtype, device=device))
            self.layers |= zip((spec.layer for spec in local), self._storage[-1], strict=True)

    def move(self, slots: np.ndarray) -> None:
        for storage in self._storage:
            pairs = torch.empty(slots.shape, dtype=torch.int64, device=storage.device)
            self._ops.upload(slots, pairs)
            storage.index_copy_(2, pairs[1], storage.index_select(2, pairs[0]))


class CudaOps:
    page_size = 64
    block_rows = 16
    max_rows = graphs.ROW_BUCKETS[-1]
    cheap_rows = 128
    chunk_rows = 384
    steps_ahead = limits.MAX_GAMMA
    cache_share = 0.85

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.devices, self.device = list(devices), devices[0]
        self._is_gpu = self.device.type == "cuda"
        self._graphs = {device: graphs.Graphs(device) for device in devices if self._is_gpu}
        self.hardware_id = ""
        if self._is_gpu:
            self.hardware_id = str(torch.cuda.get_device_properties(self.device).uuid)
            # Partial sums stay in float32.
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    def matrix(self, weight: Tensor, bias: Tensor | None, quantise: bool) -> Matrix:
        return Matrix((weight if weight.is_cuda else weight.clone()).T, bias)

    def free_memory(self, device: torch.device) -> int:
        if not self._is_gpu:
            return available_memory()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]

    def cache(self, layers: Sequence[Attention], pages: int, dtype: torch.dtype) -> CudaCache:
        return CudaCache(self, layers, pages, dtype)

    def cache_padding(self, layers: Sequence[Attention]) -> float:
        return 1

    def gather(self, table: Tensor, indices: Tensor, out: Tensor) -> None:
        torch.index_select(table, 0, indices, out=out)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        rows, width = x.shape
        sizes = {"WIDTH": width, "PADDED": next_power_of_2(width)}
        self.launch(rowwise.rms_norm, (rows,), x, weight, out, eps, **sizes, num_warps=8)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool = False) -> None:
        weight, bias = matrix
        if add and out.dtype != x.dtype:  # an adapter's part of the logits
            out += x @ weight
        elif add:
            out.addmm_(x, weight)
        elif out.dtype == x.dtype:
            torch.mm(x, weight, out=out)
        elif self._is_gpu:  # logits rounded to 16 bits would often tie
            torch.mm(x, weight, out_dtype=out.dtype, out=out)
        else:
            torch.mm(x.float(), weight.float(), out=out)
        if bias is not None:
            out += bias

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
        sizes = {"HEADS": spec.heads, "DIM": spec.head_dim, "PADDED": padded}
        self.launch(
            rowwise.rotate_and_store,
            (rows, spec.heads + spec.kv_heads),
            *(qkv, step.rows, spec.rotary, spec.head_norms, keys, values, spec.eps),
            **sizes,
            KV_HEADS=spec.kv_heads,
            num_warps=1,
        )

        splits = 16 if rows <= 16 else 4 if rows <= 128 else 1  # many rows fill the GPU themselves
        sums = qkv.new_empty((rows, spec.heads, splits, spec.head_dim), dtype=torch.float32)
        stats = sums.new_empty((rows, spec.heads, splits, 2))
        block_queries = self.block_rows * spec.heads // spec.kv_heads
        is_wide = padded * qkv.itemsize > 256  # shared memory would not hold a second page
        queries = min(next_power_of_2(block_queries), 16 if is_wide else 64)
        self.launch(
            attention.attend,
            (len(step.blocks), cdiv(block_queries, queries) * spec.kv_heads, splits),
            *(qkv, keys, values, step.rows, step.blocks, step.pages),
            *(spec.slopes, sums, stats, spec.scale),
            **sizes,
            KV_HEADS=spec.kv_heads,
            WINDOW=spec.window,
            SOFT_CAP=spec.soft_cap,
            PAGE=self.page_size,
            QUERIES=queries,
            SPLITS=splits,
            num_stages=1 if is_wide else 2,
        )
        self.launch(
            attention.combine,
            (rows, spec.heads),
            sums,
            stats,
            step.rows,
            out,
            **sizes,
            SPLITS=splits,
        )

    def rank(self, logits: Tensor, filters: Filters, out: Ranking) -> None:
        (rows, width), count, chunk = logits.shape, out.tokens.shape[1], 2048
        chunks, settings, floors = cdiv(width, chunk), filters.settings, None
        if filters.truncates:
            parts = zip(logits.split(_SORTED_ROWS), settings.split(_SORTED_ROWS), strict=True)
            floors = torch.cat([sampling.truncation_floors(*part) for part in parts])
        shared = (
            logits.amax(1),
            floors,
            out.tokens.new_empty((rows, chunks, count)),
            logits.new_empty((rows, chunks)),
        )
        self.launch(
            sampling.rank_chunks,
            (rows, chunks),
            *(logits, settings, filters.keys, *shared, logits.stride(0), width),
            COUNT=count,
            CHUNK=chunk,
        )
        self.launch(
            sampling.merge_chunks,
            (rows,),
            *(logits, settings, *shared, *out, logits.stride(0), chunks),
            COUNT=count,
            PADDED=next_power_of_2(chunks * count),
        )

    def pad(self, shape: Shape) -> Shape:
        return graphs.pad(shape)

    def pad_ranking(self, rows: int) -> int:
        return int(next_power_of_2(rows))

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
        if self._is_gpu:
            torch.cuda.current_stream(self.device).synchronize()
        return lambda: [copy.numpy() for copy in copies]

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device
            kernel[grid](*arguments, **constants)
