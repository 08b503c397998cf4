"""GGUF, as llama.cpp writes it. Its metadata becomes the files that a model's folder would have."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf

from specserve.engine.checkpoint.files import CONFIG
from specserve.engine.loader.assembly import Tensors
from specserve.engine.loader.formats.gguf import tensors, tokenizer
from specserve.engine.loader.formats.gguf.architectures import ARCHITECTURES
from specserve.engine.loader.formats.gguf.architectures.common import renamed

_SAMPLING = (
    *(("temp", "temperature"), ("top_k", "top_k"), ("top_p", "top_p"), ("min_p", "min_p")),
    ("penalty_repeat", "repetition_penalty"),
)


def read(files: Sequence[Path], folder: Path) -> Tensors:
    readers = [*map(_open, files)]
    metadata = _Required({name: field.contents() for name, field in readers[0].fields.items()})
    if (count := metadata.get("split.count") or 1) != len(files):
        raise ValueError(f"it is one of {count} files, which must keep the names that they had")
    if (family := metadata["general.architecture"]) not in ARCHITECTURES:
        raise ValueError(f"it is a {family} model; from GGUF, {', '.join(ARCHITECTURES)} load")
    if "prism.hadamard.version" in metadata:
        raise ValueError("its weights are rotated by a Hadamard transform, which is not supported")
    stored = _Required({tensor.name: tensor for reader in readers for tensor in reader.tensors})
    architecture = ARCHITECTURES[family](metadata, stored)
    (folder / CONFIG).write_text(json.dumps(architecture.config))
    sampling = renamed(metadata, "general.sampling.", _SAMPLING)
    sampling["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens")
    (folder / "generation_config.json").write_text(
        json.dumps(sampling | {"eos_token_id": tokenizer.end_tokens(metadata)})
    )
    tokenizer.save(metadata, folder)
    places = {t.name: file for file, r in zip(files, readers, strict=True) for t in r.tensors}
    return tensors.convert(architecture, places)


class _Required(dict[str, Any]):
    def __missing__(self, key: str) -> object:
        raise ValueError(f"it lacks {key}")


def _open(file: Path) -> gguf.GGUFReader:
    try:
        reader = gguf.GGUFReader(file, "c")  # torch wants memory that could be written
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        if "GGMLQuantizationType" in str(error):
            kind = str(error).split()[0]
            raise ValueError(f"{file.name} has a tensor of an unknown type, {kind}") from None
        raise ValueError(f"{file.name} is cut short, damaged or not GGUF: {error}") from None
    if reader.byte_order != "I":
        raise ValueError(f"{file.name} is for big-endian machines")
    return reader
