"""Applies a PEFT adapter to a transformers model."""

from pathlib import Path
from typing import Any

import peft
from peft.tuners import lora

from specserve.engine.layers.linear import LowRank


def apply_adapter(source: Any, folder: Path) -> Any:
    """LoRA's factors stay apart from their weights: in 16 bits, merging rounds much of them away.

    Whatever else the adapter changes is merged.
    """
    config = peft.PeftConfig.from_pretrained(str(folder), inference_mode=True)
    if config.is_prompt_learning:
        raise ValueError("its adapter adds virtual tokens, which are not supported")
    adapted = peft.PeftModel(source, config)
    report = adapted.load_adapter(str(folder), adapted.active_adapter, torch_device="cpu")
    if unmatched := sorted([*report.missing_keys, *report.unexpected_keys]):  # peft only warns
        raise ValueError(f"its adapter does not fit the model, as at {unmatched[0]}")
    head = source.get_output_embeddings()
    head = head.get_base_layer() if hasattr(head, "get_base_layer") else head
    if hasattr(head, "weight") and any(isinstance(m, lora.Embedding) for m in source.modules()):
        head.weight = type(head.weight)(head.weight.data.clone())  # a merge must not reach its twin
    for name, module in list(source.named_modules()):
        if isinstance(module, lora.Linear) and _is_plain(module):
            (key,), layer = module.active_adapters, module.get_base_layer()
            down, up = module.lora_A[key].weight.data, module.lora_B[key].weight.data
            layer.low_rank = LowRank(down, up * module.scaling[key])
            source.set_submodule(name, layer)
    return adapted.merge_and_unload()


def _is_plain(module: Any) -> bool:
    return not module.lora_variant and not any(module.lora_bias.values())
