"""What this process may use of the machine. In a container that is less than the machine has."""

import hashlib
import math
import socket
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_numbers(name: str) -> list[int]:
    """The numbers in one of the container's limit files, or none if there is no such limit."""
    file = _CGROUP / name
    words = file.read_text().split() if file.exists() else ["max"]
    return [] if words[0] == "max" else [int(word) for word in words]


def available_memory() -> int:
    available = int(psutil.virtual_memory().available)
    for limit in _cgroup_numbers("memory.max"):
        available = min(available, limit - psutil.Process().memory_info().rss)
    return available


def available_cores() -> int:
    cores = torch.get_num_threads()  # physical cores that the process may run on
    if quota := _cgroup_numbers("cpu.max"):
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def cores_id() -> str:
    """Names this machine and the cores that the process may use. Containers share the boot id."""
    boot_id, process = Path("/proc/sys/kernel/random/boot_id"), psutil.Process()
    on_linux = boot_id.exists()
    name = f"{boot_id.read_text()} {process.cpu_affinity()}" if on_linux else socket.gethostname()
    return hashlib.sha256(name.encode()).hexdigest()[:16]
