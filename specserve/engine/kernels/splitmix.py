"""`protocol.noise`'s hash for compiled code, whose words wrap around."""

from typing import Any

import numpy as np

from specserve.engine.compiling import helper
from specserve.protocol import noise

GOLDEN, _MIX_1, _MIX_2 = (np.uint64(x) for x in (noise.GOLDEN, noise.MIX_1, noise.MIX_2))


@helper
def mix(x: Any) -> Any:
    x = (x ^ x >> np.uint64(30)) * _MIX_1
    x = (x ^ x >> np.uint64(27)) * _MIX_2
    return x ^ x >> np.uint64(31)
