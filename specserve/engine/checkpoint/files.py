"""Which files of a model's folder are its weights."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
# In transformers' order of preference.
_MODEL = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_ADAPTER = ("adapter_model.safetensors", "adapter_model.bin")


def read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except ValueError as error:
        raise ValueError(f"{file.name} is not a JSON object: {error}") from None


def weight_files(folder: Path, exists: Callable[[str], bool] | None = None) -> list[str]:
    """Of the model and of its adapter. `exists` tells of files that are not yet in the folder."""
    return model_files(folder, exists) + adapter_files(folder, exists)


def model_files(folder: Path, exists: Callable[[str], bool] | None = None) -> list[str]:
    named = read_json(folder / CONFIG).get("transformers_weights")
    files = _first(folder, (named,) if named else _MODEL, exists)
    if files and files[0].endswith(".json"):
        return sorted(set(read_json(folder / files[0])["weight_map"].values()))
    return files


def adapter_files(folder: Path, exists: Callable[[str], bool] | None = None) -> list[str]:
    return _first(folder, _ADAPTER, exists) if (folder / ADAPTER_CONFIG).exists() else []


def has_weights(folder: Path) -> bool:
    files = weight_files(folder)
    lacks_adapter = (folder / ADAPTER_CONFIG).exists() and not adapter_files(folder)
    return bool(files) and not lacks_adapter and all((folder / name).exists() for name in files)


def _first(folder: Path, names: tuple[str, ...], exists: Callable[[str], bool] | None) -> list[str]:
    return [*filter(exists or (lambda name: (folder / name).exists()), names)][:1]
