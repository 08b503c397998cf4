"""Reads a head's config.json, as speculators, SpecForge or the papers' authors write it."""

from dataclasses import dataclass
from typing import Any

import transformers

EAGLE3, DFLASH = "eagle3", "dflash"


@dataclass(frozen=True)
class HeadConfig:
    kind: str
    layer: Any  # a transformers config of its own decoder layers
    options: dict[str, Any]  # all the settings, from wherever they stand

    @property
    def target(self) -> str | None:
        verifier = (self.options.get("speculators_config") or {}).get("verifier") or {}
        return verifier.get("name_or_path")

    def hidden_layers(self, count: int) -> list[int]:
        """Those of a target's `count` layers whose inputs it reads."""
        options = self.options
        if outputs := options.get("target_layer_ids"):
            return [layer + 1 for layer in outputs]
        stated = (options.get(f"{p}aux_hidden_state_layer_ids") for p in ("eagle_", ""))
        if not (layers := next(filter(None, stated), None)) and self.kind == DFLASH:
            raise ValueError("its config does not say which layers it reads")
        return layers or [2, count // 2, count - 3]


def kind_of(stated: dict[str, Any]) -> str | None:
    """None for a model that is no head."""
    if kind := stated.get("speculators_model_type"):
        return str(kind)
    if "dflash_config" in stated or "DFlashDraftModel" in (stated.get("architectures") or ()):
        return DFLASH
    return EAGLE3 if "draft_vocab_size" in stated else None


def read_config(stated: dict[str, Any]) -> HeadConfig:
    options = stated | (stated.get("eagle_config") or {}) | (stated.get("dflash_config") or {})
    own = dict(stated.get("transformer_layer_config") or stated)
    if (family := own.pop("model_type", "qwen3")) not in ("llama", "qwen3"):
        raise ValueError(f"its layers are of {family}; a head's must be of llama or qwen3")
    return HeadConfig(
        str(kind_of(stated)), transformers.AutoConfig.for_model(family, **own), options
    )
