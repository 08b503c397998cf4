"""The target's answer to one request's proposal."""

from collections.abc import Sequence
from typing import NamedTuple

from specserve.protocol.proposals import Proposal


class Verdict(NamedTuple):
    """As in `v1.VerifyBatchResponse`."""

    proposal: Proposal
    corrections: Sequence[int]
    acceptance: Sequence[float]
    overflows: Sequence[int]
    cached_tokens: int
    logprobs: bytes

    @property
    def plain_tokens(self) -> list[int]:
        """With no draft tokens: one for each step. After an overflow, the next round fails."""
        return [*self.corrections[: min(self.overflows, default=None)]]

    def stop_before_overflow(self, kept: list[int], token: int) -> tuple[list[int], int]:
        """The output may end with that draft token. If not, the next round fails."""
        for count, node in enumerate(kept):
            if node + 1 in self.overflows:
                return kept[:count], self.proposal.tokens[node]
        return kept, token
