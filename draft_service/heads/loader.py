"""Loads a head. Its target lends it a tokenizer, and any embeddings or output layer it lacks."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from draft_service.heads.config import HeadConfig, read_config
from draft_service.heads.network import Head
from draft_service.heads.parts import Parts
from specserve import v1
from specserve.engine import checkpoint
from specserve.engine.checkpoint import Checkpoint
from specserve.engine.checkpoint.files import CONFIG, read_json
from specserve.engine.kernels.ops import Ops
from specserve.engine.layers.builder import Builder
from specserve.engine.loader import LoadedModel, formats, read_text_side, text_model
from specserve.engine.loader.context import context_length
from specserve.engine.models import Model
from specserve.engine.parallel.ranks import ALONE
from specserve.engine.settings import QUANTIZATIONS, ModelSettings
from specserve.protocol.limits import MAX_HIDDEN_LAYERS

_SPARE = r"t2d|d2t|verifier_.*|.*inv_freq"  # for training


def load_head(
    network: Callable[[Parts], Head], settings: ModelSettings, ops: Ops, own: Checkpoint
) -> tuple[LoadedModel, Head, v1.ModelInfoResponse]:
    """The last has what its Info adds to a model's."""
    config = read_config(read_json(own.base / CONFIG))
    if not (name := settings.target or config.target):
        raise ValueError("it is a head, and does not name its target: give --target")
    found = checkpoint.find(replace(settings, model=name, revision=settings.target_revision))
    tensors = {re.sub(r"^midlayer\.", "layers.0.", n): t for n, t in formats.stored(own).items()}
    with formats.opened(found.result()) as (target, packed):
        shape = text_model.read_config(target).get_text_config()
        layers = _check_fit(config, tensors, name, shape)
        if not tensors.keys() >= {"embed_tokens.weight", "lm_head.weight"}:
            tensors = _ends(packed or formats.stored(target)) | tensors
        width, length = shape.vocab_size, context_length(shape, None)
        exported, size, ends, grammars = read_text_side(target, width)

    stated = tensors["fc.weight"].dtype
    dtype = stated if settings.dtype == "auto" else getattr(torch, settings.dtype)
    build = Builder(ops, ALONE, ops.device, ops.activation_dtype(dtype), length, progress=iter)
    bits = QUANTIZATIONS.get(settings.quantization or "", ops.draft_bits)
    head = network(parts := Parts(build, config, tensors, dtype, bits))
    if unused := sorted(each for each in parts.unused if not re.fullmatch(_SPARE, each)):
        raise ValueError(f"it has a weight that {config.kind} heads lack, {unused[0]}")

    loaded = LoadedModel(
        name=settings.model,
        model=Model(head, ALONE, build.attention, [], dtype, width, length, is_draft=True),
        fingerprint=config.kind,
        usable_vocab_size=size,
        eos_tokens=ends,
        default_sampling=v1.Sampling(),
        tokenizer=exported,
        grammars=grammars,
    )
    sizes = {"hidden_size": shape.hidden_size, "layer_count": shape.num_hidden_layers}
    return loaded, head, v1.ModelInfoResponse(hidden_layers=layers, **sizes)


def _check_fit(config: HeadConfig, tensors: dict[str, Any], name: str, target: Any) -> list[int]:
    """Returns the layers that it reads. A fine-tuned copy of its own target fits too."""
    count = target.num_hidden_layers
    layers = config.hidden_layers(count)
    if "fc.weight" not in tensors:
        raise ValueError("it lacks the weight fc.weight")
    if len(layers) > MAX_HIDDEN_LAYERS:
        raise ValueError(f"it reads {len(layers)} layers; the limit is {MAX_HIDDEN_LAYERS}")
    width = tensors["fc.weight"].shape[1] // len(layers)
    table = config.layer.hidden_size if "embed_tokens.weight" not in tensors else width
    for what, ours, theirs in (
        ("a hidden size of", width, target.hidden_size),
        ("embeddings of size", table, target.hidden_size),
        ("a vocabulary of", config.layer.vocab_size, target.vocab_size),
        ("a depth of", config.options.get("num_target_layers", count), count),
    ):
        if ours != theirs:
            raise ValueError(f"it was made for a target with {what} {ours}; {name} has {theirs}")
    if not 0 <= min(layers) <= max(layers) < count:
        raise ValueError(f"it reads the inputs of layers {layers}; {name} has 0 to {count - 1}")
    return layers


def _ends(tensors: dict[str, Any]) -> dict[str, Any]:
    def find(module: str) -> Any:
        names = [name for name in tensors if re.fullmatch(rf"(.*\.)?{module}\.weight", name)]
        return tensors[min(names, key=lambda name: name.startswith("mtp"))] if names else None

    if (table := find("embed_tokens")) is None:
        raise ValueError("its target has no embed_tokens")
    head = find("lm_head")
    return {"embed_tokens.weight": table, "lm_head.weight": table if head is None else head}
