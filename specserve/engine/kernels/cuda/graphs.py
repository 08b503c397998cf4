"""CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch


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
                torch.cuda.empty_cache()  # a capture cannot reclaim what that run left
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
