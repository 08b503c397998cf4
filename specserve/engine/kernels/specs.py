"""What is fixed about a layer, as the kernels need to know it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

TAPS = 4  # of a recurrent layer's convolution


@dataclass(frozen=True, eq=False)
class Attention:
    """With no `heads`, it only stores keys and values."""

    layer: int  # whose keys and values it reads
    device: torch.device
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int = 0  # a query sees this many positions, its own included; 0: all
    soft_cap: float = 0.0
    slopes: Tensor | None = None  # [heads] float32, ALiBi
    sinks: Tensor | None = None  # [heads] float32: the score of a key whose value is 0
    rotary: Tensor | None = None  # [positions, leading dimensions] float32: cosines, then sines
    # [2 or 3, head_dim] float32: RMS weights of queries, of keys, and perhaps of values
    head_norms: Tensor | None = None
    eps: float = 0.0
    is_shared: bool = False  # its input has only queries: `layer` has stored the rest
    skips_blanks: bool = False  # a key that is not finite is hidden, and does not fail the row
    looks_ahead: bool = False  # a row sees all the rows of its block


@dataclass(frozen=True, eq=False)
class Recurrence:
    """A gated delta rule. Its input is queries, keys, values, write gates and time steps.

    The first three pass a causal convolution and SiLU, and queries and keys get length 1. Then
    for each head: S *= decay; S += gate * (value - S key) key'; output = S query / sqrt(key_dim).
    """

    layer: int
    device: torch.device
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: Tensor  # [TAPS, channels] float32, the oldest first
    decays: Tensor  # [2, heads] float32: decay = exp(first * softplus(time step + second))

    @property
    def channels(self) -> int:
        """Of one head."""
        return 2 * self.key_dim + self.value_dim

    @property
    def state_size(self) -> int:
        """Of one head: S, and the convolution's last inputs."""
        return self.value_dim * self.key_dim + (TAPS - 1) * self.channels


class Activation(NamedTuple):
    """g * sigmoid(linear * g + cubic * g**3) * (up + offset), which covers SiLU and GELU."""

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf  # on g from above, and on `up` from both sides
    offset: float = 0.0
    is_bare: bool = False  # without the leading g


SILU, SIGMOID = Activation(), Activation(is_bare=True)
GELU = Activation(math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715)  # as tanh gives it


class Groups(NamedTuple):
    """The choices of all rows, sorted by expert. All are int64."""

    places: Tensor  # [rows, choices]: where each choice went; -1 in a row of padding
    sources: Tensor  # [rows * choices]: the row that each place is from
    starts: Tensor  # [experts + 1]: each expert's first place
