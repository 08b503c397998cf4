"""Checkpoints that transformers cannot load as they are. A format yields named tensors."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

import torch
from safetensors.torch import load_file

from specserve.engine.checkpoint import Checkpoint
from specserve.engine.checkpoint.files import CONFIG, read_json
from specserve.engine.loader.assembly import Tensors
from specserve.engine.loader.formats import awq, compressed_tensors, fp8, gptq, mxfp4

# By `quant_method`. Each takes the tensors of one module, and replaces those of its weight.
_METHODS = MappingProxyType(
    {
        "awq": awq.convert,
        "compressed-tensors": compressed_tensors.convert,
        "fbgemm_fp8": fp8.convert,
        "fp8": fp8.convert,
        "gptq": gptq.convert,
        "mxfp4": mxfp4.convert,
    }
)
# For rounding activations and the cache, which we leave as they are.
_UNUSED = ("input_scale", "input_scale_ub", "input_zero_point", "k_scale", "v_scale", "kv_scale")
_OLD_NAMES = (  # Mixtral's
    (r"\.block_sparse_moe\.", ".mlp."),
    *(
        (rf"(\.experts\.\d+)\.w{n}\.", rf"\1.{p}_proj.")
        for n, p in enumerate(("gate", "down", "up"), 1)
    ),
)


@contextmanager
def opened(checkpoint: Checkpoint) -> Iterator[tuple[Checkpoint, Tensors | None]]:
    """One whose folder has a config and a tokenizer, and its tensors unless they are ordinary."""
    if checkpoint.gguf:
        from specserve.engine.loader.formats import gguf

        with tempfile.TemporaryDirectory() as folder:
            tensors = gguf.read(checkpoint.gguf, Path(folder))
            yield replace(checkpoint, base=Path(folder)), tensors
    elif settings := read_json(checkpoint.base / CONFIG).get("quantization_config"):
        yield checkpoint, _read_safetensors(checkpoint, settings)
    else:
        yield checkpoint, None


def separate_experts(checkpoint: Checkpoint) -> Tensors | None:
    """The tensors, if each expert is stored apart. transformers would copy them all at once."""
    if checkpoint.adapter or any(file.suffix != ".safetensors" for file in checkpoint.weights):
        return None
    tensors = stored(checkpoint)
    return tensors if any(".experts.0." in name for name in tensors) else None


def stored(checkpoint: Checkpoint) -> Tensors:
    tensors: Tensors = {}
    for file in checkpoint.weights:
        try:
            is_pickle = file.suffix != ".safetensors"
            tensors |= torch.load(file, "cpu", weights_only=True) if is_pickle else load_file(file)
        except Exception as error:
            raise ValueError(f"{file.name} is cut short or damaged: {error}") from None
    for old, new in _OLD_NAMES:
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return tensors


def _read_safetensors(checkpoint: Checkpoint, settings: dict[str, object]) -> Tensors:
    if (method := settings.get("quant_method")) not in _METHODS:
        raise ValueError(f"it is quantised by {method}; supported are {', '.join(_METHODS)}")
    if checkpoint.adapter:
        raise ValueError("an adapter cannot be applied to a quantised checkpoint")
    modules: dict[str, Tensors] = {}
    for name, tensor in stored(checkpoint).items():
        module, _, leaf = name.rpartition(".")
        if leaf not in _UNUSED:
            modules.setdefault(module, {})[leaf] = tensor
    for module, parts in modules.items():
        try:
            _METHODS[str(method)](parts, settings)
        except KeyError as error:
            raise ValueError(f"{module} lacks its {error.args[0]}") from None
    return {f"{m}.{leaf}": t for m, parts in modules.items() for leaf, t in parts.items()}
