"""Qwen3.5: most layers are recurrent. Where it has experts, one more is shared by all rows."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from specserve.engine.kernels.specs import SIGMOID, SILU
from specserve.engine.layers import residual
from specserve.engine.layers.attention import SelfAttention
from specserve.engine.layers.builder import Builder
from specserve.engine.layers.delta_net import DeltaNet
from specserve.engine.layers.experts import Experts, Mixture, Router
from specserve.engine.layers.forward import Forward, Layer, Part
from specserve.engine.layers.linear import take
from specserve.engine.layers.mlp import Mlp
from specserve.engine.models.decoder import Decoder

_norm = partial(residual.norm, offset=1)


def is_supported(config: Any) -> bool:
    return config.model_type in ("qwen3_5_text", "qwen3_5_moe_text") and config.hidden_act == "silu"


def assemble(build: Builder, source: Any) -> Decoder:
    def mixer(build: Builder, layer: Any) -> Part:
        if hasattr(layer, "linear_attn"):
            return DeltaNet(build, layer.linear_attn)
        own = layer.self_attn
        norms = [_norm(build, own.q_norm), _norm(build, own.k_norm)]
        return SelfAttention(build, own, build.rotary(source.model.rotary_emb), None, norms)

    def describe(build: Builder, layer: Any) -> list[Layer]:
        mlp = layer.mlp
        part = _Experts(build, mlp) if hasattr(mlp, "experts") else Mlp(build, mlp, SILU)
        return [
            residual.PreNorm(_norm(build, layer.input_layernorm), mixer(build, layer)),
            residual.PreNorm(_norm(build, layer.post_attention_layernorm), part),
        ]

    return Decoder(build, source, describe, _norm(build, source.model.norm))


class _Experts:
    def __init__(self, build: Builder, mlp: Any) -> None:
        router = Router(build, mlp.gate, mlp.gate.top_k)
        self._chosen = Mixture(router, Experts(build, mlp.experts, SILU))
        self._shared = Mlp(build, mlp.shared_expert, SILU)
        self._gate = build.matrix(take(mlp.shared_expert_gate))
        self._ones = build.floats(torch.ones(build.ops.max_rows, 1))

    def __call__(self, f: Forward, x: Tensor, out: Tensor, add: bool) -> None:
        self._chosen(f, x, out, add)
        self._shared(f, x, shared := f.buffer("branch", x.shape[1]), add=False)
        weights = f.project(x, self._gate, "weights", 1, torch.float32)
        f.ops.gated(weights, self._ones, SIGMOID, weights)
        f.ops.mix(shared, None, weights, out, add=True)
