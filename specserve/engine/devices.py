"""Chooses the ops for a device."""

import logging
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from specserve.engine.kernels.ops import Ops
from specserve.engine.resources import available_cores
from specserve.engine.settings import ModelSettings
from specserve.errors import SetupError, one_line

log = logging.getLogger(__name__)
_LOWEST_CAPABILITY = (8, 0)  # for bfloat16, and Triton's matrix products
_OR_CPU = "--device cpu runs without a GPU"


def open_device(name: str = "auto", threads: int | None = None) -> Ops:
    """`cuda` is every visible GPU, of which a model takes more than the first only if it must."""
    if not (devices := _gpus(name)):
        from specserve.engine.kernels.cpu.ops import CpuOps

        return CpuOps(threads or available_cores())

    cards = [torch.cuda.get_device_properties(device) for device in devices]
    for device, card in zip(devices, cards, strict=True):
        if (card.major, card.minor) < _LOWEST_CAPABILITY:
            raise SetupError(
                f"--device {name}: {device} is a {card.name}, of compute capability "
                f"{card.major}.{card.minor}; 8.0 (A100, A10, RTX 30) or later is needed. {_OR_CPU}"
            )
    try:
        return _open_gpus(devices, min(card.total_memory for card in cards))
    except Exception as error:  # Triton, its C compiler and the driver share no base class
        raise SetupError(
            f"--device {name}: a kernel does not run on the {cards[0].name}: {one_line(error)}. "
            f"It needs Triton, a C compiler and a driver for CUDA {torch.version.cuda}. {_OR_CPU}"
        ) from error


def for_each_rank(settings: ModelSettings) -> list[ModelSettings]:
    """Each gets a GPU of its own, or a share of the cores."""
    if (count := settings.tensor_parallel_size or 1) == 1:
        return [settings]
    if not (gpus := _gpus(settings.device)):
        threads = max(1, (settings.threads or available_cores()) // count)
        return [replace(settings, device="cpu", threads=threads)] * count
    if len(gpus) < count:
        raise SetupError(f"--tensor-parallel-size is {count}, and --device has {len(gpus)} GPUs")
    return [replace(settings, device=str(gpu)) for gpu in gpus[:count]]


def _gpus(name: str) -> list[torch.device]:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+(,\d+)*)?", name):
        raise SetupError(f"--device must be auto, cpu, cuda, cuda:N or cuda:N,M, not {name!r}")
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name != "cpu" and not count and _has_nvidia_device():
        _explain_unusable_gpu(name)
    if name == "cpu" or (name == "auto" and not count):
        return []
    indices = [int(index) for index in re.findall(r"\d+", name)] or list(range(max(1, count)))
    if max(indices) >= count:
        raise SetupError(f"--device {name}: torch {torch.__version__} sees {count} GPUs")
    return [torch.device("cuda", index) for index in dict.fromkeys(indices)]


def _has_nvidia_device() -> bool:
    """Whether one is there, and is not hidden on purpose."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(Path("/dev").glob("nvidia[0-9]*"))


def _explain_unusable_gpu(name: str) -> None:
    if torch.version.cuda is None:  # a choice that someone made, so `auto` goes on
        message = f"this machine has an NVIDIA GPU, but torch {torch.__version__} has no CUDA"
        if name != "auto":
            raise SetupError(f"--device {name}: {message}")
        log.warning("running on the CPU: %s", message)
        return
    reason = "it sees no GPU"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        reason = one_line(error)
    raise SetupError(
        f"--device {name}: torch {torch.__version__} cannot use this machine's NVIDIA GPU: "
        f"{reason}. It needs a driver for CUDA {torch.version.cuda}. {_OR_CPU}"
    )


def _open_gpus(devices: list[torch.device], memory: int) -> Ops:
    from specserve.engine.kernels.cuda import sizes
    from specserve.engine.kernels.cuda.ops import CudaOps

    if "TRITON_CACHE_DIR" not in os.environ and not os.access(Path.home(), os.W_OK):
        os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()  # Triton cannot work without one
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # transformers loads into one block, whose holes torch could not give back after fusing.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    ops = CudaOps(devices, sizes.max_rows(memory))
    ops.enter_thread()
    # Fails before any weights are read.
    logits = torch.zeros((1, 32), device=ops.device)
    ops.mask(logits, logits[0, :1].long(), logits[:, :1].int())
    ops.download([logits])()
    return ops
