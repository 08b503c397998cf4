"""The Llama family as a few ops a layer. transformers' own Python would cost more than a draft."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specserve.engine.kernels.ops import Attention, Ops
from specserve.engine.kernels.step import TOKEN, Step
from specserve.engine.layers.linear import device_of, project, take_ends, take_matrix

FAMILY = frozenset({"llama", "ministral", "mistral", "qwen2", "qwen3"})


def is_supported(config: Any) -> bool:
    if config.model_type not in FAMILY or config.hidden_act != "silu":
        return False
    return bool(config.rope_parameters.get("partial_rotary_factor", 1) == 1)


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Any
    attention: Attention
    output: Any
    mlp_norm: Tensor
    gate_up: Any
    down: Any


class Buffers(NamedTuple):
    """The activations of a pass, on one device."""

    entering: Tensor  # the hidden state that the previous device left
    hidden: Tensor
    normed: Tensor
    qkv: Tensor
    mixed: Tensor
    gate_up: Tensor
    gated: Tensor


class Llama:
    def __init__(
        self, source: Any, ops: Ops, context_length: int, progress: Callable[..., Any]
    ) -> None:
        config, body = source.config, source.model
        self._ops, self._eps = ops, config.rms_norm_eps
        dtype = ops.activation_dtype(source.dtype)
        self._embeddings, self._head = take_ends(ops, body.embed_tokens, source.lm_head)
        self._norm = _vector(body.norm).to(ops.device)
        rotary = _rotary_table(body.rotary_emb, context_length)
        devices = [device_of(layer) for layer in body.layers]
        tables = {device: rotary.to(device) for device in {ops.device, *devices}}
        self._layers = [
            _take_layer(layer, config, device, tables[device], ops)
            for layer, device in zip(progress(body.layers), devices, strict=True)
        ]
        self.attention = [layer.attention for layer in self._layers]

        spec, hidden, inner = self.attention[0], config.hidden_size, config.intermediate_size
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        widths = (hidden, hidden, hidden, queries + 2 * keys, queries, 2 * inner, inner)
        self._buffers = {
            device: [torch.zeros((ops.max_rows, w), dtype=dtype, device=device) for w in widths]
            for device in tables
        }

    def prepare(
        self, steps: Mapping[torch.device, Step], cache: Any, logits: Tensor
    ) -> Callable[[], None]:
        """One recording for each run of layers on a device. With one device, that is the pass."""
        first = self._ops.device
        stages = [(d, [*run]) for d, run in groupby(self._layers, lambda x: x.attention.device)]
        stages = [(first, [])] * (stages[0][0] != first) + stages
        stages += [(first, [])] * (stages[-1][0] != first)
        replays: list[Callable[[], object]] = []
        previous: Buffers | None = None
        for index, (device, layers) in enumerate(stages):
            step = steps[device]
            buffers = Buffers(*(buffer[: len(step.rows)] for buffer in self._buffers[device]))
            if previous:
                replays.append(partial(buffers.entering.copy_, previous.hidden))
            wanted = logits if index == len(stages) - 1 else logits[:0]
            forward = partial(self._forward, layers, index == 0, buffers, step, cache, wanted)
            replays.append(self._ops.capture(forward, device))
            previous = buffers

        def run() -> None:
            for replay in replays:
                replay()

        return run

    def _forward(
        self,
        layers: list[Layer],
        is_first: bool,
        buffers: Buffers,
        step: Step,
        cache: Any,
        logits: Tensor,
    ) -> None:
        ops, eps = self._ops, self._eps
        entering, hidden, normed, qkv, mixed, gate_up, gated = buffers
        if is_first:
            ops.gather(self._embeddings, step.rows[:, TOKEN], out=hidden)
        else:
            hidden.copy_(entering)
        for layer in layers:
            ops.rms_norm(hidden, layer.attention_norm, eps, out=normed)
            project(ops, normed, layer.qkv, out=qkv)
            ops.attention(qkv, layer.attention, cache, step, out=mixed)
            project(ops, mixed, layer.output, out=hidden, add=True)
            ops.rms_norm(hidden, layer.mlp_norm, eps, out=normed)
            project(ops, normed, layer.gate_up, out=gate_up)
            ops.swiglu(gate_up, out=gated)
            project(ops, gated, layer.down, out=hidden, add=True)
        if count := len(logits):
            ops.gather(hidden, step.outputs, out=normed[:count])
            ops.rms_norm(normed[:count], self._norm, eps, out=hidden[:count])
            project(ops, hidden[:count], self._head, out=logits)


def _vector(norm: Any) -> Tensor:
    weight: Tensor = norm.weight.data.to(torch.float32, copy=True)
    return weight


def _rotary_table(rotary: Any, length: int) -> Tensor:
    """transformers works out the angles, so every kind of rope scaling comes along."""
    device = rotary.inv_freq.device
    positions = torch.arange(length, device=device)[None]
    cosines, sines = rotary(torch.empty(0, device=device), positions)
    half = cosines.shape[-1] // 2
    return torch.cat([cosines[0, :, :half], sines[0, :, :half]], dim=1)


def _take_layer(layer: Any, config: Any, device: torch.device, rotary: Tensor, ops: Ops) -> Layer:
    attention, mlp = layer.self_attn, layer.mlp
    # A layer knows its own window, but for Mistral's. Llama has none, whatever it declares.
    shared = config.sliding_window if config.model_type == "mistral" else 0
    window = getattr(attention, "sliding_window", shared)
    head_norms = None
    if hasattr(attention, "q_norm"):
        head_norms = torch.stack([_vector(attention.q_norm), _vector(attention.k_norm)])
    return Layer(
        attention_norm=_vector(layer.input_layernorm),
        qkv=take_matrix(ops, attention.q_proj, attention.k_proj, attention.v_proj),
        attention=Attention(
            layer=attention.layer_idx,
            device=device,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=attention.head_dim,
            scale=attention.scaling,
            window=window or 0,
            rotary=rotary,
            head_norms=head_norms,
            eps=config.rms_norm_eps,
        ),
        output=take_matrix(ops, attention.o_proj),
        mlp_norm=_vector(layer.post_attention_layernorm),
        gate_up=take_matrix(ops, mlp.gate_proj, mlp.up_proj),
        down=take_matrix(ops, mlp.down_proj),
    )
