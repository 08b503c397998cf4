"""Chooses the ops for a device."""

import os
import re
import tempfile
from pathlib import Path

import torch

from specserve.engine.kernels.ops import Ops
from specserve.engine.resources import available_cores
from specserve.errors import SetupError


def open_device(name: str = "auto", threads: int | None = None) -> Ops:
    """`cuda` is every visible GPU, of which a model takes more than the first only if it must."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+(,\d+)*)?", name):
        raise SetupError(f"--device must be auto, cpu, cuda, cuda:N or cuda:N,M, not {name!r}")
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        from specserve.engine.kernels.cpu.ops import CpuOps

        return CpuOps(threads or available_cores())

    indices = [int(index) for index in re.findall(r"\d+", name)] or list(range(max(1, count)))
    if max(indices) >= count:
        raise SetupError(f"--device {name}: torch {torch.__version__} sees {count} GPUs")
    from specserve.engine.kernels.cuda.ops import CudaOps

    if "TRITON_CACHE_DIR" not in os.environ and not os.access(Path.home(), os.W_OK):
        os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()  # Triton cannot work without one
    torch.cuda.set_device(indices[0])
    return CudaOps([torch.device("cuda", index) for index in dict.fromkeys(indices)])
