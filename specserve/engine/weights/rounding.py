"""Quantises a dense matrix: each weight goes to the nearest step of its group."""

import numpy as np
import torch
from torch import Tensor

from specserve.engine.weights.quantised import GROUP, Quantised, Rows, Scales, Scheme


def quantise(weight: Tensor, bits: int) -> Quantised:
    """Few bits must span only each group's own range, and so get an offset."""
    scheme, top = Scheme(bits, Scales.HALF, has_offsets=bits < 8), 2**bits - 1

    def read(start: int, stop: int) -> Rows:
        groups = weight[start:stop].to("cpu", torch.float32, copy=True).unflatten(1, (-1, GROUP))
        low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
        if scheme.has_offsets:
            coarse = torch.cat([(high - low) / top, low], 2).half()
            groups -= coarse[..., 1:].float()
        else:
            coarse = (torch.maximum(high, -low) / (top // 2)).half()
        groups *= 1 / coarse[..., :1].float().clamp(min=1e-30)
        codes = groups.add_(scheme.zero + 0.5).clamp_(0, top).numpy().astype(np.uint8)
        return Rows(codes.reshape(stop - start, -1), coarse.numpy())

    return Quantised(scheme, (weight.shape[0], weight.shape[1]), GROUP, read, source=weight)
