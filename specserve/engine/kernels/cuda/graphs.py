"""CUDA graphs, and the few shapes that they are captured for."""

from collections.abc import Callable
from typing import Any

import torch

from specserve.engine.kernels.step import Shape

# Up to 16 rows cost the same as one. One bucket for them all also means one choice of cuBLAS
# kernels, so gamma does not change how a row's products are summed.
ROW_BUCKETS = (16, 32, 64, 128, 192, 256, 384, 512)
_BLOCK_BUCKETS = (1, 4, 16, 32, 64, 128, 256, 512)


def pad(shape: Shape) -> Shape:
    rows = _bucket(shape.rows, ROW_BUCKETS)
    # Decoding wants the logits of nearly every row, and a prompt of one at most.
    outputs = _bucket(shape.outputs, (0, ROW_BUCKETS[0], rows))
    return Shape(rows, _bucket(shape.blocks, _BLOCK_BUCKETS), outputs)


def _bucket(size: int, buckets: tuple[int, ...]) -> int:
    return next(bucket for bucket in buckets if bucket >= size)


class Graphs:
    """The graphs of one device. They run one after another, so they share their scratch memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._first: Any = None

    def capture(self, operations: Callable[[], None]) -> Callable[[], None]:
        """`operations` is run once first, so repeating it must do no harm."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                operations()  # Triton compiles, and cuBLAS allocates: neither may be captured
                self._stream.synchronize()
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    operations()
                finally:
                    graph.capture_end()
        self._first = self._first or graph  # a pool ends with its last graph

        def replay() -> None:
            with torch.cuda.device(self._device):
                graph.replay()

        return replay
