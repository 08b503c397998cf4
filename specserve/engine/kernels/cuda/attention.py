"""Paged attention over prompts and trees, with an online softmax.

The queries of one key head go together, so its pages are read once. A context is shared among
SPLITS programs, KEYS slots at a time, so that a single sequence still fills the GPU.
"""

import triton
import triton.language as tl

from specserve.engine.kernels import step

_POSITION, _PREFIX = tl.constexpr(step.POSITION), tl.constexpr(step.PREFIX)
_ANCESTORS = tl.constexpr(step.ANCESTORS)
_FIRST_ROW, _ROW_COUNT = tl.constexpr(step.FIRST_ROW), tl.constexpr(step.ROW_COUNT)
_TABLE, _END = tl.constexpr(step.TABLE), tl.constexpr(step.END)
_HIDDEN = tl.constexpr(-1e30)  # unlike -inf, it can be subtracted from itself


@triton.jit
def _count_bits(x):
    x -= (x >> 1) & 0x5555555555555555
    x = (x & 0x3333333333333333) + ((x >> 2) & 0x3333333333333333)
    x = (x + (x >> 4)) & 0x0F0F0F0F0F0F0F0F
    x += x >> 8
    x += x >> 16
    return ((x + (x >> 32)) & 0x7F).to(tl.int32)


@triton.jit(do_not_specialize=["rows", "blocks", "pages"])
def attend(
    qkv,
    keys,
    values,
    rows,
    blocks,
    pages,
    slopes,
    partial_sums,  # [rows, HEADS, SPLITS, DIM]
    partial_stats,  # [rows, HEADS, SPLITS, 2]: highest score, total weight
    scale,
    stride,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    SKIPS_BLANKS: tl.constexpr,
    LOOKS_AHEAD: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,  # divides PAGE
    QUERIES: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Grid: blocks of rows, tiles of a block's queries times key heads, splits."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    block, split = blocks + tl.program_id(0) * 4, tl.program_id(2)
    tile, kv_head = tl.program_id(1) // KV_HEADS, tl.program_id(1) % KV_HEADS
    count = tl.load(block + _ROW_COUNT).to(tl.int32) * GROUP
    if tile * QUERIES >= count:
        return
    is_real = tile * QUERIES + tl.arange(0, QUERIES) < count
    queries = tl.minimum(tile * QUERIES + tl.arange(0, QUERIES), count - 1)
    row = tl.load(block + _FIRST_ROW).to(tl.int32) + queries // GROUP
    head = kv_head * GROUP + queries % GROUP
    position = tl.load(rows + row * 5 + _POSITION).to(tl.int32)
    prefix = tl.load(rows + row * 5 + _PREFIX).to(tl.int32)
    ancestors = tl.load(rows + row * 5 + _ANCESTORS)
    dims = tl.arange(0, PADDED)
    in_head = dims[None, :] < DIM
    q_at = (row * stride + head * DIM)[:, None] + dims[None, :]
    q = tl.load(qkv + q_at, in_head, other=0)

    end, table = tl.load(block + _END).to(tl.int32), pages + tl.load(block + _TABLE)
    seen_by_all, first_run = tl.min(prefix), split
    if WINDOW > 0:  # earlier pages may have gone to another sequence
        oldest = tl.maximum(seen_by_all - WINDOW, 0) // KEYS
        first_run += (oldest + SPLITS - 1 - split) // SPLITS * SPLITS
    if LOOKS_AHEAD:
        prefix, ancestors = prefix * 0 + end, ancestors * 0
    peak = tl.full([QUERIES], _HIDDEN, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    sums = tl.zeros([QUERIES, PADDED], tl.float32)
    for run in range(first_run, tl.cdiv(end, KEYS), SPLITS):
        slots = run * KEYS + tl.arange(0, KEYS)
        page = tl.load(table + run * KEYS // PAGE)
        addresses = page * PAGE + run * KEYS % PAGE + tl.arange(0, KEYS)
        at = (addresses * KV_HEADS + kv_head)[:, None] * DIM + dims[None, :]
        is_written = (slots < end)[:, None] & in_head
        k = tl.load(keys + at, is_written, other=0)
        v = tl.load(values + at, is_written, other=0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFT_CAP > 0:
            scores = SOFT_CAP * (2 * tl.sigmoid(scores * (2 / SOFT_CAP)) - 1)  # tanh

        node = slots[None, :] - prefix[:, None]
        is_seen, distance = node < 0, position[:, None] - slots[None, :]
        if (run + 1) * KEYS > seen_by_all:  # the run may hold nodes of a tree
            lineage = ancestors[:, None] >> tl.minimum(tl.maximum(node, 0), 63).to(tl.int64)
            is_seen |= (lineage & 1) == 1
            if WINDOW > 0 or slopes is not None:
                distance = tl.where(node < 0, distance, _count_bits(lineage) - 1)
        if WINDOW > 0:
            is_seen &= distance < WINDOW
        if SKIPS_BLANKS:
            is_seen &= scores == scores
        if slopes is not None:
            scores -= tl.load(slopes + head)[:, None] * distance
        scores = tl.where(is_seen, scores, _HIDDEN)

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.where(is_seen, tl.exp(scores - new_peak[:, None]), 0)
        decay = tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        sums = tl.dot(weights.to(v.dtype), v, sums * decay[:, None], input_precision="ieee")
        peak = new_peak

    part = (row * HEADS + head) * SPLITS + split
    tl.store(partial_stats + part * 2, peak, is_real)
    tl.store(partial_stats + part * 2 + 1, total, is_real)
    has_weight = (is_real & (total != 0))[:, None] & in_head
    tl.store(partial_sums + part[:, None] * DIM + dims[None, :], sums, has_weight)


@triton.jit(do_not_specialize=["rows"])
def combine(
    partial_sums,
    partial_stats,
    rows,
    sinks,
    out,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Grid: rows, heads. Rows of padding come out as zeros."""
    row, dims = tl.program_id(0), tl.arange(0, PADDED)
    query = row * HEADS + tl.program_id(1)
    parts = query * SPLITS + tl.arange(0, SPLITS)
    is_real = tl.load(rows + row * 5 + _PREFIX) > 0
    is_written = tl.arange(0, SPLITS) < tl.where(is_real, SPLITS, 0)
    peaks = tl.load(partial_stats + parts * 2, is_written, other=0)
    totals = tl.load(partial_stats + parts * 2 + 1, is_written, other=0)
    has_weight = (totals != 0)[:, None] & (dims < DIM)[None, :]
    sums = tl.load(partial_sums + parts[:, None] * DIM + dims[None, :], has_weight, other=0)
    shares = tl.exp(peaks - tl.max(peaks))
    total = tl.where(is_real, tl.sum(totals * shares), 1)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + tl.program_id(1)) - tl.max(peaks))
    mixed = tl.sum(sums * shares[:, None], 0) / total
    tl.store(out + query * DIM + dims, mixed.to(out.dtype.element_ty), dims < DIM)
