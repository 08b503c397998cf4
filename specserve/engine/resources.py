"""What this process may use of the machine. In a container that is less than the machine has."""

import hashlib
import math
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's groups and of those above them, under cgroup v1 or v2."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            # A container may be told its path on the host, yet see its own group as the root.
            root = _CGROUP / controller if controllers else _CGROUP
            yield from (root / level for level in (group, *group.parents))


def _limit(folder: Path, *names: str) -> list[int]:
    """The numbers in those of the files that exist, or none if they set no limit."""
    files = (folder / name for name in names)
    words = [word for file in files if file.exists() for word in file.read_text().split()]
    return [] if {"max", "-1"} & set(words) else [int(word) for word in words]


def available_memory() -> int:
    available = int(psutil.virtual_memory().available)
    for folder in _cgroups("memory"):
        for limit in _limit(folder, "memory.max", "memory.limit_in_bytes"):
            available = min(available, limit - psutil.Process().memory_info().rss)
    return available


def available_cores() -> int:
    cores = torch.get_num_threads()  # physical cores that the process may run on
    for folder in _cgroups("cpu"):
        if quota := _limit(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def cores_id() -> str:
    """Names this machine and the cores that the process may use. Containers share the boot id."""
    boot_id, process = Path("/proc/sys/kernel/random/boot_id"), psutil.Process()
    on_linux = boot_id.exists()
    name = f"{boot_id.read_text()} {process.cpu_affinity()}" if on_linux else socket.gethostname()
    return hashlib.sha256(name.encode()).hexdigest()[:16]
