"""Compiles a kernel through Numba's cache, which may be damaged or impossible to write."""

import contextlib
import hashlib
import logging
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from numba.extending import is_jitted

from specserve.rpc.logs import startup

log = logging.getLogger(__name__)
_ADVICE = "set NUMBA_CACHE_DIR to a writable folder"
_LOADING_SECONDS = 2.0  # reading the cache takes less


# For what only compiled functions call. It cannot allocate, and so counts no references.
helper: Any = numba.njit(
    _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy"
)


class compiled:
    """Compiles a function at its first call, which must be a warm-up. Its types then stay."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._dispatcher: Any = None

    def __call__(self, *arguments: Any) -> Any:
        if self._dispatcher is None:
            signature = tuple(map(numba.typeof, arguments))
            self._dispatcher = _compile(self._function, signature, "kernels", nogil=False)
        return self._dispatcher(*arguments)


def compile_cached(function: Callable[..., Any], signature: str, purpose: str) -> Any:
    message = f"compiling the {purpose} for this processor, which later starts can skip"
    notice = threading.Timer(_LOADING_SECONDS, startup.info, [message])
    notice.start()
    try:
        return _compile(function, signature, purpose, nogil=True)
    finally:
        notice.cancel()


def _compile(function: Callable[..., Any], signature: Any, purpose: str, nogil: bool) -> Any:
    jit = numba.njit(nogil=nogil, error_model="numpy", no_cfunc_wrapper=True)
    dispatcher, sources = jit(function), _sources(function)
    try:
        dispatcher.enable_caching()  # a RuntimeError if no folder can be written
        name = f"{Path(function.__code__.co_filename).stem}.*{function.__name__}"
        folder, pattern = Path(dispatcher.stats.cache_path), f"{name}-*.nb[ic]"
        for file, _ in _unsealed(folder, pattern, sources):  # Numba would run whatever it found
            file.unlink(missing_ok=True)
        dispatcher.compile(signature)
        for file, digest in _unsealed(folder, pattern, sources):
            _seal(file).write_bytes(digest)
    except (OSError, RuntimeError):
        if nogil:  # the others share its folder, and would only repeat this
            log.warning("the %s cannot be cached; %s", purpose, _ADVICE)
        if not dispatcher.signatures:
            (dispatcher := jit(function)).compile(signature)
    dispatcher.disable_compile()
    return dispatcher


def _sources(function: Callable[..., Any]) -> bytes:
    """Numba would not notice a change in a helper from another file."""
    files, waiting = set(), [function]
    while waiting:
        if (file := (each := waiting.pop()).__code__.co_filename) not in files:
            files.add(file)
            waiting += [v.py_func for v in each.__globals__.values() if is_jitted(v)]
    return b"".join(Path(file).read_bytes() for file in sorted(files))


def _seal(file: Path) -> Path:
    return file.with_name(f"{file.name}.sha256")


def _unsealed(folder: Path, pattern: str, sources: bytes) -> Iterator[tuple[Path, bytes]]:
    """The files that are not as they were written from these sources, with their digests."""
    for file in list(folder.glob(pattern)):
        with contextlib.suppress(FileNotFoundError):  # another service may be starting too
            digest = hashlib.sha256(file.read_bytes() + sources).digest()
            if not _seal(file).exists() or _seal(file).read_bytes() != digest:
                yield file, digest
