"""GGUF's blocks as codes and scales. The `gguf` library gives only their products."""

from collections.abc import Callable
from functools import partial
from types import MappingProxyType

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import Q4_K

from specserve.engine.loader.formats import mxfp4
from specserve.engine.weights.quantised import MXFP4, Rows, Scales, Scheme

# Each function takes [blocks, bytes], and gives a row for each block.


def _fields(octets: np.ndarray, run: int, bits: int) -> np.ndarray:
    """Of each `run` bytes: the lowest `bits` of every one, then their next bits, and so on."""
    runs = np.ascontiguousarray(octets).view(f"V{run}")
    words, mask = runs.view(np.uint8), np.uint8(2**bits - 1)
    fields = [(words >> shift & mask).view(runs.dtype) for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).view(np.uint8).reshape(len(octets), -1)


def _halves(octets: np.ndarray) -> np.ndarray:
    return octets.copy().view(np.float16)


def _q8_0(blocks: np.ndarray) -> Rows:
    return Rows(np.ascontiguousarray(blocks[:, 2:]) ^ 0x80, _halves(blocks[:, :2]))


def _simple(scheme: Scheme, blocks: np.ndarray) -> Rows:
    """Q4_0, Q4_1, Q5_0 and Q5_1."""
    codes, header = _fields(blocks[:, -16:], 16, 4), 2 * scheme.coarse_planes
    if scheme.bits == 5:
        codes |= np.unpackbits(blocks[:, header:-16], axis=1, bitorder="little") << 4
    return Rows(codes, _halves(blocks[:, :header]))


def _with_minima(scheme: Scheme, blocks: np.ndarray) -> Rows:
    """Q4_K and Q5_K."""
    codes = _fields(blocks[:, -128:], 32, 4)
    if scheme.bits == 5:
        codes |= _fields(blocks[:, 16:48], 32, 1) << 4
    scales, minima = (each.view(np.int8) for each in Q4_K.get_scale_min(blocks[:, 4:16]))
    return Rows(codes, _halves(blocks[:, :4]), np.stack([scales, -minima], axis=-1))


def _q6_k(blocks: np.ndarray) -> Rows:
    codes = _fields(blocks[:, :128], 64, 4) | _fields(blocks[:, 128:192], 32, 2) << 4
    return Rows(codes, _halves(blocks[:, 208:]), blocks[:, 192:208].view(np.int8))


def _mxfp4(blocks: np.ndarray) -> Rows:
    return Rows(_fields(blocks[:, 1:], 16, 4), mxfp4.scales(blocks[:, :1]))


def _entry(
    read: Callable[[Scheme, np.ndarray], Rows], bits: int, scales: Scales, has_offsets: bool
) -> tuple[Scheme, Callable[[np.ndarray], Rows]]:
    return (scheme := Scheme(bits, scales, has_offsets)), partial(read, scheme)


NATIVE = MappingProxyType(
    {
        Type.Q4_0: _entry(_simple, 4, Scales.HALF, False),
        Type.Q4_1: _entry(_simple, 4, Scales.HALF, True),
        Type.Q5_0: _entry(_simple, 5, Scales.HALF, False),
        Type.Q5_1: _entry(_simple, 5, Scales.HALF, True),
        Type.Q8_0: (Scheme(8, Scales.HALF, False), _q8_0),
        Type.Q4_K: _entry(_with_minima, 4, Scales.NESTED, True),
        Type.Q5_K: _entry(_with_minima, 5, Scales.NESTED, True),
        Type.Q6_K: (Scheme(6, Scales.NESTED, False), _q6_k),
        Type.MXFP4: (MXFP4, _mxfp4),
    }
)
