"""Finds the causal text model in a checkpoint, which may also hold encoders for images or sound."""

import re
from types import MappingProxyType
from typing import Any

import transformers

from specserve.engine.checkpoint import Checkpoint
from specserve.engine.checkpoint.files import CONFIG, read_json

# From the names in a multimodal checkpoint to those in its text model.
RENAMES = MappingProxyType(
    {
        r"^(?:model\.)?language_model\.lm_head\.": "lm_head.",
        r"^(?:model\.)?language_model\.(?:model\.)?": "model.",
    }
)


def read_config(checkpoint: Checkpoint) -> Any:
    if not read_json(checkpoint.base / CONFIG):
        raise FileNotFoundError(f"it has no {CONFIG}")
    config = transformers.AutoConfig.from_pretrained(checkpoint.base, trust_remote_code=False)
    text = config.get_text_config()
    for each in (config, text):
        vars(each).pop("quantization_config", None)  # `formats` has dealt with it
    if config.is_encoder_decoder:
        raise ValueError(f"it is a {config.model_type} model, which has an encoder")
    looks_ahead = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if looks_ahead or not getattr(text, "is_causal", True):
        raise ValueError("it attends in both directions, so it cannot generate from a cache")
    # An adapter names modules of the whole.
    if text is config or checkpoint.adapter or not _is_causal(text):
        return config
    text.dtype = config.dtype or text.dtype
    text.tie_word_embeddings = any(getattr(c, "tie_word_embeddings", 0) for c in (config, text))
    return text


def model_class(config: Any) -> Any:
    if _is_causal(config):
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise ValueError(f"it is a {config.model_type} model, which does not generate text")


def skeleton(config: Any, dtype: Any) -> Any:
    return model_class(config).from_config(
        config, dtype=dtype, trust_remote_code=False, attn_implementation="eager"
    )


def own_tensors(config: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """Without those of encoders, or of a head that predicts further tokens."""
    own = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}
    if config.get_text_config() is not config or not any("language_model." in n for n in own):
        return own
    own = {n: tensor for n, tensor in own.items() if re.search(r"language_model\.|^lm_head", n)}
    for pattern, replacement in RENAMES.items():
        own = {re.sub(pattern, replacement, name): tensor for name, tensor in own.items()}
    return own


def _is_causal(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
