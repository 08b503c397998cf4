"""A `specserve` command whose passes take a set time, on a device that works beside its host.

The tiny model still runs on the host first, so that the tokens are real.
"""

import os
import sys
import time

from specserve.engine import engine
from specserve.engine.kernels.cpu.ops import CpuOps
from specserve.engine.runner import Runner
from specserve_cli.main import main

PASS_MS = {"target": 10.0, "draft": 1.2}


class SimulatedOps(CpuOps):
    max_rows, chunk_rows, fixed_rows, passes_in_flight = 2048, 1536, 128, 2

    def __init__(self, pass_ms):
        super().__init__(threads=1)
        self.hardware_id, self._pass_ms = str(os.getpid()), pass_ms
        self._free_at = self._busy_ms = 0.0

    def queue_pass(self):
        self._free_at = max(self._free_at, time.perf_counter()) + self._pass_ms / 1000
        self._busy_ms += self._pass_ms

    def download(self, tensors):
        arrays, due = super().download(tensors), self._free_at
        return lambda: time.sleep(max(0, due - time.perf_counter())) or arrays()

    def mark(self):
        return self._busy_ms / 1000


def prepare(runner, *arguments, real=Runner.prepare):
    forward = real(runner, *arguments)
    return lambda: (forward(), runner.ops.queue_pass())


if __name__ == "__main__":
    engine.open_device, Runner.prepare = lambda *_: SimulatedOps(PASS_MS[sys.argv[1]]), prepare
    main()
