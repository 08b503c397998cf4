"""A model's version: a hash of all that decides its text, and of nothing else.

It is the same in any folder, on any machine, and however the weights are split among files.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors
import xxhash

_READ_BYTES = 2**19  # stays in the processor's cache until it is hashed
_MOST_THREADS = 8
_INERT = ("_", "transformers_", "peft_version", "use_cache", "dtype", "torch_dtype")  # prefixes
_PLACES = ("base_model_name_or_path", "revision")  # the weights say which model that is


class Hasher(contextlib.ExitStack):
    """Reads every byte at every start, beside loading: a remembered hash could outlive an edit."""

    def __init__(self, cores: int) -> None:
        super().__init__()
        self._threads = ThreadPoolExecutor(min(cores, _MOST_THREADS))
        self._parts: list[Future[str]] = []
        self.callback(self._threads.shutdown, cancel_futures=True)

    def start(self, files: Sequence[Path]) -> None:
        self._parts += [self._threads.submit(_hash, f, *part) for f in files for part in _parts(f)]

    def finish(self, **settings: Any) -> str:
        whole = {"weights": sorted(part.result() for part in self._parts), **settings}
        return hashlib.sha256(json.dumps(whole, sort_keys=True).encode()).hexdigest()[:16]


def essence(config: dict[str, Any]) -> dict[str, Any]:
    """Of a file as it was saved, since each release of transformers adds defaults of its own."""
    return {k: v for k, v in config.items() if not k.startswith(_INERT) and k not in _PLACES}


def _parts(file: Path) -> Iterator[tuple[str, int, int]]:
    """The label, start and end of each tensor. A pickle is one part."""
    if file.suffix != ".safetensors":
        yield "", 0, file.stat().st_size
        return
    try:
        safetensors.safe_open(file, "numpy")  # checks the header against the file's size
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file.name} is cut short or damaged: {error}") from None
    with file.open("rb") as stream:
        start = 8 + int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(start - 8))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        first, end = entry["data_offsets"]
        yield f"{name} {entry['dtype']} {entry['shape']}", start + first, start + end


def _hash(file: Path, label: str, start: int, end: int) -> str:
    # Read, not mapped: mapped pages would count as the process's memory.
    digest, buffer = xxhash.xxh3_128(label.encode()), memoryview(bytearray(_READ_BYTES))
    with file.open("rb") as stream:
        for offset in range(start, end, _READ_BYTES):
            count = os.preadv(stream.fileno(), [buffer[: end - offset]], offset)
            digest.update(buffer[:count])
    return digest.hexdigest()
