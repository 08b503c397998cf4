"""A request's sampling settings, checked, with their defaults. Every service reads them here."""

import math
from collections.abc import Collection
from typing import NamedTuple

from specserve import v1
from specserve.errors import InvalidRequest, require
from specserve.protocol import limits

COUPLED = "coupled"
RULES = (COUPLED, "google", "deepmind")
_GREEDY_BELOW = 1e-5  # colder than this, float32 logits cannot tell sampling from greedy decoding
_MAX_TEMPERATURE = 100


class Decoding(NamedTuple):
    rule: str
    seed: int
    temperature: float  # 0: greedy
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: dict[int, float]
    prompt_length: int
    min_tokens: int
    end_tokens: tuple[int, ...]
    constraint: bytes  # as a key: a serialised Decoding with only it and `thinking`; empty: none

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def follows_history(self) -> bool:
        """Whether the logits are adjusted by which tokens came before."""
        return self.penalises or bool(self.constraint)


def read_decoding(message: v1.Decoding, vocab_size: int) -> Decoding:
    sampling = message.sampling

    def number(name: str, low: float, high: float, default: float | None = None) -> float:
        if default is not None and not sampling.HasField(name):
            return default
        value: float = getattr(sampling, name)
        if not low <= value <= high:
            raise InvalidRequest(f"{name} must be from {low:g} to {high:g}, not {value:g}")
        return value

    rule = message.rule or COUPLED
    require(rule in RULES, f"rule must be one of {', '.join(RULES)}, not {rule[:40]!r}")
    temperature = number("temperature", 0, _MAX_TEMPERATURE, default=1)
    top_p = number("top_p", 0, 1, default=1)
    require(top_p > 0, "top_p must be above 0 and at most 1, not 0")
    require(sampling.top_k >= -1, f"top_k must be at least 0 (off) or -1, not {sampling.top_k}")

    check_count("logit_bias", sampling.logit_bias, limits.MAX_LOGIT_BIASES)
    logit_bias = dict(sampling.logit_bias)
    check_token_ids("logit_bias", logit_bias, vocab_size)
    in_range = all(math.fabs(bias) <= 100 for bias in logit_bias.values())
    require(in_range, "logit_bias values must be from -100 to 100")

    check_count("end_token_ids", message.end_token_ids, 2 * limits.MAX_STOP_TOKENS)
    end_tokens = tuple(set(message.end_token_ids))
    check_token_ids("end_token_ids", end_tokens, vocab_size)
    constraint = message.constraint.SerializeToString()
    size, limit = len(constraint), limits.MAX_CONSTRAINT_BYTES
    require(size <= limit, f"constraint takes {size} bytes; the limit is {limit}")
    if constraint:
        require(message.thinking.ByteSize() <= 256, "thinking may take at most 256 bytes")
        grammar = v1.Decoding(constraint=message.constraint, thinking=message.thinking)
        constraint = grammar.SerializeToString()
    if message.min_tokens:
        require(not constraint, "min_tokens cannot be combined with a constraint")
        require(len(end_tokens) < vocab_size, "min_tokens needs a token that does not stop")

    return Decoding(
        rule=rule,
        seed=sampling.seed,
        temperature=0 if temperature < _GREEDY_BELOW or sampling.top_k == 1 else temperature,
        top_k=max(0, sampling.top_k),
        top_p=top_p,
        min_p=number("min_p", 0, 1),
        repetition_penalty=number("repetition_penalty", 0.001, 1000, default=1),
        presence_penalty=number("presence_penalty", -2, 2),
        frequency_penalty=number("frequency_penalty", -2, 2),
        logit_bias=logit_bias,
        prompt_length=message.prompt_length,
        min_tokens=message.min_tokens,
        end_tokens=end_tokens,
        constraint=constraint,
    )


def check_count(field: str, items: Collection[object], limit: int) -> None:
    require(len(items) <= limit, f"{field} has {len(items)} entries; the limit is {limit}")


def check_token_ids(field: str, tokens: Collection[int], vocab_size: int) -> None:
    highest = max(tokens, default=0)
    require(highest < vocab_size, f"{field} has token {highest}; ids must be below {vocab_size}")
