"""The gated delta rule. A program walks one head of one sequence, with its state in registers."""

import triton
import triton.language as tl

from specserve.engine.kernels import step

_NONE = tl.constexpr(step.NONE)


@triton.jit
def _input(row_at, log_at, inside, row, entry):
    """From the pass, and then perhaps into the log; or else from the log."""
    fresh = tl.load(row_at, tl.where(row != _NONE, inside, False), other=0)
    logged = tl.load(log_at, tl.where(row == _NONE, inside, False), other=0)
    tl.store(log_at, fresh, tl.where(tl.minimum(row, entry) >= 0, inside, False))
    return (fresh + logged).to(tl.float32)


@triton.jit
def _load_past(at, inside, CHANNELS: tl.constexpr):
    oldest, older = tl.load(at, inside, other=0), tl.load(at + CHANNELS, inside, other=0)
    return oldest, older, tl.load(at + 2 * CHANNELS, inside, other=0)


@triton.jit
def _save_past(at, oldest, older, last, inside, CHANNELS: tl.constexpr):
    tl.store(at, oldest, inside)
    tl.store(at + CHANNELS, older, inside)
    tl.store(at + 2 * CHANNELS, last, inside)


@triton.jit
def _convolve(taps, oldest, older, last, new, inside, WIDTH: tl.constexpr):
    """The result, and the next three inputs of the past."""
    total = oldest * tl.load(taps, inside, other=0) + older * tl.load(taps + WIDTH, inside, other=0)
    total += last * tl.load(taps + 2 * WIDTH, inside, other=0)
    total += new * tl.load(taps + 3 * WIDTH, inside, other=0)
    return total * tl.sigmoid(total), older, last, new


@triton.jit(do_not_specialize=["walks", "pages"])
def recur(
    x,
    taps,
    decays,
    walks,
    pages,
    states,
    log,
    out,
    x_stride,
    state_stride,
    log_stride,
    entry_stride,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
):
    """Grid: walks, heads."""
    CHANNELS: tl.constexpr = 2 * KEY + VALUE
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    walk, head = walks + tl.program_id(0) * 3, tl.program_id(1)
    i, j = tl.arange(0, PADDED_KEY), tl.arange(0, PADDED_VALUE)
    in_key, in_value = i < KEY, j < VALUE
    cells, in_state = j[:, None] * KEY + i[None, :], in_value[:, None] & in_key[None, :]
    q_at = head * KEY_HEADS // HEADS * KEY + i
    k_at, v_at = q_at + KEY_HEADS * KEY, 2 * KEY_HEADS * KEY + head * VALUE + j
    states += head * (VALUE * KEY + 3 * CHANNELS)
    log += tl.load(walk + 2) * log_stride + head * (CHANNELS + 2)

    state = tl.zeros([PADDED_VALUE, PADDED_KEY], tl.float32)
    q1 = tl.zeros([PADDED_KEY], tl.float32)
    v1 = tl.zeros([PADDED_VALUE], tl.float32)
    q2, q3, k1, k2, k3, v2, v3 = q1, q1, q1, q1, q1, v1, v1
    for index in range(tl.load(walk + 1).to(tl.int32)):
        line = pages + tl.load(walk) + index * 5
        load, row, entry = tl.load(line), tl.load(line + 1), tl.load(line + 2)
        tl.debug_barrier()  # a thread may read what another has just saved or logged
        if load != _NONE:
            saved = states + load * state_stride
            state = tl.load(saved + cells, tl.where(load >= 0, in_state, False), other=0)
            saved += VALUE * KEY
            q1, q2, q3 = _load_past(saved + i, tl.where(load >= 0, in_key, False), CHANNELS)
            k1, k2, k3 = _load_past(saved + KEY + i, tl.where(load >= 0, in_key, False), CHANNELS)
            v1, v2, v3 = _load_past(
                saved + 2 * KEY + j, tl.where(load >= 0, in_value, False), CHANNELS
            )

        given, logged = x + row * x_stride, log + entry * entry_stride
        q = _input(given + q_at, logged + i, in_key, row, entry)
        k = _input(given + k_at, logged + KEY + i, in_key, row, entry)
        v = _input(given + v_at, logged + 2 * KEY + j, in_value, row, entry)
        gate = _input(given + WIDTH + head, logged + CHANNELS, head >= 0, row, entry)
        time = _input(given + WIDTH + HEADS + head, logged + CHANNELS + 1, head >= 0, row, entry)
        q, q1, q2, q3 = _convolve(taps + q_at, q1, q2, q3, q, in_key, WIDTH)
        k, k1, k2, k3 = _convolve(taps + k_at, k1, k2, k3, k, in_key, WIDTH)
        v, v1, v2, v3 = _convolve(taps + v_at, v1, v2, v3, v, in_value, WIDTH)
        q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY)
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
        time += tl.load(decays + HEADS + head)
        softplus = tl.maximum(time, 0) + tl.log(1 + tl.exp(-tl.abs(time)))
        state *= tl.exp(tl.load(decays + head) * softplus)
        change = (v - tl.sum(state * k[None, :], 1)) * tl.sigmoid(gate)
        state += change[:, None] * k[None, :]
        mixed = tl.sum(state * q[None, :], 1)
        tl.store(
            out + (row * HEADS + head) * VALUE + j, mixed, tl.where(row != _NONE, in_value, False)
        )

        for column in tl.static_range(3, 5):
            slot = tl.load(line + column)
            if slot != _NONE:
                kept = states + slot * state_stride
                tl.store(kept + cells, state, in_state)
                kept += VALUE * KEY
                _save_past(kept + i, q1, q2, q3, in_key, CHANNELS)
                _save_past(kept + KEY + i, k1, k2, k3, in_key, CHANNELS)
                _save_past(kept + 2 * KEY + j, v1, v2, v3, in_value, CHANNELS)
