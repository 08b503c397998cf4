"""Gated DeltaNet, a recurrent layer in place of attention. Each rank has a share of the heads."""

from typing import Any

import torch
from torch import Tensor

from specserve.engine.kernels.specs import SILU, TAPS, Recurrence
from specserve.engine.layers.attention import span
from specserve.engine.layers.builder import Builder
from specserve.engine.layers.forward import Forward
from specserve.engine.layers.linear import project, take
from specserve.engine.layers.residual import norm


class DeltaNet:
    def __init__(self, build: Builder, module: Any) -> None:
        if module.conv_kernel_size != TAPS:
            raise ValueError(f"its convolution has {module.conv_kernel_size} taps, not {TAPS}")
        heads = build.ranks.heads(module.num_v_heads, "recurrent")
        key_heads = build.ranks.heads(module.num_k_heads, "recurrent key", may_repeat=True)
        keys, values = span(key_heads, module.head_k_dim), span(heads, module.head_v_dim)
        qkv, own, start = take(module.in_proj_qkv), span(heads, 1), module.key_dim
        runs = ((0, keys), (start, keys), (2 * start, values))
        channels = [slice(at + run.start, at + run.stop) for at, run in runs]
        parts = [qkv.rows(each) for each in channels]
        parts += [take(module.in_proj_b).rows(own), take(module.in_proj_a).rows(own)]
        parts += [take(module.in_proj_z).rows(values)]
        self._input, self._width = build.matrix(*parts), sum(p.weight.shape[0] for p in parts)
        self._output = build.matrix(take(module.out_proj).columns(values))
        self._norm = norm(build, module.norm)
        decays = torch.stack([-module.A_log.float().exp(), module.dt_bias.float()])
        self._spec = Recurrence(
            layer=module.layer_idx,
            device=build.device,
            key_heads=len(key_heads),
            heads=len(heads),
            key_dim=module.head_k_dim,
            value_dim=module.head_v_dim,
            taps=build.floats(torch.cat([module.conv1d.weight[each, 0] for each in channels]).T),
            decays=build.floats(decays[:, own]),
        )
        build.recurrences.append(self._spec)

    def __call__(self, f: Forward, x: Tensor, out: Tensor, add: bool) -> None:
        dim, width = self._spec.value_dim, self._spec.heads * self._spec.value_dim
        inputs = f.project(x, self._input, "qkv", self._width)
        mixed, normed = f.buffer("mixed", width), f.buffer("gated", width)
        f.storage.recur(inputs, self._spec, f.step, mixed)
        f.ops.rms_norm(mixed.view(-1, dim), *self._norm, normed.view(-1, dim))
        f.ops.gated(inputs[:, -width:], normed, SILU, mixed)
        project(f.ops, mixed, self._output, out, add)
