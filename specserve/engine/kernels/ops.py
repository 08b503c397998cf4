"""What a device must provide. Everything above this interface is written once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from specserve.engine.kernels.specs import Activation, Attention, Groups, Recurrence
from specserve.engine.kernels.step import Shape, Step
from specserve.engine.weights.quantised import Quantised


class Cache(Protocol):
    """Keys and values of layers of one shape, in pages. The device chooses the layout."""

    def move(self, pairs: np.ndarray) -> None:
        """Copy slots in every layer. `pairs` is [2, n] int64: sources, then destinations.

        No destination comes twice, or is the source of a later pair.
        """


class Filters(NamedTuple):
    """How each row is sampled."""

    settings: Tensor  # [rows, 4] float32: temperature (0: greedy), top-k (0: off), top-p, min-p
    keys: Tensor  # [rows] int64: see `noise.key`


class Ranking(NamedTuple):
    """The best tokens of each row by score: logit + temperature * Gumbel noise.

    The first is a sample of the filtered distribution. Equal scores go to the lower id. Where
    the filters leave too few tokens, the rest have id 0, score -inf and probability 0.
    """

    tokens: Tensor  # [rows, n] int64
    scores: Tensor  # [rows, n] float32
    probabilities: Tensor  # [rows, n] float32, after the filters; greedy: 1 for the first
    # [rows, 3] float32: floor, peak, total. Unless greedy, a token whose logit reaches the floor
    # has probability exp((logit - peak) / temperature) / total, and any other has none.
    normalisers: Tensor


class Ops(Protocol):
    """Operations write into `out`, so that a pass uses fixed addresses and can be replayed.

    A row's result depends only on that row, and in attention on the keys that it sees.
    """

    devices: list[torch.device]  # that a model may spread over
    device: torch.device  # the first, which holds the logits
    hardware_id: str  # equal for processes that compete for the same processors
    page_size: int  # slots in a page of the cache
    block_rows: int  # most rows of one sequence that attention takes together
    max_rows: int  # most rows in a pass
    fixed_rows: int  # that take a draft as long as its weights and a step's other fixed costs
    chunk_rows: int  # most rows of prompts in a pass
    draft_bits: int | None  # to which a draft's weights are quantised by default
    passes_in_flight: int  # above 1 where the host can prepare a pass while the device runs one
    shapes: Sequence[Shape]  # all that `pad` gives, if recording one is too slow for a request
    ranking_rows: Sequence[int]  # the same for `pad_ranking`
    usual_shapes: Sequence[Shape]  # more that are worth recording before the first request

    def enter_thread(self) -> None:
        """Called first by each thread that will use these ops."""

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype: ...

    def matrix(
        self,
        weight: Tensor | Quantised,
        bias: Tensor | None,
        device: Any = None,
        in_mixture: bool = False,
    ) -> Any:
        """Prepare an [outputs, inputs] weight for `linear`. A quantised one goes to `device`.

        In a mixture of experts each row reads other weights, so passes mostly wait for memory.
        """

    def free_memory(self, device: torch.device) -> int: ...

    def cache_budget(self, device: torch.device, is_draft: bool) -> int:
        """The bytes that a cache and the buffers of a pass take by default, once weights are in."""

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Zeros. On a CPU they take no memory until they are written."""

    def cache(self, layers: Sequence[Attention], pages: int, dtype: torch.dtype) -> Cache: ...

    def cache_padding(self, layers: Sequence[Attention]) -> float:
        """The memory that a cache takes, over that of its keys and values."""

    def gather(self, table: Any, indices: Tensor, out: Tensor) -> None:
        """out = table[indices]. It may be a quantised `matrix` that has float16 scales."""

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, add: bool = False
    ) -> None: ...

    def scale(self, x: Tensor, factor: float, soft_cap: bool = False) -> None:
        """x *= factor, or with `soft_cap`, x = factor * tanh(x / factor)"""

    def linear(self, x: Tensor, matrix: Any, out: Tensor, add: bool = False) -> None:
        """out = x @ weight.T + bias, or with `add`, out += the same. It may be some columns."""

    def gated(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        """`gate` and `up` may be some columns."""

    def choose(
        self,
        scores: Tensor,
        normalises: bool,
        scales: Tensor | None,
        chosen: Tensor,
        weights: Tensor,
    ) -> None:
        """Each row's best experts, weighted by a softmax over all or, if it `normalises`, those."""

    def group(self, chosen: Tensor, step: Step, out: Groups) -> None: ...

    def expert_linear(self, x: Tensor, matrix: Any, starts: Tensor, out: Tensor) -> None:
        """`matrix` has the experts one below another. Only those that have rows are read."""

    def mix(
        self, x: Tensor, places: Tensor | None, weights: Tensor, out: Tensor, add: bool
    ) -> None:
        """Each row of `out` is a weighted sum of rows of `x`: at its `places`, or else in order."""

    def recur(
        self, x: Tensor, spec: Recurrence, states: Tensor, log: Tensor, step: Step, out: Tensor
    ) -> None:
        """Follow the step's walks.

        `states` is [slots, heads, state size] float32; `log` is [entries, slots, heads, inputs].
        """

    def attention(self, qkv: Tensor, spec: Attention, cache: Any, step: Step, out: Tensor) -> None:
        """Normalise and rotate `qkv` in place, store its keys and values, and attend.

        It may be the first columns of something wider.
        """

    def mask(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        """Set logits[rows[i], t] to -inf unless bit t % 32 of bits[i, t // 32] (int32) is set."""

    def rank(self, logits: Tensor, filters: Filters, out: Ranking) -> None: ...

    def pad(self, shape: Shape) -> Shape:
        """The shape to run in place of `shape`, so that few shapes need capturing."""

    def pad_ranking(self, rows: int) -> int:
        """The same for the rows of `rank`."""

    def capture(self, operations: Callable[[], None], device: torch.device) -> Callable[[], None]:
        """Record calls to these ops, and return a function that replays them without Python.

        Recording may also run them.
        """

    def include(self, function: Callable[[], object]) -> None:
        """Make torch's own operations, such as a collective, part of what is being recorded."""

    def upload(self, array: np.ndarray, out: Tensor) -> None:
        """Copy to the device without waiting for it."""

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        """Queue copies to the host, and return a function that waits for them. No other op waits.

        Work that is queued later may overwrite the tensors, and is not waited for.
        """

    def mark(self) -> Any:
        """The moment at which the device gets this far."""

    def elapsed_ms(self, start: Any, end: Any) -> float:
        """Between two marks that come before a download which has been waited for."""
