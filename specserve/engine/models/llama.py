"""Llama, and the families that differ from it only in their settings or by having experts."""

from typing import Any

from specserve.engine.layers.attention import SelfAttention
from specserve.engine.layers.builder import Builder
from specserve.engine.layers.experts import Experts, Mixture, Router
from specserve.engine.layers.forward import Layer, Part
from specserve.engine.layers.mlp import ACTIVATIONS, Mlp
from specserve.engine.layers.residual import PreNorm, norm
from specserve.engine.models.decoder import Decoder

_TYPES = ("llama", "ministral", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "smollm3")


def is_supported(config: Any) -> bool:
    return config.model_type in _TYPES and config.hidden_act in ACTIVATIONS


def assemble(build: Builder, source: Any) -> Decoder:
    config, body = source.config, source.model
    activation = ACTIVATIONS[config.hidden_act]
    # A layer knows its own window, but for Mistral's. Llama has none, whatever it declares.
    shared_window = config.sliding_window if config.model_type in ("mistral", "mixtral") else 0

    def feed_forward(build: Builder, mlp: Any) -> Part:
        if not hasattr(mlp, "experts"):
            return Mlp(build, mlp, activation)
        router = Router(build, mlp.gate, mlp.gate.top_k, getattr(mlp.gate, "norm_topk_prob", True))
        return Mixture(router, Experts(build, mlp.experts, activation))

    def describe(build: Builder, layer: Any) -> list[Layer]:
        own = layer.self_attn
        attention = SelfAttention(
            build,
            own,
            build.rotary(body.rotary_emb) if getattr(own, "use_rope", True) else None,
            getattr(own, "sliding_window", shared_window),
            [norm(build, own.q_norm), norm(build, own.k_norm)] if hasattr(own, "q_norm") else (),
        )
        return [
            PreNorm(norm(build, layer.input_layernorm), attention),
            PreNorm(norm(build, layer.post_attention_layernorm), feed_forward(build, layer.mlp)),
        ]

    return Decoder(build, source, describe, norm(build, body.norm))
