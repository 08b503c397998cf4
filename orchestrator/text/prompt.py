"""Turns a request's input into tokens, and refuses one that is too long before it costs much."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from orchestrator.fleet.served_model import ServedModel
from orchestrator.text.chat import read_variables
from orchestrator.text.reasoning import find_thinking
from specserve import v1
from specserve.errors import ContextLengthExceeded, require
from specserve.protocol import limits
from specserve.protocol.decoding import check_token_ids

_PIECE = 2**16  # characters; tokenising takes a few hundred bytes for each
_SEAM = 8  # the most tokens that cutting a text in two could add


def read_prompt(
    message: v1.GenerateRequest, model: ServedModel
) -> tuple[list[int], v1.Thinking | None]:
    """The tokens, and how the model marks its thinking if it may think before it answers."""
    given = [name for name in ("prompt", "messages", "token_ids") if getattr(message, name)]
    require(given, "prompt is empty: set one of prompt, messages and token_ids")
    require(len(given) == 1, f"set only one of {' and '.join(given)}")
    field, limit, thinking = given[0], model.context_length - 1, None
    variables = read_variables(message.chat_template_kwargs)
    require(field == "messages" or not variables, "chat_template_kwargs needs messages")

    def too_long(size: str) -> ContextLengthExceeded:
        opening = f"This model's maximum context length is {limit + 1} tokens"  # OpenAI's words
        return ContextLengthExceeded(f"{opening}: {field} has {size}; the limit is {limit} tokens")

    tokens: Sequence[int] = message.token_ids
    if field != "token_ids":
        tokenizer, text = model.tokenizer, message.prompt
        if field == "messages":
            turns = [_turn(entry) for entry in message.messages]
            tokenizer = model.escaper.protect([*turns, variables])
            text = model.chat.render(turns, variables)
            thinking = find_thinking(model.chat.source, text)
        if not _may_fit(tokenizer, text, limit):
            raise too_long(f"{len(text)} characters")
        # A template writes its own special tokens.
        tokens = _encode(tokenizer, text, add_special_tokens=field == "prompt")
    require(tokens, f"{field} has no tokens; it needs at least 1")
    if len(tokens) > limit:
        raise too_long(f"{len(tokens)} tokens")
    check_token_ids(field, tokens, model.vocab_size)
    return list(tokens), thinking


def _turn(message: v1.Message) -> dict[str, str]:
    """Templates ask whether a field is there. One that lacks a role may drop its message."""
    role = "system" if message.role == "developer" else message.role
    optional = {name: getattr(message, name) for name in ("name", "reasoning_content")}
    return {"role": role, "content": message.content} | {k: v for k, v in optional.items() if v}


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
