"""Compiles a kernel through Numba's cache, which may be damaged or impossible to write."""

import contextlib
import hashlib
import logging
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba

from specserve.rpc.logs import startup

log = logging.getLogger(__name__)
_LOADING_SECONDS = 2.0  # reading the cache takes less


def compile_cached(function: Callable[..., Any], signature: str, purpose: str) -> Any:
    message = f"compiling the {purpose} for this processor, which later starts can skip"
    notice = threading.Timer(_LOADING_SECONDS, startup.info, [message])
    notice.start()
    try:
        return _compile(function, signature, purpose)
    finally:
        notice.cancel()


def _compile(function: Callable[..., Any], signature: str, purpose: str) -> Any:
    compiled = numba.njit(nogil=True)(function)
    try:
        compiled.enable_caching()  # a RuntimeError if no folder can be written
        folder, pattern = Path(compiled.stats.cache_path), f"*.{function.__name__}-*.nb[ic]"
        for file, _ in _unsealed(folder, pattern):  # Numba would run whatever it found there
            file.unlink(missing_ok=True)
        compiled.compile(signature)
        for file, digest in _unsealed(folder, pattern):
            _seal(file).write_bytes(digest)
    except (OSError, RuntimeError):
        log.warning("the %s cannot be cached; set NUMBA_CACHE_DIR to a writable folder", purpose)
        if not compiled.signatures:
            compiled = numba.njit(signature, nogil=True)(function)
    compiled.disable_compile()
    return compiled


def _seal(file: Path) -> Path:
    return file.with_name(f"{file.name}.sha256")


def _unsealed(folder: Path, pattern: str) -> Iterator[tuple[Path, bytes]]:
    """The files that are not as they were written, with their digests."""
    for file in list(folder.glob(pattern)):
        with contextlib.suppress(FileNotFoundError):  # another service may be starting too
            digest = hashlib.sha256(file.read_bytes()).digest()
            if not _seal(file).exists() or _seal(file).read_bytes() != digest:
                yield file, digest
