"""Random quantised matrices, and the weights that they stand for."""

import numpy as np
import torch

from specserve.engine.loader.formats import mxfp4
from specserve.engine.weights.quantised import Quantised, Rows, Scales


def random_matrix(scheme, outputs, inputs, span, seed=0, is_shuffled=False):
    rng = np.random.default_rng(seed)
    codes = rng.integers(2**scheme.bits, size=(outputs, inputs), dtype=np.uint8)
    size = 2 / inputs**0.5 / (400 if scheme.is_float else 2**scheme.bits)
    scales = rng.uniform(-size, size, (outputs, inputs // span, 1)).astype(np.float32)
    zeros, fine = rng.integers(2**scheme.bits, size=scales.shape).astype(np.float16), None
    if scheme.is_float:
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    if scheme.scales is Scales.SINGLE:
        coarse = np.concatenate([scales.view(np.float16), zeros], 2)
    else:
        coarse = np.concatenate([scales, -scales * zeros], 2).astype(np.float16)
    if scheme.scales is Scales.NESTED:
        coarse, fine = coarse / 64, rng.integers(-128, 128, (outputs, inputs // 32, 2), np.int8)
    if scheme.scales is Scales.POWER:
        coarse = mxfp4.scales(rng.integers(118, 123, scales.shape))
    coarse = coarse[..., : scheme.coarse_planes]

    def read(start, stop):
        return Rows(*(part if part is None else part[start:stop] for part in (codes, coarse, fine)))

    order = rng.permutation(inputs) if is_shuffled else None
    return Quantised(scheme, (outputs, inputs), span, read, order)


def dequantise(weight):
    scheme, (codes, coarse, fine) = weight.scheme, weight.read(0, weight.shape[0])
    values = torch.tensor(codes).view(torch.float8_e4m3fn) if scheme.is_float else codes
    values = torch.as_tensor(values).float().numpy() - scheme.zero
    factors = coarse.view(np.float16)
    if scheme.scales is Scales.SINGLE:
        scales = factors[..., :2].copy().view(np.float32)
        factors = np.concatenate([scales, -scales * factors[..., 2:]], 2)
    if scheme.scales is Scales.POWER:
        sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)[codes & 7]
        values = np.where(codes < 8, 2 * sizes, -2 * sizes)
        factors = (coarse.astype(np.uint32) << 16).view(np.float32)
    factors = factors.astype(np.float32).repeat(weight.span, 1)
    if fine is not None:
        factors *= (
            fine.repeat(32, 1) if scheme.has_offsets else fine.repeat(16, 2).reshape(factors.shape)
        )
    dense = values * factors[..., 0] + (factors[..., 1] if scheme.has_offsets else 0)
    return torch.from_numpy(dense if weight.order is None else dense[:, weight.order.argsort()])
