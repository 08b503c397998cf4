"""Compiles, for GPUs that need not be present, every kernel launch of real model shapes.

Prints the architecture, name and shared memory of each. Triton must not be interpreting.
"""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from specserve.engine.kernels.cuda.ops import CudaOps
from specserve.engine.kernels.ops import Attention, Filters, Ranking
from specserve.engine.kernels.step import Shape
from specserve.engine.step_buffer import StepBuffer

CPU = torch.device("cpu")


class CompilingOps(CudaOps):
    def launch(self, kernel, grid, *arguments, **constants):
        options = {name: constants.pop(name) for name in list(constants) if name.startswith("num_")}
        given = dict(zip(kernel.arg_names, arguments, strict=False))
        constants |= {name: None for name, value in given.items() if value is None}
        signature = {
            n: "constexpr" if n in constants else mangle_type(given[n]) for n in kernel.arg_names
        }
        aligned = {
            (i,): [["tt.divisibility", 16]] for i, a in enumerate(arguments) if torch.is_tensor(a)
        }
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        for architecture in (80, 90):
            binary = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
            assert binary.asm["cubin"]
            print(architecture, kernel.__name__, binary.metadata.shared)


def main():
    ops = CompilingOps([CPU])
    table = torch.zeros(1)
    layers = [
        (torch.bfloat16, 16, Attention(0, CPU, 32, 8, 128, 1.0, rotary=table, head_norms=table)),
        (torch.bfloat16, 512, Attention(0, CPU, 8, 4, 256, 1.0, window=4096, soft_cap=50.0)),
        (torch.float16, 64, Attention(0, CPU, 32, 32, 80, 1.0, slopes=table)),
        (torch.float32, 16, Attention(0, CPU, 15, 5, 64, 1.0, rotary=table)),
    ]
    for dtype, rows, spec in layers:
        x = torch.zeros(rows, 4096, dtype=dtype)
        step = StepBuffer(ops, [CPU], 1).views(Shape(rows, 1, rows))[CPU]
        ops.attention(x, spec, ops.cache([spec], 1, dtype), step, x)
        ops.rms_norm(x, table, 1e-5, x)
        ops.swiglu(x, x)
    for count, truncates in ((1, False), (64, True)):
        filters = Filters(torch.ones(1, 4), torch.zeros(1, dtype=torch.int64), truncates)
        ranking = Ranking(torch.zeros(1, count, dtype=torch.int64), table, table, table)
        ops.rank(torch.zeros(1, 128256), filters, ranking)


if __name__ == "__main__":
    main()
