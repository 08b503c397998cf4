"""Finds a model's files on the Hugging Face Hub, or in its cache. Only one revision is read."""

import contextlib
import glob
import logging
import os
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import constants, model_info, snapshot_download, try_to_load_from_cache

from specserve.engine.checkpoint import gguf_names
from specserve.engine.checkpoint.background import in_background
from specserve.engine.checkpoint.files import ADAPTER_CONFIG, CONFIG, has_weights, weight_files
from specserve.rpc.logs import startup

log = logging.getLogger(__name__)
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
_UPDATE_SECONDS = 3.0  # that a cached model waits to hear of a newer commit: less than imports take
_LOOKUP_SECONDS = 60.0
# People write "no limit" as years, and the Hub's HTTP client overflows on more than 24 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, 24 * 3600)


def fetch(name: str, revision: str | None) -> Path:
    """The folder of a snapshot that has all that loading needs."""
    cached = _cached_snapshot(name, revision)
    if (listing := _listing(name, revision, bool(cached))) is None and cached:
        return cached

    names = {file.rfilename for file in listing.siblings}
    small = [n for n in names if "/" not in n and any(fnmatch(n, kind) for kind in _SMALL_FILES)]
    if cached and cached.name == listing.sha and all((cached / n).exists() for n in small):
        return cached
    startup.info("downloading %s", name)
    source: dict[str, Any] = {"revision": revision, "cache_dir": _writable_cache()}
    # Weights come last, so that a snapshot that has them is whole.
    folder = Path(snapshot_download(name, allow_patterns=small, **source))
    weights = weight_files(folder, names.__contains__)
    return Path(snapshot_download(name, allow_patterns=small + weights, **source))


def fetch_gguf(name: str, tag: str, revision: str | None) -> tuple[Path, list[str]]:
    """A snapshot's folder, and the files in it that `tag` names."""
    cached = _cached_gguf(name, tag, revision)
    if (listing := _listing(name, revision, bool(cached))) is None and cached:
        return cached
    files = gguf_names.choose((file.rfilename for file in listing.siblings), tag)
    if cached and (cached[0].name, cached[1]) == (listing.sha, files):
        return cached
    startup.info("downloading %s", ", ".join(files))
    source: dict[str, Any] = {"revision": revision, "cache_dir": _writable_cache()}
    return Path(snapshot_download(name, allow_patterns=[*map(glob.escape, files)], **source)), files


def files_in(folder: Path) -> list[str]:
    return [str(file.relative_to(folder)) for file in folder.rglob("*")]


def _listing(name: str, revision: str | None, is_cached: bool) -> Any:
    """None if the Hub does not answer, and the cached copy must do."""
    try:
        return _look_up(name, revision, _UPDATE_SECONDS if is_cached else _LOOKUP_SECONDS)
    except Exception as error:  # the Hub and its HTTP library share no base class
        if not is_cached:
            raise
        startup.info("using the cached %s; asking the Hub gave %s", name, type(error).__name__)
        return None


def _cached_gguf(name: str, tag: str, revision: str | None) -> tuple[Path, list[str]] | None:
    for cache in (constants.HF_HUB_CACHE, _spare_cache()):
        snapshots = Path(cache, f"models--{name.replace('/', '--')}", "snapshots")
        with contextlib.suppress(FileNotFoundError):
            files = gguf_names.choose({n.partition("/")[2] for n in files_in(snapshots)}, tag)
            found = [try_to_load_from_cache(name, file, cache, revision) for file in files]
            if all(isinstance(each, str) for each in found) and _is_ours(cache):
                return Path(str(found[0]).removesuffix(files[0])), files
    return None


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    for cache in (constants.HF_HUB_CACHE, _spare_cache()):
        for config in (CONFIG, ADAPTER_CONFIG):
            found = try_to_load_from_cache(name, config, cache, revision)
            if isinstance(found, str) and _is_ours(cache) and has_weights(Path(found).parent):
                return Path(found).parent
    return None


def _look_up(name: str, revision: str | None, seconds: float) -> Any:
    """In a thread, since a request's own timeout does not cover looking up the host."""
    return in_background(lambda: model_info(name, revision=revision, timeout=seconds)).result(
        seconds
    )


def _writable_cache() -> str:
    try:
        Path(constants.HF_HUB_CACHE).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=constants.HF_HUB_CACHE).close()
    except OSError as error:  # such as a volume that belongs to root
        spare = _spare_cache()
        Path(spare).mkdir(mode=0o700, exist_ok=True)
        if not _is_ours(spare):
            raise
        log.warning("downloading to %s, as the cache cannot be written: %s", spare, error)
        os.environ.setdefault("HF_XET_CACHE", f"{spare}/xet")
        return spare
    return constants.HF_HUB_CACHE


def _spare_cache() -> str:
    return f"{tempfile.gettempdir()}/specserve-models-{os.getuid()}"


def _is_ours(cache: str) -> bool:
    """Anyone could have made the spare folder, and put another model in it."""
    return cache != _spare_cache() or os.lstat(cache).st_uid == os.getuid()
