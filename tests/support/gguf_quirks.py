"""What llama.cpp's converter does for one family. Making one writes its metadata."""

import numpy as np
import torch


class Quirks:
    def __init__(self, writer, model):
        pass

    def order(self, name):
        """An index that arranges a tensor as it is before quantising."""
        return ...

    def change(self, name, data):
        """After quantising."""
        return name, data


class Llama(Quirks):
    def __init__(self, writer, model):
        self.head_dim = model.model.layers[0].self_attn.head_dim

    def change(self, name, data):
        if "q_proj" in name or "k_proj" in name:
            halves = data.reshape(-1, 2, self.head_dim // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        return name, data


class GptOss(Quirks):
    def __init__(self, writer, model):
        writer.add_sliding_window(model.config.sliding_window)


class Qwen35(Quirks):
    def __init__(self, writer, model):
        self.config = config = model.config
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_rope_dimension_count(config.head_dim // 4)
        if width := getattr(config, "shared_expert_intermediate_size", 0):
            writer.add_expert_shared_feed_forward_length(width)

    def order(self, name):
        config, part = self.config, name.partition("linear_attn.")[2].removesuffix(".weight")
        groups, count = config.linear_num_key_heads, config.linear_num_value_heads
        heads = [
            group * count // groups + i for i in range(count // groups) for group in range(groups)
        ]
        values = torch.arange(count * config.linear_value_head_dim).view(count, -1)[heads].flatten()
        keys = 2 * groups * config.linear_key_head_dim
        orders = dict.fromkeys(
            ("in_proj_qkv", "conv1d"), torch.cat([torch.arange(keys), keys + values])
        )
        orders |= dict.fromkeys(("in_proj_a", "in_proj_b", "A_log", "dt_bias"), heads)
        return (orders | {"in_proj_z": values, "out_proj": (..., values)}).get(part, ...)

    def change(self, name, data):
        if name.endswith("A_log"):
            data = -np.exp(data)
        elif "conv1d" in name or "shared_expert_gate" in name:
            data = data.squeeze()
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            data = data + 1
        return name.replace("dt_bias", "dt_proj.bias"), data


class Gemma4(Quirks):
    def __init__(self, writer, model):
        config, layers = model.config, model.model.layers
        attentions = [layer.self_attn for layer in layers]
        writer.add_sliding_window_pattern([each.is_sliding for each in attentions])
        writer.add_sliding_window(config.sliding_window)
        writer.add_key_length(full_dim := attentions[-1].head_dim)
        writer.add_key_length_swa(attentions[0].head_dim)
        groups = (each.num_key_value_groups for each in attentions)
        writer.add_head_count_kv([config.num_attention_heads // size for size in groups])
        writer.add_shared_kv_layers(config.num_kv_shared_layers)
        writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input)
        writer.add_rope_freq_base(config.rope_parameters["full_attention"]["rope_theta"])
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
        turns = np.arange(full_dim // 2) < full_dim // 8
        writer.add_tensor("rope_freqs.weight", np.where(turns, 1, 1e30).astype(np.float32))
        for index, layer in enumerate(layers):
            writer.add_tensor(f"blk.{index}.layer_output_scale.weight", layer.layer_scalar.numpy())
        if config.use_double_wide_mlp:
            writer.add_feed_forward_length([layer.mlp.up_proj.out_features for layer in layers])
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)
        if config.enable_moe_block:
            writer.add_expert_count(config.num_experts)
            writer.add_expert_used_count(config.top_k_experts)
            writer.add_expert_feed_forward_length(config.moe_intermediate_size)

    def change(self, name, data):
        block = name.replace("model.layers", "blk")
        if name.endswith("router.scale"):
            return block.replace("router", "ffn_gate_inp"), data
        if name.endswith("per_expert_scale"):
            return block.replace("router.per_expert_", "ffn_down_exps."), data
        if ".experts." in name:
            return block.replace("experts.", "ffn_").replace("_proj", "_exps"), data
        return name, data


BY_FAMILY = {"llama": Llama, "gpt-oss": GptOss, "gemma4": Gemma4}
BY_FAMILY |= {"qwen35": Qwen35, "qwen35moe": Qwen35}
