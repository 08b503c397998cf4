"""Checkpoints that transformers cannot load as they are. A format yields named tensors."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from safetensors.torch import load_file

from specserve.engine.checkpoint import Checkpoint
from specserve.engine.checkpoint.files import CONFIG, read_json
from specserve.engine.loader.assembly import Tensors
from specserve.engine.loader.formats import awq, compressed_tensors, fp8, gptq

# By `quant_method`. Each takes the tensors of one module, and replaces those of its weight.
_METHODS = MappingProxyType(
    {
        "awq": awq.convert,
        "compressed-tensors": compressed_tensors.convert,
        "fbgemm_fp8": fp8.convert,
        "fp8": fp8.convert,
        "gptq": gptq.convert,
    }
)
# For rounding activations and the cache, which we leave as they are.
_UNUSED = ("input_scale", "input_scale_ub", "input_zero_point", "k_scale", "v_scale", "kv_scale")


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


def _read_safetensors(checkpoint: Checkpoint, settings: dict[str, object]) -> Tensors:
    if (method := settings.get("quant_method")) not in _METHODS:
        raise ValueError(f"it is quantised by {method}; supported are {', '.join(_METHODS)}")
    if checkpoint.adapter:
        raise ValueError("an adapter cannot be applied to a quantised checkpoint")
    modules: dict[str, Tensors] = {}
    for file in checkpoint.weights:
        try:
            stored = load_file(file)
        except Exception as error:
            raise ValueError(f"{file.name} is cut short, or is not safetensors: {error}") from None
        for name, tensor in stored.items():
            module, _, leaf = name.rpartition(".")
            if leaf not in _UNUSED:
                modules.setdefault(module, {})[leaf] = tensor
    for module, parts in modules.items():
        try:
            _METHODS[str(method)](parts, settings)
        except KeyError as error:
            raise ValueError(f"{module} lacks its {error.args[0]}") from None
    return {f"{m}.{leaf}": t for m, parts in modules.items() for leaf, t in parts.items()}
