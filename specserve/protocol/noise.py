"""Counter-based randomness: the same on every machine, in any order, with no state to move."""

from enum import IntEnum

GOLDEN = 0x9E3779B97F4A7C15
MIX_1 = 0xBF58476D1CE4E5B9
MIX_2 = 0x94D049BB133111EB
_WORD = 2**64


class Stream(IntEnum):
    """Independent sources of randomness at one position."""

    SHARED = 0  # the target's pick; under the coupled rule, the draft's too
    DRAFT = 1  # the draft's pick under the p/q rules
    TEST = 2  # the r that the p/q rules compare with p/q


def _mix(x: int) -> int:
    """SplitMix64's output function. Each device's `rank` kernel applies it to token ids."""
    x = (x ^ x >> 30) * MIX_1 % _WORD
    x = (x ^ x >> 27) * MIX_2 % _WORD
    return x ^ x >> 31


def key(seed: int, position: int, stream: Stream) -> int:
    """Names the noise for the token at `position`. It fits a signed 64-bit integer."""
    start = _mix((seed + GOLDEN) % _WORD)
    return _mix((start + (position * len(Stream) + stream) * GOLDEN) % _WORD) >> 1


def uniform(key: int, index: int = 0) -> float:
    """A number in (0, 1). The Gumbel noise of token `index` is -log(-log(1 - this))."""
    return ((_mix((key + index * GOLDEN) % _WORD) >> 24) + 0.5) / 2**40
