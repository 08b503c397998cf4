"""The engine's ops on GPUs. With a CPU as the device, Triton's interpreter runs them, for tests."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specserve.engine.kernels.cuda import graphs, launches, matrices, sizes
from specserve.engine.kernels.cuda.cache import CudaCache
from specserve.engine.kernels.cuda.matrices import Matrix
from specserve.engine.kernels.specs import Attention
from specserve.engine.kernels.step import Shape
from specserve.engine.resources import available_memory
from specserve.engine.weights.quantised import Quantised


class CudaOps(launches.Launches):
    fixed_rows = 128
    usual_shapes: Sequence[Shape] = ()
    draft_bits: int | None = None  # its step waits for launches, not for memory

    def __init__(self, devices: Sequence[torch.device], max_rows: int = 512) -> None:
        super().__init__(max_rows)
        self.devices, self.device = list(devices), devices[0]
        self.chunk_rows = max_rows * 3 // 4
        self._is_gpu = self.device.type == "cuda"
        self._graphs = {device: graphs.Graphs(device) for device in devices if self._is_gpu}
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

    def matrix(
        self,
        weight: Tensor | Quantised,
        bias: Tensor | None,
        device: Any = None,
        in_mixture: bool = False,
    ) -> Matrix:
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

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    def cache(self, layers: Sequence[Attention], pages: int, dtype: torch.dtype) -> CudaCache:
        return CudaCache(self, layers, pages, dtype)

    def cache_padding(self, layers: Sequence[Attention]) -> float:
        return 1

    def gather(self, table: Any, indices: Tensor, out: Tensor) -> None:
        if isinstance(table, Tensor):
            torch.index_select(table, 0, indices, out=out)
        else:
            matrices.look_up(self.launch, table.weight, indices, out)

    def scale(self, x: Tensor, factor: float, soft_cap: bool = False) -> None:
        (x.div_(factor).tanh_() if soft_cap else x).mul_(factor)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool = False) -> None:
        weight, bias = matrix
        if not isinstance(weight, Tensor):
            matrices.multiply(self.launch, x, matrix, None, out, add)
            return
        if add and out.dtype != x.dtype:  # an adapter's part of the logits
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

    def expert_linear(self, x: Tensor, matrix: Matrix, starts: Tensor, out: Tensor) -> None:
        matrices.multiply(self.launch, x, matrix, starts, out)

    def wide_product(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """Into float32: logits rounded to 16 bits would often tie."""
        if self._is_gpu:
            torch.mm(x, weight, out_dtype=out.dtype, out=out)
        else:
            torch.mm(x.float(), weight.float(), out=out)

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

    def include(self, function: Callable[[], object]) -> None:
        function()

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
