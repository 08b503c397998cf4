"""Turns a request's input into tokens, and refuses one that is too long before it costs much."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from orchestrator.fleet.served_model import ServedModel
from orchestrator.text.chat import read_variables
from orchestrator.text.conversation import render
from orchestrator.text.infill import with_suffix
from orchestrator.text.reasoning import find_thinking
from orchestrator.text.tool_list import ToolList
from specserve import v1
from specserve.errors import ContextLengthExceeded, require
from specserve.protocol import limits
from specserve.protocol.decoding import check_token_ids

_PIECE = 2**16  # characters; tokenising takes a few hundred bytes for each
_SEAM = 8  # the most tokens that cutting a text in two could add
_NEEDS = (("tools", "messages"), ("continue_final_message", "messages"), ("suffix", "prompt"))


class Prompt(NamedTuple):
    tokens: list[int]
    thinking: v1.Thinking | None  # how the model marks that, if it may think before it answers
    tools: ToolList


def read_prompt(message: v1.GenerateRequest, model: ServedModel, must_fit: bool = True) -> Prompt:
    tools = model.tool_lists.read(message)
    given = [name for name in ("prompt", "messages", "token_ids") if getattr(message, name)]
    if not (given or must_fit):
        return Prompt([], None, tools)
    require(given or message.suffix, "prompt is empty: set one of prompt, messages and token_ids")
    require(len(given) < 2, f"set only one of {' and '.join(given)}")
    field, limit, thinking = given[0] if given else "prompt", model.context_length - 1, None
    for name, needed in _NEEDS:
        require(field == needed or not getattr(message, name), f"{name} needs {needed}")
    if field != "messages":
        variables = read_variables(message.chat_template_kwargs)
        require(not variables, "chat_template_kwargs needs messages")
    kept = message.truncate_prompt_tokens
    require(kept >= -1, f"truncate_prompt_tokens must be at least 1, or -1, not {kept}")
    most = limit if must_fit and not kept else max(limit, limits.MAX_TOKENIZED)

    def too_long(size: str, most: int) -> ContextLengthExceeded:
        opening = f"This model's maximum context length is {limit + 1} tokens"  # OpenAI's words
        return ContextLengthExceeded(f"{opening}: {field} has {size}; the limit is {most} tokens")

    tokens: Sequence[int] = message.token_ids
    if field != "token_ids":
        tokenizer, text = model.tokenizer, message.prompt
        if field == "messages":
            tokenizer, text = render(message, model, tools)
            thinking = find_thinking(model.chat.source, text)
        elif message.suffix:
            tokenizer, text = with_suffix(text, message.suffix, model)
        if not _may_fit(tokenizer, text, most):
            raise too_long(f"{len(text)} characters", most)
        # A template writes its own special tokens.
        is_set = message.HasField("add_special_tokens")
        tokens = _encode(
            tokenizer, text, message.add_special_tokens if is_set else field == "prompt"
        )
    require(tokens, f"{field} has no tokens; it needs at least 1")
    if kept:
        tokens = tokens[-(kept if kept > 0 else max(1, limit + 1 - max(1, message.max_tokens))) :]
    if len(tokens) > (most := limit if must_fit else most):
        raise too_long(f"{len(tokens)} tokens", most)
    check_token_ids(field, tokens, model.vocab_size)
    return Prompt(list(tokens), thinking, tools)


def read_prediction(text: str, model: ServedModel) -> list[int]:
    limit = model.context_length
    fits = _may_fit(model.tokenizer, text, limit)
    require(fits, f"prediction is longer than the context of {limit} tokens")
    return [token for token in _encode(model.tokenizer, text) if token < model.vocab_size]


def _may_fit(tokenizer: Tokenizer, text: str, limit: int) -> bool:
    """A long text is first counted in pieces, and only as far as the limit."""
    if len(text) <= 2 * _PIECE:
        return True
    if len(text) > limit * limits.MAX_CHARACTERS_PER_TOKEN:
        return False
    for start in range(0, len(text), _PIECE):
        limit -= len(_encode(tokenizer, text[start : start + _PIECE])) - _SEAM
        if limit < 0:
            return False
    return True


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # Only the batch form lets other threads run meanwhile.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    tokens: list[int] = encoding.ids
    return tokens
