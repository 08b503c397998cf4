"""A model's files on this machine: its own, or a base model's and an adapter's.

Importing this does not import torch, so that the two can go on side by side.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from specserve.engine.checkpoint import gguf_names, hub
from specserve.engine.checkpoint.background import in_background
from specserve.engine.checkpoint.files import (
    ADAPTER_CONFIG,
    CONFIG,
    adapter_files,
    model_files,
    read_json,
)
from specserve.engine.settings import ModelSettings


@dataclass(frozen=True)
class Checkpoint:
    base: Path
    adapter: Path | None = None
    gguf: tuple[Path, ...] = ()  # if so, they are all of it

    @property
    def weights(self) -> list[Path]:
        files = [*self.gguf] or [self.base / name for name in model_files(self.base)]
        if self.adapter:
            files += [self.adapter / name for name in adapter_files(self.adapter)]
        return files

    @property
    def configs(self) -> list[Path]:
        return [self.base / CONFIG, *([self.adapter / ADAPTER_CONFIG] if self.adapter else [])]

    @property
    def tokenizer_folder(self) -> Path:
        """An adapter may bring a tokenizer and a template of its own."""
        if self.adapter and (self.adapter / "tokenizer.json").exists():
            return self.adapter
        return self.base

    @contextlib.contextmanager
    def base_alone(self) -> Iterator[Path]:
        """A folder in which transformers finds no adapter to apply in its own way."""
        if self.adapter != self.base:
            yield self.base
            return
        with tempfile.TemporaryDirectory() as view:
            for file in self.base.iterdir():
                if file.name != ADAPTER_CONFIG:
                    Path(view, file.name).symlink_to(file.absolute())
            yield Path(view)


def find(settings: ModelSettings) -> Future[Checkpoint]:
    return in_background(lambda: _locate(settings.model, settings.revision))


def _locate(name: str, revision: str | None) -> Checkpoint:
    if files := _gguf_files(name, revision):
        return Checkpoint(files[0].parent, gguf=files)
    folder = _folder(name, revision)
    adapter = read_json(folder / ADAPTER_CONFIG)
    if adapter and not adapter_files(folder):
        raise FileNotFoundError(f"it has an {ADAPTER_CONFIG}, but no adapter_model.safetensors")
    if not adapter or model_files(folder):
        return Checkpoint(folder, folder if adapter else None)
    return Checkpoint(_folder(adapter["base_model_name_or_path"], adapter.get("revision")), folder)


def _gguf_files(name: str, revision: str | None) -> tuple[Path, ...]:
    """From FILE.gguf, REPOSITORY:TAG or FOLDER:TAG. None for any other name."""
    path, (place, _, tag) = Path(name).expanduser(), name.rpartition(":")
    if path.is_dir() or not (place or name.endswith(gguf_names.SUFFIX)):
        return ()
    if path.is_file() or not place:
        if revision:
            raise ValueError(f"{name} is a file, which has no revision {revision}")
        folder, names = path.parent, gguf_names.parts(path.name)
    elif _is_local(place):
        folder = _folder(place, revision)
        names = gguf_names.choose(hub.files_in(folder), tag)
    else:
        folder, names = hub.fetch_gguf(place, tag, revision)
    if missing := [each for each in names if not (folder / each).is_file()]:
        raise FileNotFoundError(f"there is no file {folder / missing[0]}")
    return tuple(folder / each for each in names)


def _is_local(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or Path(name).exists()


def _folder(name: str, revision: str | None) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        if revision:
            raise ValueError(f"{name} is a folder, which has no revision {revision}")
        return path
    if _is_local(name):
        raise FileNotFoundError(f"{name} is not a folder or a GGUF file")
    return hub.fetch(name, revision)
