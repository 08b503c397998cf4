"""Checks a GenerateRequest, and settles what it leaves open."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from orchestrator.fleet.served_model import ServedModel
from orchestrator.text.prompt import Prompt, read_prediction, read_prompt
from orchestrator.text.tools import read_calls
from specserve import v1
from specserve.errors import require
from specserve.protocol import limits
from specserve.protocol.decoding import (
    Decoding,
    check_count,
    check_token_ids,
    constraint_key,
    read_decoding,
)
from specserve.rpc.priority import step_back

_SMALL_GRAMMARS, _LARGE_GRAMMARS = 4, 2  # that compile at a time
_LARGE_GRAMMAR_BYTES = 2**15
QUICK_BYTES = 4096  # a request this small is read faster than a thread could be woken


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
    prediction: Sequence[int] = ()
    calls: v1.Calls | None = None  # that the answer may have
    # For the model to choose freely until it opens a call. From there on, this holds.
    constraint_once_opened: v1.Constraint | None = None
    skips_special_tokens: bool = True
    includes_stop: bool = False


async def off_loop_if_large[T](size: float, work: Callable[..., T], *arguments: Any) -> T:
    """Keep other requests' rounds going while a large one is read."""
    return work(*arguments) if size < QUICK_BYTES else await asyncio.to_thread(work, *arguments)


class RequestReader:
    """Grammars compile in threads of their own, the large ones apart, so they hold up no prompt."""

    def __init__(self) -> None:
        self._small_grammars = ThreadPoolExecutor(_SMALL_GRAMMARS, "grammars", step_back)
        self._large_grammars = ThreadPoolExecutor(_LARGE_GRAMMARS, "grammars", step_back)

    async def read(self, message: v1.GenerateRequest, model: ServedModel) -> Request:
        check_limits(message)  # at once, so that what is too large does not wait in memory
        prompt = await off_loop_if_large(message.ByteSize(), read_prompt, message, model)
        size = message.constraint.ByteSize() + prompt.tools.size
        if not size:
            return await off_loop_if_large(len(message.prediction), _read, message, model, prompt)
        threads = self._small_grammars if size < _LARGE_GRAMMAR_BYTES else self._large_grammars
        run = asyncio.get_running_loop().run_in_executor
        return await run(threads, _read, message, model, prompt)


def check_limits(message: v1.GenerateRequest) -> None:
    check_count("messages", message.messages, limits.MAX_MESSAGES)
    check_count("tools", message.tools, limits.MAX_TOOLS)
    check_count("allowed_tools", message.allowed_tools, limits.MAX_TOOLS)
    check_count("logit_bias", message.sampling.logit_bias, limits.MAX_LOGIT_BIASES)
    check_count("stop_token_ids", message.stop_token_ids, limits.MAX_STOP_TOKENS)
    check_count("stop", message.stop, limits.MAX_STOP_STRINGS)
    require(
        all(0 < len(text) <= limits.MAX_STOP_CHARACTERS for text in message.stop),
        f"stop strings must have 1 to {limits.MAX_STOP_CHARACTERS} characters",
    )
    for name, limit in (
        ("chat_template_kwargs", limits.MAX_TEMPLATE_CHARACTERS),
        ("cache_salt", limits.MAX_SALT_CHARACTERS),
    ):
        require(len(getattr(message, name)) <= limit, f"{name} may have at most {limit} characters")
    for name, limit in (
        ("gamma", limits.MAX_GAMMA),
        ("logprobs", limits.MAX_LOGPROBS),
        ("prompt_logprobs", limits.MAX_LOGPROBS),
    ):
        value = getattr(message, name)
        require(value <= limit, f"{name} must be at most {limit}, not {value}")
    if message.HasField("max_tokens"):
        require(message.min_tokens <= message.max_tokens, "min_tokens must be at most max_tokens")


def _read(message: v1.GenerateRequest, model: ServedModel, given: Prompt) -> Request:
    prompt, thinking, tools = given
    settings = v1.Decoding(
        sampling=model.default_sampling,
        rule=message.rule,
        prompt_length=len(prompt),
        min_tokens=message.min_tokens,
        end_token_ids=_end_tokens(message, model),
        constraint=message.constraint,
    )
    require(not message.constraint.HasField("calls"), "constraint.calls is not for callers to set")
    calls, once_opened = read_calls(message, model, tools), None
    if calls and (message.tool_choice == "required" or message.constraint.ByteSize()):
        if message.tool_choice == "required":
            settings.constraint.Clear()
        settings.constraint.calls.CopyFrom(calls)
    elif calls:
        once_opened = v1.Constraint(calls=calls)
        once_opened.calls.is_opened = True
        model.grammars.compile(constraint_key(v1.Decoding(constraint=once_opened)))
    settings.sampling.seed = secrets.randbits(53)  # as much as a JSON number holds exactly
    settings.sampling.MergeFrom(message.sampling)
    decoding = read_decoding(settings, model.vocab_size)
    if thinking and _can_tell_apart(thinking, message, decoding, model):
        settings.thinking.CopyFrom(thinking)
        decoding = read_decoding(settings, model.vocab_size)
    if decoding.constraint:
        require(not message.ignore_eos, "ignore_eos cannot be combined with a constraint")
        model.grammars.compile(decoding.constraint)

    room = model.context_length - len(prompt)
    return Request(
        prompt=prompt,
        max_tokens=min(message.max_tokens, room) if message.HasField("max_tokens") else room,
        stop=list(message.stop),
        gamma=message.gamma if message.HasField("gamma") else None,
        logprobs=message.logprobs if message.HasField("logprobs") else None,
        trace=message.trace,
        decoding=decoding,
        decoding_message=settings,
        prediction=read_prediction(message.prediction, model) if message.prediction else (),
        calls=calls,
        constraint_once_opened=once_opened,
        skips_special_tokens=message.skip_special_tokens
        or not message.HasField("skip_special_tokens"),
        includes_stop=message.include_stop_str_in_output,
    )


def _can_tell_apart(
    thinking: v1.Thinking, message: v1.GenerateRequest, decoding: Decoding, model: ServedModel
) -> bool:
    """Not if the request stops where the thinking does, or its answer may start as that does."""
    if any(thinking.closing in stop for stop in message.stop):
        return False
    is_text = model.vocabulary.marked(thinking.opening) == thinking.opening
    could_mislead = decoding.constraint and thinking.opening and is_text
    return not (
        could_mislead and model.grammars.allows_start(decoding.constraint, thinking.opening)
    )


def _end_tokens(message: v1.GenerateRequest, model: ServedModel) -> list[int]:
    check_token_ids("stop_token_ids", message.stop_token_ids, model.vocab_size)
    # Special tokens are not part of the text, so a stop string that names one stands for its id.
    named = model.vocabulary.special.intersection(map(model.tokenizer.token_to_id, message.stop))
    drawable = [token for token in named if token < model.vocab_size]
    return [*message.stop_token_ids, *drawable, *([] if message.ignore_eos else model.eos_tokens)]
