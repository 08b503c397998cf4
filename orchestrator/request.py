"""Checks a GenerateRequest, and turns its input into tokens."""

import asyncio
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from orchestrator.handshake import ServedModel
from specserve import limits, v1
from specserve.decoding import Decoding, check_count, check_token_ids, read_decoding
from specserve.errors import require

T = TypeVar("T")
_QUICK_BYTES = 4096  # a request this small is read faster than a thread could be woken


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    stop: list[str]
    gamma: int | None
    logprobs: int | None
    trace: bool
    decoding: Decoding
    decoding_message: v1.Decoding


async def off_loop_if_large(size: float, work: Callable[..., T], *arguments: Any) -> T:
    """Keep other requests' rounds going while a large one is read."""
    return work(*arguments) if size < _QUICK_BYTES else await asyncio.to_thread(work, *arguments)


async def read_request(message: v1.GenerateRequest, model: ServedModel) -> Request:
    uses_vocabulary = message.HasField("constraint") or message.HasField("logprobs")
    size = math.inf if uses_vocabulary else message.ByteSize()
    return await off_loop_if_large(size, _read, message, model)


def _read(message: v1.GenerateRequest, model: ServedModel) -> Request:
    def optional(name: str, limit: int) -> int | None:
        value: int = getattr(message, name)
        require(value <= limit, f"{name} must be at most {limit}, not {value}")
        return value if message.HasField(name) else None

    check_count("stop", message.stop, limits.MAX_STOP_STRINGS)
    require(
        all(0 < len(text) <= limits.MAX_STOP_CHARACTERS for text in message.stop),
        f"stop strings must have 1 to {limits.MAX_STOP_CHARACTERS} characters",
    )
    check_count("stop_token_ids", message.stop_token_ids, limits.MAX_STOP_TOKENS)
    check_token_ids("stop_token_ids", message.stop_token_ids, model.vocab_size)
    if message.HasField("max_tokens"):
        require(message.max_tokens >= 1, "max_tokens must be at least 1")
        require(message.min_tokens <= message.max_tokens, "min_tokens must be at most max_tokens")

    # Special tokens are not part of the text, so a stop string that names one stands for its id.
    named = {*map(model.tokenizer.token_to_id, message.stop)} & model.special_tokens
    stop_tokens = [
        *message.stop_token_ids,
        *(t for t in named if t is not None and t < model.vocab_size),
    ]
    prompt = _prompt(message, model)
    settings = v1.Decoding(
        sampling=message.sampling,
        rule=message.rule,
        prompt_length=len(prompt),
        min_tokens=message.min_tokens,
        end_token_ids=stop_tokens if message.ignore_eos else stop_tokens + model.eos_tokens,
        constraint=message.constraint,
    )
    if not message.sampling.HasField("seed"):
        settings.sampling.seed = secrets.randbits(53)  # as much as a JSON number holds exactly
    decoding = read_decoding(settings, model.vocab_size)
    if decoding.grammar:
        require(not message.ignore_eos, "ignore_eos cannot be combined with a constraint")
        model.vocabulary.matcher(decoding.grammar)
    if message.HasField("logprobs"):
        model.vocabulary.token_bytes(0)  # builds its index here, away from the event loop

    room = model.context_length - len(prompt)
    return Request(
        prompt=prompt,
        max_tokens=min(message.max_tokens or room, room),
        stop=list(message.stop),
        gamma=optional("gamma", limits.MAX_GAMMA),
        logprobs=optional("logprobs", limits.MAX_LOGPROBS),
        trace=message.trace,
        decoding=decoding,
        decoding_message=settings,
    )


def _prompt(message: v1.GenerateRequest, model: ServedModel) -> list[int]:
    given = [name for name in ("prompt", "messages", "token_ids") if getattr(message, name)]
    require(given, "prompt is empty: set one of prompt, messages and token_ids")
    require(len(given) == 1, f"set only one of {' and '.join(given)}")
    field, limit = given[0], model.context_length - 1
    too_long = f"the limit is {limit} tokens, in a context of {model.context_length}"

    if field == "token_ids":
        tokens: Sequence[int] = message.token_ids
    else:
        check_count("messages", message.messages, limits.MAX_MESSAGES)
        text = message.prompt or model.chat.render(message.messages)
        could_fit = len(text) <= limit * model.longest_token
        require(could_fit, f"{field} has {len(text)} characters; {too_long}")
        # A template writes its own special tokens. The batch form lets other threads run.
        add_special_tokens = field == "prompt"
        tokens = model.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[
            0
        ].ids
    require(tokens, f"{field} has no tokens; it needs at least 1")
    require(len(tokens) <= limit, f"{field} has {len(tokens)} tokens; {too_long}")
    check_token_ids(field, tokens, model.vocab_size)
    return list(tokens)
