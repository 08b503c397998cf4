"""A GGUF file's config, in transformers' words.

transformers' own translation drops the scaling of rope, which would give wrong text with no error.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from gguf import GGMLQuantizationType as Type

# Each one's model type. Mistral's, Mixtral's and SmolLM2's files say llama.
ARCHITECTURES = MappingProxyType(
    {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
    | {"qwen3moe": "qwen3_moe", "gpt-oss": "gpt_oss"}
)
_SAMPLING = (
    *(("temp", "temperature"), ("top_k", "top_k"), ("top_p", "top_p"), ("min_p", "min_p")),
    ("penalty_repeat", "repetition_penalty"),
)
_YARN = (
    *(("original_context_length", "original_max_position_embeddings"), ("factor", "factor")),
    *(("yarn_beta_fast", "beta_fast"), ("yarn_beta_slow", "beta_slow")),
    *(("yarn_attn_factor", "attention_factor"), ("yarn_truncate", "truncate")),
)


def describe(metadata: Mapping[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
    if (family := metadata["general.architecture"]) not in ARCHITECTURES:
        raise ValueError(f"it is a {family} model; from GGUF, {', '.join(ARCHITECTURES)} load")

    def stated(key: str, default: Any = None) -> Any:
        name = f"{family}.{key}"
        return metadata[name] if default is None else metadata.get(name, default)

    hidden, heads = stated("embedding_length"), stated("attention.head_count")
    head_dim = stated("attention.key_length", hidden // heads)
    if stated("rope.dimension_count", head_dim) != head_dim:
        raise ValueError("it rotates only a part of each head, which is not supported from GGUF")
    rope = {"rope_type": stated("rope.scaling.type", "none").replace("none", "default")}
    if rope["rope_type"] not in ("default", "linear", "yarn"):
        raise ValueError(f"its rope scaling is {rope['rope_type']}, which is not supported")
    if rope["rope_type"] != "default":
        rope |= _renamed(metadata, f"{family}.rope.scaling.", _YARN)
    kinds = {tensor.tensor_type for tensor in tensors.values()}
    config = {
        "model_type": ARCHITECTURES[family],
        "dtype": "bfloat16" if Type.BF16 in kinds else "float16" if len(kinds) > 1 else "float32",
        "vocab_size": len(metadata["tokenizer.ggml.tokens"]),
        "hidden_size": hidden,
        "intermediate_size": stated("feed_forward_length"),
        "num_hidden_layers": stated("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": stated("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": stated("context_length"),
        "rms_norm_eps": stated("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope | {"rope_theta": stated("rope.freq_base", 10_000.0)},
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "tie_word_embeddings": "output.weight" not in tensors,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if experts := stated("expert_count", 0):
        config |= {"num_local_experts": experts, "num_experts_per_tok": stated("expert_used_count")}
        if family == "llama":
            config["model_type"] = "mixtral"
        elif family == "qwen3moe":
            config["moe_intermediate_size"] = stated("expert_feed_forward_length")
            config["norm_topk_prob"] = True
    if family == "gpt-oss":
        config["sliding_window"] = stated("attention.sliding_window")
        config["rope_parameters"].setdefault("truncate", False)
        if config["dtype"] == "float16" and Type.F16 not in kinds:
            config["dtype"] = "bfloat16"  # its activations pass float16's range
    return config


def sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return _renamed(metadata, "general.sampling.", _SAMPLING)


def _renamed(metadata: Mapping[str, Any], prefix: str, names: Any) -> dict[str, Any]:
    return {ours: metadata[prefix + its] for its, ours in names if prefix + its in metadata}
