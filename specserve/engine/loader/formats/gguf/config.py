"""A GGUF file's config, in transformers' words.

transformers' own translation drops the scaling of rope, which would give wrong text with no error.
"""

from collections.abc import Mapping
from typing import Any

from gguf import GGMLQuantizationType as Type

ARCHITECTURES = ("llama", "qwen2", "qwen3")  # Mistral's and SmolLM2's files say llama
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

    if stated("expert_count", 0):
        raise ValueError("it is a mixture of experts, which is not supported")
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
    return {
        "model_type": family,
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


def sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return _renamed(metadata, "general.sampling.", _SAMPLING)


def _renamed(metadata: Mapping[str, Any], prefix: str, names: Any) -> dict[str, Any]:
    return {ours: metadata[prefix + its] for its, ours in names if prefix + its in metadata}
