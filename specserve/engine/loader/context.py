"""How many tokens a model can take."""

from typing import Any

_IF_UNSTATED = 2048  # Bloom states none; this is what it was trained on


def context_length(config: Any, max_model_len: int | None) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention") or rope  # Gemma 3 has settings for each kind of layer
    stated = getattr(config, "max_position_embeddings", None)
    if rope.get("rope_type") == "longrope":  # past this, the angles of cached keys would change
        stated = rope["original_max_position_embeddings"]
    if rope.get("rope_type") == "yarn" and rope.get("factor"):  # Qwen's recipe leaves `stated` be
        stated = max(stated or 0, int(rope["factor"] * rope["original_max_position_embeddings"]))
    if stated and max_model_len and max_model_len > stated:
        raise ValueError(f"--max-model-len is {max_model_len}, and the model allows {stated}")
    return max_model_len or stated or _IF_UNSTATED
