"""Self-attention. Each rank has a share of the heads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specserve.engine.kernels.specs import SIGMOID, Attention
from specserve.engine.layers.builder import Builder
from specserve.engine.layers.forward import Forward
from specserve.engine.layers.linear import project, take
from specserve.engine.layers.residual import Norm


def span(heads: range, width: int) -> slice:
    return slice(heads.start * width, heads.stop * width)


class SelfAttention:
    def __init__(
        self,
        build: Builder,
        module: Any,
        rotary: Tensor | None,
        window: int | None,
        head_norms: Sequence[Norm] = (),
        shares: "SelfAttention | None" = None,
        **traits: Any,
    ) -> None:
        """One that `shares` another's keys and values has none. `traits` go into its spec."""
        dim, query, output = module.head_dim, take(module.q_proj), take(module.o_proj)
        count = output.weight.shape[1] // dim
        heads = build.ranks.heads(count, "attention")
        kv_heads = build.ranks.heads(count // module.num_key_value_groups, "key", may_repeat=True)
        inputs, gates = [query.rows(span(heads, dim))], []
        if query.weight.shape[0] == 2 * count * dim:  # each head has a gate for its output
            rows = torch.arange(2 * count * dim).view(count, 2, dim)[span(heads, 1)]
            inputs, gates = ([query.rows(part.flatten())] for part in rows.unbind(1))
        if not shares:
            key = take(module.k_proj)
            value = take(module.v_proj) if module.v_proj else key
            inputs += [key.rows(span(kv_heads, dim)), value.rows(span(kv_heads, dim))]

        self._width = sum(part.weight.shape[0] for part in inputs + gates)
        self._input, self._is_gated = build.matrix(*inputs, *gates), bool(gates)
        self._output = build.matrix(output.columns(span(heads, dim)))
        sinks = getattr(module, "sinks", None)
        self.spec: Attention = Attention(
            layer=shares.spec.layer if shares else module.layer_idx,
            device=build.device,
            heads=len(heads),
            kv_heads=len(kv_heads),
            head_dim=dim,
            scale=module.scaling,
            window=window or 0,
            sinks=None if sinks is None else build.floats(sinks[span(heads, 1)]),
            rotary=rotary,
            head_norms=torch.stack([each.weight for each in head_norms]) if head_norms else None,
            eps=head_norms[0].eps if head_norms else 0.0,
            is_shared=bool(shares),
            **traits,
        )
        if not shares:
            build.attention.append(self.spec)

    def __call__(self, f: Forward, x: Tensor, out: Tensor, add: bool) -> None:
        width = self.spec.heads * self.spec.head_dim
        mixed = f.attend(qkv := f.project(x, self._input, "qkv", self._width), self.spec)
        if self._is_gated:
            f.ops.gated(qkv[:, -width:], mixed, SIGMOID, mixed := f.buffer("gated", width))
        project(f.ops, mixed, self._output, out, add)
