"""The small steps around matrix products, each in one launch."""

import triton
import triton.language as tl

from specserve.engine.kernels import step

_POSITION, _ADDRESS = tl.constexpr(step.POSITION), tl.constexpr(step.ADDRESS)


@triton.jit
def rms_norm(x, weight, out, eps, ADD: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """Grid: rows."""
    columns = tl.arange(0, PADDED)
    inside, at = columns < WIDTH, tl.program_id(0) * WIDTH + columns
    values = tl.load(x + at, inside, other=0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * tl.load(weight + columns, inside)
    if ADD:
        values += tl.load(out + at, inside).to(tl.float32)
    tl.store(out + at, values.to(out.dtype.element_ty), inside)


@triton.jit
def gated(
    gates,
    ups,
    out,
    gate_stride,
    up_stride,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    IS_BARE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Grid: rows, blocks of columns."""
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gates + row * gate_stride + columns, inside).to(tl.float32)
    up = tl.load(ups + row * up_stride + columns, inside).to(tl.float32)
    gate, up = tl.where(gate > LIMIT, LIMIT, gate), tl.where(up > LIMIT, LIMIT, up)
    share = tl.sigmoid(gate * (LINEAR + CUBIC * gate * gate))
    if not IS_BARE:
        share *= gate
    share *= tl.where(up < -LIMIT, -LIMIT, up) + OFFSET
    tl.store(out + row * WIDTH + columns, share.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def rotate_and_store(
    qkv,
    rows,
    rotary,
    head_norms,
    keys,
    values,
    eps,
    stride,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    ROTATED: tl.constexpr,
    NORMS: tl.constexpr,
):
    """Grid: rows, query and key heads. Queries change in place; keys and values go to the cache."""
    row, head = tl.program_id(0), tl.program_id(1)
    dims = tl.arange(0, PADDED)
    inside, turns = dims < DIM, dims < ROTATED
    partners = (dims + ROTATED // 2) % ROTATED  # a rotation mixes two dimensions
    start = qkv + row * stride + head * DIM
    x = tl.load(start + dims, inside, other=0).to(tl.float32)
    partner = tl.load(start + partners, turns, other=0).to(tl.float32)
    if head_norms is not None:
        weights = head_norms + tl.where(head < HEADS, 0, DIM)
        scale = tl.rsqrt(tl.sum(x * x) / DIM + eps)
        x *= scale * tl.load(weights + dims, inside)
        partner *= scale * tl.load(weights + partners, turns, other=0)
    if rotary is not None:
        cosines = rotary + tl.load(rows + row * 5 + _POSITION) * ROTATED + dims % (ROTATED // 2)
        turned = tl.where(dims < ROTATED // 2, -partner, partner)
        sines = tl.load(cosines + ROTATED // 2, turns, other=0)
        x = x * tl.load(cosines, turns, other=1) + turned * sines

    tl.debug_barrier()  # every thread has read its partner before any writes
    address = tl.load(rows + row * 5 + _ADDRESS)
    if head < HEADS:
        tl.store(start + dims, x.to(qkv.dtype.element_ty), inside)
    elif address >= 0:
        at = (address * KV_HEADS + head - HEADS) * DIM + dims
        key = x.to(keys.dtype.element_ty)
        value = tl.load(start + KV_HEADS * DIM + dims, inside, other=0)
        if NORMS > 2:
            wide = value.to(tl.float32)
            wide *= tl.rsqrt(tl.sum(wide * wide) / DIM + eps)
            value = (wide * tl.load(head_norms + 2 * DIM + dims, inside)).to(value.dtype)
        # Rows that cannot see this slot still multiply its value by 0, so that must be finite.
        # Those that see it learn of the overflow from the key.
        sizes = tl.abs(key.to(tl.float32)) + tl.abs(value.to(tl.float32))
        overflows = tl.sum(tl.where(inside & ~(sizes < float("inf")), 1, 0)) > 0
        tl.store(keys + at, tl.where(overflows, float("nan"), x).to(key.dtype), inside)
        tl.store(values + at, tl.where(overflows, 0, value).to(value.dtype), inside)


# The two kernels below run outside graphs, with arguments that traffic decides. Triton would
# compile a variant for a count of 1, for a multiple of 16, and for each alignment of a pointer.


@triton.jit(do_not_specialize=["pairs", "count", "slots"])
def move_slots(
    storage, pairs, count, slots, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, PAIRS: tl.constexpr
):
    """Grid: layers times two, blocks of columns. In order: a source may be overwritten later."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    layer = storage + tl.program_id(0).to(tl.int64) * slots * WIDTH + columns
    for start in range(0, count, PAIRS):
        pair = start + tl.arange(0, PAIRS)[:, None]
        inside = (pair < count) & (columns < WIDTH)
        moved = tl.load(layer + tl.load(pairs + pair, pair < count, other=0) * WIDTH, inside)
        tl.debug_barrier()
        destinations = tl.load(pairs + count + pair, pair < count, other=0)
        tl.store(layer + destinations * WIDTH, moved, inside)


@triton.jit(do_not_specialize=["logits", "rows", "bits", "stride", "width", "words"])
def mask(logits, rows, bits, stride, width, words, BLOCK: tl.constexpr):
    """Grid: masks, blocks of tokens."""
    index, tokens = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(bits + index * words + tokens // 32, tokens // 32 < words, other=0)
    is_banned = (((word >> (tokens % 32)) & 1) == 0) & (tokens < width)
    tl.store(logits + tl.load(rows + index) * stride + tokens, -float("inf"), is_banned)
