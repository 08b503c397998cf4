"""Sizes that fit a card: the few shapes that get a graph, attention's tiles, a service's memory."""

from specserve.engine.kernels.step import Shape
from specserve.engine.settings import DRAFT_CACHE_SHARE

# Up to 16 rows cost the same as one. One bucket for them all also means one choice of cuBLAS
# kernels, so gamma does not change how a row's products are summed.
_ROWS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
_RANKING_ROWS = (16, 32, 64, 128, 256, 512, 1024, 2048)

# Shares of a card. What no service takes is for CUDA's contexts, graphs and the kernels' scratch.
_TARGET_SHARE = 0.93 - DRAFT_CACHE_SHARE
_LEAST_FOR_TARGET, _LEAST_FOR_DRAFT = 0.10, 0.06  # beyond weights that fill their share
_HEADROOM = 0.02


def max_rows(total_bytes: int) -> int:
    """The logits of 2048 rows take gigabytes, and a small card is no faster for so many."""
    return 2048 if total_bytes > 60 * 2**30 else 1024 if total_bytes > 30 * 2**30 else 512


def cache_budget(total: int, free: int, own: int, is_draft: bool) -> int:
    """Shares of the whole card, so a draft and a target get the same whichever asks first.

    What is free matters only on a card too full for both.
    """
    share = DRAFT_CACHE_SHARE if is_draft else _TARGET_SHARE
    least = _LEAST_FOR_DRAFT if is_draft else _LEAST_FOR_TARGET
    wanted = max(share * total - own, least * total)
    return max(0, int(min(wanted, free - _HEADROOM * total)))


def pad(shape: Shape) -> Shape:
    """Each row may be a sequence of its own, and a block of padding costs next to nothing."""
    rows = _bucket(shape.rows, _ROWS)
    return Shape(rows, rows, _bucket(shape.outputs, _outputs(rows)))


def pad_ranking(rows: int) -> int:
    return _bucket(rows, _RANKING_ROWS)


def shapes(most_rows: int) -> list[Shape]:
    """The largest first: later graphs then fit in the memory that it leaves in their pool."""
    fitting = (rows for rows in _ROWS if rows <= most_rows)
    return sorted({Shape(r, r, outputs) for r in fitting for outputs in _outputs(r)}, reverse=True)


def ranking_rows(most_rows: int) -> list[int]:
    return [rows for rows in reversed(_RANKING_ROWS) if rows <= most_rows]


def splits(rows: int) -> int:
    """Programs that share a context. Even in a full pass, one long context would finish last."""
    return 16 if rows <= 16 else 4 if rows <= 512 else 2


def most_parts(most_rows: int) -> int:
    return max(rows * splits(rows) for rows in _ROWS if rows <= most_rows)


def tiles(block_queries: int, head_dim: int, itemsize: int) -> tuple[int, int]:
    """The queries and the keys that attention holds at once, in the 99 KB that sm_89 allows."""
    is_light = itemsize == 2 and head_dim <= 128
    queries = min(1 << (block_queries - 1).bit_length(), 64 if is_light else 16)
    return queries, max(16, min(64, 2**14 // (head_dim * itemsize)))


def _outputs(rows: int) -> tuple[int, int]:
    """Decoding wants the logits of nearly every row, and a prompt of one at most."""
    return max(_ROWS[0], rows // 4), rows


def _bucket(size: int, buckets: tuple[int, ...]) -> int:
    return next(bucket for bucket in buckets if bucket >= size)
