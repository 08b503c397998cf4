"""GGUF, as llama.cpp writes it. Its metadata becomes the files that a model's folder would have."""

import json
from collections.abc import Sequence
from pathlib import Path

import gguf

from specserve.engine.checkpoint.files import CONFIG
from specserve.engine.loader.assembly import Tensors
from specserve.engine.loader.formats.gguf import config, tensors, tokenizer


def read(files: Sequence[Path], folder: Path) -> Tensors:
    readers = [*map(_open, files)]
    metadata = _Metadata({name: field.contents() for name, field in readers[0].fields.items()})
    if (count := metadata.get("split.count") or 1) != len(files):
        raise ValueError(f"it is one of {count} files, which must keep the names that they had")
    stored = {t.name: (file, t) for file, r in zip(files, readers, strict=True) for t in r.tensors}
    described = config.describe(metadata, {name: tensor for name, (_, tensor) in stored.items()})
    (folder / CONFIG).write_text(json.dumps(described))
    (folder / "generation_config.json").write_text(
        json.dumps(config.sampling(metadata) | {"eos_token_id": tokenizer.end_tokens(metadata)})
    )
    tokenizer.save(metadata, folder)
    return tensors.convert(stored, described)


class _Metadata(dict[str, object]):
    def __missing__(self, key: str) -> object:
        raise ValueError(f"its metadata lacks {key}")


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
