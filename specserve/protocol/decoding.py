"""A request's sampling settings, checked, with their defaults. Every service reads them here."""

import math
from collections.abc import Collection
from typing import Annotated, NamedTuple, get_origin

from specserve import v1
from specserve.errors import InvalidRequest, require
from specserve.protocol import limits

COUPLED = "coupled"
RULES = (COUPLED, "google", "deepmind")
MAX_BIAS = 100
_GREEDY_BELOW = 1e-5  # colder than this, float32 logits cannot tell sampling from greedy decoding


class Range(NamedTuple):
    """Marks a number that comes from the field of that name in `v1.Sampling`."""

    low: float
    high: float
    default: float = 0


class Decoding(NamedTuple):
    """The engine's kernels find each number here in a session's record, under the same name."""

    rule: str
    seed: int
    temperature: Annotated[float, Range(0, 100, default=1)]  # 0: greedy
    top_k: int
    top_p: Annotated[float, Range(0, 1, default=1)]
    min_p: Annotated[float, Range(0, 1)]
    repetition_penalty: Annotated[float, Range(0.001, 1000, default=1)]
    presence_penalty: Annotated[float, Range(-2, 2)]
    frequency_penalty: Annotated[float, Range(-2, 2)]
    logit_bias: dict[int, float]
    prompt_length: int
    min_tokens: int
    end_tokens: tuple[int, ...]
    constraint: bytes  # as a key: a serialised Decoding with only it and `thinking`; empty: none
    constraint_start: int
    constraint_lead: str

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


RANGES = tuple(
    (name, kind.__metadata__[0])
    for name, kind in Decoding.__annotations__.items()
    if get_origin(kind) is Annotated
)


def read_decoding(message: v1.Decoding, vocab_size: int) -> Decoding:
    sampling, numbers = message.sampling, {}
    for name, (low, high, default) in RANGES:
        is_unset = default and not sampling.HasField(name)
        numbers[name] = value = default if is_unset else getattr(sampling, name)
        if not low <= value <= high:
            raise InvalidRequest(f"{name} must be from {low:g} to {high:g}, not {value:g}")
    if numbers["temperature"] < _GREEDY_BELOW or sampling.top_k == 1:
        numbers["temperature"] = 0

    rule = message.rule or COUPLED
    require(rule in RULES, f"rule must be one of {', '.join(RULES)}, not {rule[:40]!r}")
    require(numbers["top_p"] > 0, "top_p must be above 0 and at most 1, not 0")
    require(sampling.top_k >= -1, f"top_k must be at least 0 (off) or -1, not {sampling.top_k}")

    check_count("logit_bias", sampling.logit_bias, limits.MAX_LOGIT_BIASES)
    logit_bias = dict(sampling.logit_bias)
    check_token_ids("logit_bias", logit_bias, vocab_size)
    in_range = all(math.fabs(bias) <= MAX_BIAS for bias in logit_bias.values())
    require(in_range, f"logit_bias values must be from -{MAX_BIAS} to {MAX_BIAS}")

    check_count("end_token_ids", message.end_token_ids, 2 * limits.MAX_STOP_TOKENS)
    end_tokens = tuple(set(message.end_token_ids))
    check_token_ids("end_token_ids", end_tokens, vocab_size)
    constraint = constraint_key(message)
    require(len(message.constraint_lead) <= 256, "constraint_lead may have 256 characters")
    if message.min_tokens:
        require(not constraint, "min_tokens cannot be combined with a constraint")
        require(len(end_tokens) < vocab_size, "min_tokens needs a token that does not stop")

    return Decoding(
        rule=rule,
        seed=sampling.seed,
        top_k=max(0, sampling.top_k),
        logit_bias=logit_bias,
        prompt_length=message.prompt_length,
        min_tokens=message.min_tokens,
        end_tokens=end_tokens,
        constraint=constraint,
        constraint_start=message.constraint_start or message.prompt_length,
        constraint_lead=message.constraint_lead,
        **numbers,
    )


def constraint_key(message: v1.Decoding) -> bytes:
    if not (size := message.constraint.ByteSize()):
        return b""
    limit = limits.MAX_CONSTRAINT_BYTES
    require(size <= limit, f"constraint takes {size} bytes; the limit is {limit}")
    require(message.thinking.ByteSize() <= 256, "thinking may take at most 256 bytes")
    grammar = v1.Decoding(constraint=message.constraint, thinking=message.thinking)
    return grammar.SerializeToString()


def check_count(field: str, items: Collection[object], limit: int) -> None:
    require(len(items) <= limit, f"{field} has {len(items)} entries; the limit is {limit}")


def check_token_ids(field: str, tokens: Collection[int], vocab_size: int) -> None:
    highest = max(tokens, default=0)
    require(highest < vocab_size, f"{field} has token {highest}; ids must be below {vocab_size}")
