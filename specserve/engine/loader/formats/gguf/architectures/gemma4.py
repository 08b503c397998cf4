"""Gemma 4's text model. The file states some sizes for each layer, if they differ."""

from types import MappingProxyType
from typing import Any

import numpy as np

from specserve.engine.loader.assembly import Tensors
from specserve.engine.loader.formats.gguf.architectures.common import Architecture

_DIVISORS = "rope_freqs.weight"  # of the full layers' frequencies: 1, or vast where none turns


class Gemma4(Architecture):
    model_type, overflows_float16 = "gemma4_text", True
    names = MappingProxyType(
        {**Architecture.names, _DIVISORS: _DIVISORS, "layer_output_scale.weight": "layer_scalar"}
        | {"post_attention_norm": "post_attention_layernorm"}
        | {"ffn_norm": "pre_feedforward_layernorm", "pre_ffw_norm_2": "pre_feedforward_layernorm_2"}
        | {f"post_ffw_norm{x}": f"post_feedforward_layernorm{x}" for x in ("", "_1", "_2")}
        | {f"ffn_{x}_exps": f"experts.*.{x}_proj" for x in ("gate", "up", "down", "gate_up")}
        | {"ffn_gate_inp": "router.proj", "ffn_gate_inp.scale": "router.scale"}
        | {"ffn_down_exps.scale": "router.per_expert_scale"}
        | {"per_layer_token_embd": "model.embed_tokens_per_layer"}
        | {"per_layer_model_proj": "model.per_layer_model_projection"}
        | {"per_layer_proj_norm": "model.per_layer_projection_norm"}
        | {"inp_gate": "per_layer_input_gate", "proj": "per_layer_projection"}
        | {"post_norm": "post_per_layer_input_norm"}
    )

    def describe(self) -> dict[str, Any]:
        slides = self.stated("attention.sliding_window_pattern")
        widths, kv_heads = (
            np.broadcast_to(self.stated(key), len(slides)).tolist()
            for key in ("feed_forward_length", "attention.head_count_kv")
        )
        sliding, full = slides.index(True), slides.index(False)
        config = {
            "layer_types": ["sliding_attention" if yes else "full_attention" for yes in slides],
            "sliding_window": self.stated("attention.sliding_window"),
            "head_dim": self.stated("attention.key_length_swa"),
            "global_head_dim": self.stated("attention.key_length"),
            "num_key_value_heads": kv_heads[sliding],
            "num_global_key_value_heads": kv_heads[full],
            "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in self.stored,
            "num_kv_shared_layers": self.stated("attention.shared_kv_layers", 0),
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] > widths[0],
            "hidden_size_per_layer_input": self.stated("embedding_length_per_layer_input"),
            "vocab_size_per_layer_input": self.config["vocab_size"],
            "final_logit_softcapping": self.stated("final_logit_softcapping", 0) or None,
        }
        if experts := self.stated("expert_count", 0):
            config |= {"enable_moe_block": True, "num_experts": experts}
            config["top_k_experts"] = self.stated("expert_used_count")
            config["moe_intermediate_size"] = self.stated("expert_feed_forward_length")
        return config

    def rope(self, rotated_share: float) -> dict[str, Any]:
        plain, share = super().rope(rotated_share), np.mean(self.stored[_DIVISORS].data == 1)
        return {
            "sliding_attention": plain | {"rope_theta": self.stated("rope.freq_base_swa")},
            "full_attention": plain | {"rope_type": "proportional", "partial_rotary_factor": share},
        }

    def restore(self, tensors: Tensors) -> None:
        del tensors[_DIVISORS]
