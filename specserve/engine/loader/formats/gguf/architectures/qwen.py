"""Qwen, from 2 to 3.5."""

from types import MappingProxyType
from typing import Any

import numpy as np

from specserve.engine.loader.assembly import Tensors
from specserve.engine.loader.formats.gguf.architectures.common import Architecture
from specserve.engine.weights.selecting import select_columns, select_rows, split_rows


class Qwen2(Architecture):
    model_type = "qwen2"


class Qwen3(Architecture):
    model_type = "qwen3"


class Qwen3Moe(Architecture):
    model_type = "qwen3_moe"

    def describe(self) -> dict[str, Any]:
        width = self.stated("expert_feed_forward_length")
        return super().describe() | {"moe_intermediate_size": width, "norm_topk_prob": True}


class Qwen35(Architecture):
    model_type = "qwen3_5_text"
    names = MappingProxyType(
        {**Architecture.names, "post_attention_norm": "post_attention_layernorm"}
        | {"attn_qkv": "linear_attn.in_proj_qkv", "attn_gate": "linear_attn.in_proj_z"}
        | {"ssm_beta": "linear_attn.in_proj_b", "ssm_alpha": "linear_attn.in_proj_a"}
        | {"attn_qkv_gate": "linear_attn.in_proj_qkvz", "ssm_beta_alpha": "linear_attn.in_proj_ba"}
        | {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}
        | {"ssm_conv1d": "linear_attn.conv1d", "ssm_norm": "linear_attn.norm"}
        | {"ssm_out": "linear_attn.out_proj", "ffn_gate_inp_shexp": "mlp.shared_expert_gate"}
        | {f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")}
    )

    def describe(self) -> dict[str, Any]:
        layers, heads = range(self.config["num_hidden_layers"]), self.stated("ssm.time_step_rank")
        is_recurrent = (f"blk.{layer}.ssm_a" in self.stored for layer in layers)
        return self.describe_mlp() | {
            "layer_types": [
                "linear_attention" if yes else "full_attention" for yes in is_recurrent
            ],
            "linear_conv_kernel_dim": self.stated("ssm.conv_kernel"),
            "linear_num_key_heads": self.stated("ssm.group_count"),
            "linear_key_head_dim": self.stated("ssm.state_size"),
            "linear_num_value_heads": heads,
            "linear_value_head_dim": self.stated("ssm.inner_size") // heads,
        }

    def describe_mlp(self) -> dict[str, Any]:
        return super().describe()

    def rope(self, rotated_share: float) -> dict[str, Any]:
        return super().rope(1) | {"partial_rotary_factor": rotated_share}

    def restore(self, tensors: Tensors) -> None:
        for name in [*tensors]:
            if name.endswith("norm.weight") and ".linear_attn." not in name:
                tensors[name] = tensors[name] - 1
            elif name.endswith("shared_expert_gate.weight"):
                tensors[name] = tensors[name].view(1, -1)
            elif name.endswith(".A_log"):
                tensors[name] = (-tensors[name]).log()
                self._restore_recurrent(tensors, name.removesuffix("A_log"))

    def _restore_recurrent(self, tensors: Tensors, path: str) -> None:
        """The file has each key head's first value head, then each one's second, and so on."""
        config = self.config
        key_heads, count = config["linear_num_key_heads"], config["linear_num_value_heads"]
        dim, keys = config["linear_value_head_dim"], 2 * key_heads * config["linear_key_head_dim"]
        for both, parts, at in (("qkvz", ("qkv", "z"), keys + count * dim), ("ba", "ba", count)):
            if (merged := tensors.pop(f"{path}in_proj_{both}.weight", None)) is not None:
                names = (f"{path}in_proj_{part}.weight" for part in parts)
                tensors |= zip(names, split_rows(merged, at), strict=True)

        heads = np.arange(count).reshape(-1, key_heads).T.ravel()
        values = (heads[:, None] * dim + np.arange(dim)).ravel()
        channels = np.concatenate([np.arange(keys), keys + values])
        orders = {"in_proj_qkv.weight": channels, "conv1d.weight": channels}
        orders |= dict.fromkeys(("in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias"), heads)
        for leaf, order in (orders | {"in_proj_z.weight": values}).items():
            tensors[path + leaf] = select_rows(tensors[path + leaf], order)
        tensors[f"{path}conv1d.weight"] = tensors[f"{path}conv1d.weight"][:, None]
        runs = [slice(head * dim, (head + 1) * dim) for head in heads.tolist()]
        tensors[f"{path}out_proj.weight"] = select_columns(tensors[f"{path}out_proj.weight"], runs)


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"

    def describe_mlp(self) -> dict[str, Any]:
        return {
            "num_experts": self.stated("expert_count"),
            "num_experts_per_tok": self.stated("expert_used_count"),
            "moe_intermediate_size": self.stated("expert_feed_forward_length"),
            "shared_expert_intermediate_size": self.stated("expert_shared_feed_forward_length"),
        }
