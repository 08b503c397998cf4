"""Memory for weights and caches."""

import math
from collections.abc import Sequence
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from specserve.engine.kernels.cpu.intrinsics import BFLOAT16, FLOAT16, FLOAT32
from specserve.engine.kernels.cpu.machine import CACHE_LINE

ELEMENT_TYPES = MappingProxyType(
    {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
)


def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory until written. NumPy, unlike torch, asks for huge pages."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + CACHE_LINE, dtype=np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return torch.from_numpy(raw[start : start + size]).view(dtype).view(*shape)
