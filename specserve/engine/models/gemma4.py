"""Gemma 4's text model. Each size has some of: shared keys, per-layer inputs, and experts."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from specserve.engine.kernels.specs import GELU
from specserve.engine.kernels.step import TOKEN
from specserve.engine.layers.attention import SelfAttention
from specserve.engine.layers.builder import Builder
from specserve.engine.layers.experts import Experts, Router
from specserve.engine.layers.forward import Forward, Layer, Part
from specserve.engine.layers.linear import project, take
from specserve.engine.layers.mlp import Mlp
from specserve.engine.layers.residual import Norm, Sandwich, norm
from specserve.engine.models.decoder import Decoder


def is_supported(config: Any) -> bool:
    is_gemma = config.model_type in ("gemma4_text", "gemma4_unified_text")
    return is_gemma and config.hidden_activation == "gelu_pytorch_tanh"


def assemble(first: Builder, source: Any) -> Decoder:
    config, body = source.config, source.model
    inputs = _Inputs(first, body) if getattr(config, "hidden_size_per_layer_input", 0) else None
    latest: dict[str, SelfAttention] = {}  # of each kind, that has keys of its own

    def attention(build: Builder, own: Any) -> SelfAttention:
        given = (build, own, build.rotary(body.rotary_emb, own.layer_type), own.sliding_window)
        norms = [norm(build, own.q_norm)]
        if own.is_kv_shared_layer:
            return SelfAttention(*given, norms, shares=latest[own.layer_type])
        plain = Norm(torch.ones_like(norms[0].weight), config.rms_norm_eps)
        latest[own.layer_type] = SelfAttention(*given, [*norms, norm(build, own.k_norm), plain])
        return latest[own.layer_type]

    def describe(build: Builder, layer: Any) -> list[Layer]:
        if build.device != first.device and (inputs or layer.self_attn.is_kv_shared_layer):
            raise ValueError("its layers must be on one GPU; use --tensor-parallel-size")
        before, after = layer.input_layernorm, layer.post_attention_layernorm
        mixer = attention(build, layer.self_attn)
        parts: list[Layer] = [Sandwich(norm(build, before), mixer, norm(build, after))]
        before, after = layer.pre_feedforward_layernorm, layer.post_feedforward_layernorm
        mlp = Sandwich(norm(build, before), Mlp(build, layer.mlp, GELU), norm(build, after))
        parts.append(_WithExperts(build, layer, mlp) if hasattr(layer, "experts") else mlp)
        if inputs:
            parts.append(inputs.layer(build, layer))
        parts.append(_scaling(float(layer.layer_scalar)))
        return parts

    entry: list[Layer] = [_scaling(_scale_of(body.embed_tokens)), *([inputs] if inputs else [])]
    last, cap = norm(first, body.norm), config.final_logit_softcapping
    shared = sum(layer.self_attn.is_kv_shared_layer for layer in body.layers)
    return Decoder(first, source, describe, last, entry, cap, shared)


def _scale_of(embedding: Any) -> float:
    """transformers rounds it to the weights' type, as the model was trained."""
    return float(embedding.embed_scale.to(embedding.weight.dtype))


def _scaling(factor: float) -> Layer:
    return lambda f, hidden: f.ops.scale(hidden, factor)


class _Inputs:
    """Each layer gets a narrow input of its own, from a second table and from the embedding."""

    def __init__(self, build: Builder, body: Any) -> None:
        self._width, table = body.hidden_size_per_layer_input, body.embed_tokens_per_layer
        self._total, share = table.embedding_dim, body.per_layer_input_scale
        self._scale, self._table = _scale_of(table) * share, build.table(table)
        self._matrix = build.matrix(take(body.per_layer_model_projection))
        weight, eps = norm(build, body.per_layer_projection_norm)
        self._norm = Norm(weight * share, eps / body.per_layer_model_projection_scale**2)

    def __call__(self, f: Forward, hidden: Tensor) -> None:
        f.ops.gather(self._table, f.step.rows[:, TOKEN], out := f.buffer("inputs", self._total))
        f.ops.scale(out, self._scale)
        projected = f.project(hidden, self._matrix, "projected", self._total).view(-1, self._width)
        f.ops.rms_norm(projected, *self._norm, out.view(-1, self._width), add=True)

    def layer(self, build: Builder, layer: Any) -> Layer:
        """Every rank does all of it, since it is too small to be worth adding up."""
        gate = build.matrix(take(layer.per_layer_input_gate))
        output = build.matrix(take(layer.per_layer_projection))
        after, width = norm(build, layer.post_per_layer_input_norm), self._width
        start = layer.layer_idx * width

        def run(f: Forward, hidden: Tensor) -> None:
            own, gated = f.earlier("inputs", self._total)[:, start:], f.buffer("gated", width)
            f.ops.gated(f.project(hidden, gate, "gate", width), own, GELU, gated)
            project(f.ops, gated, output, branch := f.buffer("branch", hidden.shape[1]))
            f.ops.rms_norm(branch, *after, hidden, add=True)

        return run


class _WithExperts:
    """The MLP and the experts side by side, each between norms of its own."""

    def __init__(self, build: Builder, layer: Any, mlp: Sandwich) -> None:
        router, self._after = layer.router, mlp.after
        self._mlp = replace(mlp, after=norm(build, layer.post_feedforward_layernorm_1))
        self._for_router = Norm(build.floats(router.scale) * router.scalar_root_size, router.eps)
        scales = build.floats(router.per_expert_scale)
        self._router = Router(build, router.proj, layer.config.top_k_experts, scales=scales)
        self._experts = Experts(build, layer.experts, GELU)
        self._before = norm(build, layer.pre_feedforward_layernorm_2)
        part: Part = self._choose_and_run
        self._mixture = Sandwich(None, part, norm(build, layer.post_feedforward_layernorm_2))

    def __call__(self, f: Forward, hidden: Tensor) -> None:
        self._mlp(f, hidden, both := f.buffer("both", hidden.shape[1]), add=False)
        self._mixture(f, hidden, both)
        f.ops.rms_norm(both, *self._after, hidden, add=True)

    def _choose_and_run(self, f: Forward, x: Tensor, out: Tensor, add: bool) -> None:
        chosen, weights = self._router(f, self._for_router.of(f, x))
        self._experts(f, self._before.of(f, x), chosen, weights, out, add)
