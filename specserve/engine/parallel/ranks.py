"""Which share of a model a process holds, and how the shares' results are added up."""

import functools
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_PATIENCE = timedelta(hours=2)  # for one that still loads. A dead rank is noticed at once.


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1
    rendezvous: str = ""  # a file
    is_on_gpus: bool = False

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def share(self, size: int, unit: int = 1) -> slice:
        """This rank's part of `size`, cut at multiples of `unit`."""
        units = -(-size // unit)
        first, end = (units * index // self.count for index in (self.index, self.index + 1))
        return slice(first * unit, min(size, end * unit))

    def heads(self, count: int, kind: str, may_repeat: bool = False) -> range:
        """If they `may_repeat`, several ranks can hold the same one."""
        if count % self.count and not (may_repeat and self.count % count == 0):
            raise ValueError(
                f"its {count} {kind} heads cannot be divided by --tensor-parallel-size {self.count}"
            )
        first = count * self.index // self.count
        return range(first, first + max(1, count // self.count))

    def add_up(self, x: Tensor) -> None:
        self._group.allreduce([x]).wait()

    def spread(self, x: Tensor) -> None:
        """From the first rank to all."""
        self._group.broadcast([x]).wait()

    def least(self, values: list[int], device: torch.device) -> list[int]:
        if self.count == 1:
            return values
        x = torch.tensor(values, device=device)
        self._group.allreduce(x, dist.ReduceOp.MIN).wait()
        return x.tolist()

    @functools.cached_property
    def _group(self) -> Any:
        """Made at its first use, which waits for all. It listens only on the loopback interface."""
        given = (dist.FileStore(self.rendezvous, self.count), self.index, self.count)
        given[0].set_timeout(_PATIENCE)
        backend: Any = dist.ProcessGroupNCCL if self.is_on_gpus else dist.ProcessGroupGloo
        if self.is_on_gpus:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            options = backend.Options()
        else:
            options = backend._Options()
            options._devices = [backend.create_device(hostname="127.0.0.1")]
        options._timeout = _PATIENCE
        return backend(*given, options)


ALONE = Ranks()
