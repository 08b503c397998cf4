"""Writes a tiny model with the `gguf` library, laid out as llama.cpp's converter does."""

import json
import re

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from tests.support import gguf_quirks

WIDE = {"hidden_size": 256, "intermediate_size": 512}  # K-quants need whole blocks of 256
# The library cannot write these, so their blocks are random, but for float16 scales at these bytes.
_RANDOM = {Type.Q4_K: (0, 2), Type.Q5_K: (0, 2), Type.Q6_K: (208,), Type.Q3_K: (108,)}
_WHOLE = re.compile(r"mlp\.gate\.|router\.|shared_expert_gate|conv1d")
_SCALES = {
    Type.Q4_K: (2e-4, 15e-4),
    Type.Q5_K: (1e-4, 15e-4),
    Type.Q6_K: (5e-5,),
    Type.Q3_K: (2e-3,),
}
_ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss"}
_ARCHITECTURES |= {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
_ARCHITECTURES |= {"gemma4_text": "gemma4"}


def encode(weight, kind):
    if kind not in _RANDOM:
        return gguf.quantize(weight, kind)
    rng, size = np.random.default_rng(weight.size), gguf.GGML_QUANT_SIZES[kind][1]
    blocks = rng.integers(256, size=(weight.size // 256, size), dtype=np.uint8)
    for at, scale in zip(_RANDOM[kind], _SCALES[kind], strict=True):
        scales = rng.uniform(scale / 2, scale, (len(blocks), 1))
        blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*weight.shape[:-1], -1)


def write(folder, file, kinds, metadata=(), table=Type.Q8_0, edit=None, **options):
    """Returns the model that the file stands for. Matrices take the `kinds` in turn.

    Embeddings take `table` in place of MXFP4. `edit` may change the blocks and kinds, by name.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    config, family = model.config, _ARCHITECTURES.get(kind := model.config.model_type, kind)
    writer = gguf.GGUFWriter(file, family, **options)
    head_dim = next(m.self_attn for m in model.model.layers if hasattr(m, "self_attn")).head_dim
    _describe(writer, config, head_dim)
    quirks = gguf_quirks.BY_FAMILY.get(family, gguf_quirks.Quirks)(writer, model)
    _add_tokenizer(writer, transformers.PreTrainedTokenizerFast.from_pretrained(folder))
    for key, value in dict(metadata).items():
        writer.kv_data[0].pop(key, None)
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    if config.rope_parameters.get("rope_type") == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())

    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    stored = {}
    for index, (name, parameter) in enumerate(_tensors(model)):
        is_matrix = parameter.dim() > 1 and name.endswith("weight") and not _WHOLE.search(name)
        kind = kinds[index % len(kinds)] if is_matrix else Type.F32
        kind = table if kind == Type.MXFP4 and "embed" in name else kind
        kind = Type.Q8_0 if parameter.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind
        order = quirks.order(name)
        data = encode(parameter[order].contiguous().numpy(), kind)
        parameter[order] = torch.from_numpy(gguf.dequantize(data, kind))
        name, data = quirks.change(name, data)
        stored[names.get_name(name, (".weight", ".bias")) or name] = (data, kind)
    for name, (data, kind) in (edit(stored) if edit else stored).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


def _tensors(model):
    """Views, named as the library knows them. Each projection has a tensor for all experts."""
    is_turned = model.config.model_type == "gpt_oss"
    for name, weight in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        if not path.endswith("experts"):
            yield name + ".weight" * (leaf == "sinks"), weight
            continue
        kind = "bias" if leaf.endswith("bias") else "weight"
        weight = weight.mT if is_turned and kind == "weight" else weight
        parts = {"down": weight}
        if leaf.startswith("gate_up"):
            halves = (weight[:, ::2], weight[:, 1::2]) if is_turned else weight.chunk(2, 1)
            parts = dict(zip(("gate", "up"), halves, strict=True))
        yield from ((f"{path}.{own}_proj.{kind}", part) for own, part in parts.items())


def _describe(writer, config, head_dim):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", 0))
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.model_type == "gemma4_text":  # its other sizes differ by layer
        return
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    if experts := getattr(config, "num_local_experts", 0) or getattr(config, "num_experts", 0):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(getattr(config, "moe_intermediate_size", 0))
    writer.add_rope_freq_base((rope := config.rope_parameters)["rope_theta"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _add_tokenizer(writer, tokenizer):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    kinds = (gguf.TokenType.NORMAL, gguf.TokenType.CONTROL)
    writer.add_token_types([kinds[token in tokenizer.all_special_tokens] for token in tokens])
    writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)
