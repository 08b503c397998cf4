"""The log probabilities at one position, as `VerifyBatchResponse.logprobs` holds them."""

import numpy as np

from specserve.protocol.limits import MAX_LOGPROBS

LOGPROBS = np.dtype(
    [
        ("node", "<f4"),  # of the draft token before this position, at its parent's position
        ("correction", "<f4"),
        ("tokens", "<u4", MAX_LOGPROBS),
        ("values", "<f4", MAX_LOGPROBS),
    ]
)
