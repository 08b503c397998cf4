"""Chooses the ops for a device."""

from specserve.engine.kernels.ops import Ops
from specserve.engine.resources import available_cores
from specserve.errors import SetupError


def open_device(name: str = "auto", threads: int | None = None) -> Ops:
    if name not in ("auto", "cpu"):
        raise SetupError(f"--device must be auto or cpu, not {name!r}")
    from specserve.engine.kernels.cpu.ops import CpuOps

    return CpuOps(threads or available_cores())
