"""Compiles, for GPUs that need not be present, the kernel launches of real model shapes.

Prints the architecture, name and shared memory of each variant that Triton would compile.
Triton must not be interpreting.
"""

import itertools

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import create_function_from_signature

from specserve.engine.kernels.cuda.ops import CudaOps
from specserve.engine.kernels.ops import Filters, Ranking
from specserve.engine.kernels.specs import SILU, Attention, Groups, Recurrence
from specserve.engine.kernels.step import Step
from specserve.engine.weights.quantised import MXFP4, SCHEMES
from tests.support.quantised import random_matrix

CPU = torch.device("cpu")
TARGETS = [GPUTarget("cuda", architecture, 32) for architecture in (80, 89, 90)]


class CompilingOps(CudaOps):
    def __init__(self):
        super().__init__([CPU], 2048)
        self._seen, self.targets = set(), TARGETS

    def launch(self, kernel, grid, *arguments, **constants):
        """Specialises the arguments as a real launch does."""
        for target in self.targets:
            backend = triton.compiler.make_backend(target)
            bind = create_function_from_signature(kernel.signature, kernel.params, backend)
            bound, variant, given = bind(*arguments, **constants)
            if (key := (target.arch, kernel.__name__, str(variant))) in self._seen:
                continue
            self._seen.add(key)
            options, *source = kernel._pack_args(backend, constants, bound, variant, given)
            binary = triton.compile(
                triton.compiler.ASTSource(kernel, *source), target, vars(options)
            )
            assert binary.asm["cubin"]
            print(target.arch, kernel.__name__, binary.metadata.shared)


def attend(ops, dtype, rows, spec):
    x, integers = torch.empty(rows, 4096, dtype=dtype), torch.zeros(rows, dtype=torch.int64)
    ops.targets, targets = [], ops.targets  # a new cache compiles a move, which `traffic` covers
    cache, ops.targets = ops.cache([spec], 1, dtype), targets
    ops.attention(x, spec, cache, Step(*[integers] * 4), x)


def traffic(ops):
    """Sizes and alignments that requests decide. Each kernel must serve them with one variant."""
    cache = ops.cache([Attention(0, CPU, 32, 8, 128, 1.0)], 1, torch.bfloat16)
    for count, offset in itertools.product((1, 3, 16), (0, 1)):
        cache.move(np.zeros((2, count), np.int64))
        rows = torch.zeros(count + offset, dtype=torch.int64)[offset:]
        bits = torch.zeros(count + offset, count, dtype=torch.int32)[offset:]
        ops.mask(torch.zeros(2, count * 31)[offset:], rows, bits)


def quantised(ops):
    for scheme in SCHEMES[2::3] + SCHEMES[7::3]:
        matrix = ops.matrix(random_matrix(scheme, 32, 4096, 256, is_shuffled=True), None, CPU)
        for rows in (16, 64):
            x = torch.zeros(rows, 4096, dtype=torch.bfloat16)
            ops.linear(x, matrix, x[:, :32])
        if scheme.fine_planes:
            ops.gather(matrix, torch.zeros(64, dtype=torch.int64), x)


def recent(ops):
    """Qwen3.5-35B-A3B's experts and recurrent layers, and gpt-oss's weights."""
    x, floats = torch.zeros(128, 2048, dtype=torch.bfloat16), torch.zeros(16, 256)
    chosen, starts = torch.zeros(16, 8, dtype=torch.int64), torch.zeros(257, dtype=torch.int64)
    step = Step(*[chosen] * 5)
    ops.choose(floats, True, floats, chosen, floats)
    ops.group(chosen, step, Groups(chosen, chosen, starts))
    for weight in (x, random_matrix(MXFP4, 32, 2048, 32)):
        for count in (257, 2):
            ops.expert_linear(x, ops.matrix(weight, x[0], CPU), starts[:count], x)
    ops.mix(x, chosen, floats[:, :8], x, True)
    ops.recur(x, Recurrence(0, CPU, 16, 32, 128, 128, floats, floats), floats, x, step, x)


def main():
    ops, table, x = CompilingOps(), torch.zeros(1), torch.zeros(16, 4096, dtype=torch.bfloat16)
    traffic(ops)
    ops.rms_norm(x, table, 1e-5, x)
    ops.gated(x, x, SILU, x)
    recent(ops)
    llama = Attention(0, CPU, 32, 8, 128, 1.0, rotary=x[:, :128].float(), head_norms=x[:2].float())
    attend(ops, torch.bfloat16, 16, llama)
    filters = Filters(torch.ones(1, 4), torch.zeros(1, dtype=torch.int64))
    ranking = Ranking(torch.zeros(1, 64, dtype=torch.int64), table, table, table)
    ops.rank(torch.zeros(1, 128256), filters, ranking)

    ops.targets = TARGETS[1:2]  # the least shared memory
    quantised(ops)
    gemma = Attention(0, CPU, 8, 4, 256, 1.0, window=4096, soft_cap=50.0)
    attend(ops, torch.bfloat16, 2048, gemma)
    attend(ops, torch.float32, 512, gemma)
    norms = torch.zeros(3, 512)
    wide = Attention(0, CPU, 8, 1, 512, 1.0, sinks=table, rotary=norms[:, :128], head_norms=norms)
    attend(ops, torch.bfloat16, 16, wide)
    attend(ops, torch.float32, 16, llama)
    attend(ops, torch.float16, 64, Attention(0, CPU, 32, 32, 80, 1.0, slopes=table))


if __name__ == "__main__":
    main()
