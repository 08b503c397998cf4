"""What all families share: a config in transformers' words, and the names of their tensors.

transformers' own translation drops the scaling of rope, which would give wrong text with no error.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from gguf import GGMLQuantizationType as Type

from specserve.engine.loader.assembly import Tensors

_YARN = (
    *(("original_context_length", "original_max_position_embeddings"), ("factor", "factor")),
    *(("yarn_beta_fast", "beta_fast"), ("yarn_beta_slow", "beta_slow")),
    *(("yarn_attn_factor", "attention_factor"), ("yarn_truncate", "truncate")),
)


class Architecture:
    model_type: str
    overflows_float16 = False
    # For a module, or for one tensor with its suffix. A * stands for each expert's number.
    names: Mapping[str, str] = MappingProxyType(
        {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
        | {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
        | {f"attn_{x}": f"self_attn.{x[0]}_proj" for x in ("q", "k", "v", "output")}
        | {f"attn_{x}_norm": f"self_attn.{x}_norm" for x in ("q", "k")}
        | {f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}
        | {f"ffn_{x}_exps": f"mlp.experts.*.{x}_proj" for x in ("gate", "up", "down", "gate_up")}
        | {"ffn_gate_inp": "mlp.gate"}
    )

    def __init__(self, metadata: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
        self._metadata, self._prefix = metadata, f"{metadata['general.architecture']}."
        self.stored = stored  # the `gguf` library's tensors, by name
        hidden, heads = self.stated("embedding_length"), self.stated("attention.head_count")
        head_dim = self.stated("attention.key_length", hidden // heads)
        self.config: dict[str, Any] = {
            "model_type": self.model_type,
            "dtype": self._dtype(),
            "vocab_size": len(metadata["tokenizer.ggml.tokens"]),
            "hidden_size": hidden,
            # Any further blocks predict later tokens.
            "num_hidden_layers": self.stated("block_count")
            - self.stated("nextn_predict_layers", 0),
            "num_attention_heads": heads,
            "num_key_value_heads": self.stated("attention.head_count_kv", heads),
            "head_dim": head_dim,
            "max_position_embeddings": self.stated("context_length"),
            "rms_norm_eps": self.stated("attention.layer_norm_rms_epsilon"),
            "rope_parameters": self.rope(self.stated("rope.dimension_count", head_dim) / head_dim),
            "attention_bias": "blk.0.attn_output.bias" in stored,
            "mlp_bias": "blk.0.ffn_up.bias" in stored,
            "tie_word_embeddings": "output.weight" not in stored,
            "bos_token_id": None,
            "eos_token_id": None,
        }
        self.config |= self.describe()

    def describe(self) -> dict[str, Any]:
        """The family's own part of the config."""
        config = {"intermediate_size": self.stated("feed_forward_length")}
        if experts := self.stated("expert_count", 0):
            config["num_local_experts"] = experts
            config["num_experts_per_tok"] = self.stated("expert_used_count")
        return config

    def restore(self, tensors: Tensors) -> None:
        """Undo what llama.cpp's converter did to the values. They have their `names` by now."""

    def rope(self, rotated_share: float) -> dict[str, Any]:
        if rotated_share != 1:
            raise ValueError("it rotates only a part of each head, which its family does not")
        kind = self.stated("rope.scaling.type", "none").replace("none", "default")
        if kind not in ("default", "linear", "yarn"):
            raise ValueError(f"its rope scaling is {kind}, which is not supported")
        rope = {"rope_type": kind, "rope_theta": self.stated("rope.freq_base", 10_000.0)}
        if kind != "default":
            rope |= renamed(self._metadata, f"{self._prefix}rope.scaling.", _YARN)
        return rope

    def stated(self, key: str, default: Any = None) -> Any:
        name = self._prefix + key
        return self._metadata[name] if default is None else self._metadata.get(name, default)

    def _dtype(self) -> str:
        kinds = {tensor.tensor_type for tensor in self.stored.values()}
        if len(kinds) == 1 and Type.BF16 not in kinds:
            return "float32"
        is_wide = Type.BF16 in kinds or (self.overflows_float16 and Type.F16 not in kinds)
        return "bfloat16" if is_wide else "float16"


def renamed(metadata: Mapping[str, Any], prefix: str, names: Any) -> dict[str, Any]:
    return {ours: metadata[prefix + its] for its, ours in names if prefix + its in metadata}
