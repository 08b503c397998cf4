"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from typing import Any

from specserve.engine.kernels.specs import Activation
from specserve.engine.layers.attention import SelfAttention
from specserve.engine.layers.builder import Builder
from specserve.engine.layers.experts import Experts, Mixture, Router
from specserve.engine.layers.forward import Layer
from specserve.engine.layers.residual import PreNorm, norm
from specserve.engine.models.decoder import Decoder


def is_supported(config: Any) -> bool:
    return bool(config.model_type == "gpt_oss")


def assemble(build: Builder, source: Any) -> Decoder:
    def describe(build: Builder, layer: Any) -> list[Layer]:
        own, router, experts = layer.self_attn, layer.mlp.router, layer.mlp.experts
        rotary = build.rotary(source.model.rotary_emb)
        attention = SelfAttention(build, own, rotary, own.sliding_window)
        activation = Activation(experts.alpha, limit=float(experts.limit), offset=1.0)
        mixture = Mixture(Router(build, router, router.top_k), Experts(build, experts, activation))
        return [
            PreNorm(norm(build, layer.input_layernorm), attention),
            PreNorm(norm(build, layer.post_attention_layernorm), mixture),
        ]

    return Decoder(build, source, describe, norm(build, source.model.norm))
