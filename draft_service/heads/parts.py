"""Makes the engine's layers from a head's tensors. transformers has no classes for heads."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from draft_service.heads.config import HeadConfig
from specserve.engine.layers.attention import SelfAttention
from specserve.engine.layers.builder import Builder
from specserve.engine.layers.forward import Layer
from specserve.engine.layers.linear import take
from specserve.engine.layers.mlp import ACTIVATIONS, Mlp
from specserve.engine.layers.residual import Norm, PreNorm
from specserve.engine.weights.quantised import GROUP, Quantised
from specserve.engine.weights.rounding import quantise


class Parts:
    def __init__(
        self,
        build: Builder,
        config: HeadConfig,
        tensors: dict[str, Any],
        dtype: torch.dtype,
        bits: int | None,
    ) -> None:
        self.build, self.config, self.tensors = build, config, tensors
        self._dtype, self._bits = dtype, bits
        self.unused = set(tensors)
        self._rotary = build.rotary(LlamaRotaryEmbedding(config.layer))

    def tensor(self, name: str) -> Any:
        if name not in self.tensors:
            raise ValueError(f"it lacks the weight {name}")
        self.unused.discard(name)
        return self.tensors[name]

    def module(self, name: str, is_rounded: bool = True) -> Any:
        """With what `take` and `Builder.table` look for."""
        weight = self.tensor(f"{name}.weight")
        if isinstance(weight, Quantised):
            return SimpleNamespace(quantised=weight)
        module = SimpleNamespace(weight=weight.to(self._dtype, copy=True))
        if f"{name}.bias" in self.tensors:
            module.bias = self.tensor(f"{name}.bias").to(self._dtype)
        if is_rounded and self._bits and weight.shape[1] % GROUP == 0:
            module.quantised = quantise(module.weight, self._bits)
        return module

    def matrix(self, *names: str) -> Any:
        return self.build.matrix(*(take(self.module(name)) for name in names))

    def norm(self, name: str) -> Norm:
        weight: Tensor = self.tensor(f"{name}.weight")
        return Norm(self.build.floats(weight), self.config.layer.rms_norm_eps)

    def window(self, index: int) -> int:
        kinds = getattr(self.config.layer, "layer_types", None)
        is_sliding = kinds and kinds[index] == "sliding_attention"
        return self.config.layer.sliding_window if is_sliding else 0

    def attention(self, index: int, **traits: Any) -> SelfAttention:
        """A token that came with no hidden state has a key that is not finite."""
        config, path = self.config.layer, f"layers.{index}.self_attn"
        module = SimpleNamespace(
            **{f"{name}_proj": self.module(f"{path}.{name}_proj") for name in "qkvo"},
            head_dim=config.head_dim,
            num_key_value_groups=config.num_attention_heads // config.num_key_value_heads,
            scaling=config.head_dim**-0.5,
            layer_idx=index,
        )
        has_norms = f"{path}.q_norm.weight" in self.tensors
        norms = [self.norm(f"{path}.{name}_norm") for name in "qk" if has_norms]
        given = (self._rotary, self.window(index), norms)
        return SelfAttention(self.build, module, *given, skips_blanks=True, **traits)

    def mlp(self, index: int) -> Layer:
        path, names = f"layers.{index}", ("gate_proj", "up_proj", "down_proj")
        module = SimpleNamespace(**{name: self.module(f"{path}.mlp.{name}") for name in names})
        part = Mlp(self.build, module, ACTIVATIONS[self.config.layer.hidden_act])
        return PreNorm(self.norm(f"{path}.post_attention_layernorm"), part)

    def layer(self, index: int, attention: SelfAttention) -> list[Layer]:
        return [PreNorm(self.norm(f"layers.{index}.input_layernorm"), attention), self.mlp(index)]
