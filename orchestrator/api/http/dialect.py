"""What the HTTP dialects share. Each turns a body into requests, and responses into its reply."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Protocol

from pydantic import Field, StrictBool

from orchestrator.api.http.body import Body
from specserve import v1
from specserve.errors import require
from specserve.options import Options, build_request
from specserve.protocol.decoding import MAX_BIAS

Json = dict[str, Any]
MOST = 2**31 - 1  # some clients say "no limit" with a number that the wire cannot carry
_Pairs = Annotated[list[tuple[int, StrictBool | float]], Field(fail_fast=True)]


class Reply(Protocol):
    """The answer to one HTTP request. It is given each request's responses, with its index."""

    def whole(self, responses: Sequence[v1.GenerateResponse]) -> Json: ...

    def opening(self) -> Iterable[bytes]:
        """The first server-sent events. The next three methods give the others."""

    def add(self, index: int, part: v1.GenerateResponse) -> Iterable[bytes]: ...

    def ending(self) -> Iterable[bytes]: ...

    def failure(self, error: Exception) -> Iterable[bytes]: ...


class Generation(Body):
    """The settings that every dialect takes. Names follow vLLM and llama.cpp."""

    model: str | None = None
    stream: bool = False
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    rule: str | None = None
    gamma: int | None = None
    priority: int | None = None
    cache_salt: str | None = None
    cache_prompt: bool | None = None
    truncate_prompt_tokens: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int = -1
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | _Pairs | None = None

    def reply(self, first: v1.GenerateResponse) -> Reply:
        raise NotImplementedError

    def requests(self) -> list[v1.GenerateRequest]:
        return [build_request(**self.options())]

    def inputs(self) -> list[dict[str, Any]]:
        """The options that differ, for each of its prompts."""
        return [{}]

    def options(self) -> dict[str, Any]:
        """A field with the name of an option is that option, unless a dialect translates it."""
        options = {name: value for name, value in self if name in Options.__annotations__}
        limit, penalty = self.token_limit(), first_of(self.repetition_penalty, self.repeat_penalty)
        options["max_tokens"] = None if limit in (None, -1) else min(limit or 0, MOST)
        options["repetition_penalty"] = penalty
        if isinstance(self.logit_bias, list):  # llama.cpp's pairs, in which false forbids a token
            options["logit_bias"] = {t: -MAX_BIAS if b is False else b for t, b in self.logit_bias}
        if self.top_k:
            options["top_k"] = min(self.top_k, MOST)
        if self.top_p == 0:  # OpenAI allows it, and it leaves the likeliest token
            options |= {"top_p": None, "top_k": 1}
        penalises = self.presence_penalty or self.frequency_penalty or penalty not in (None, 1)
        is_whole = self.repeat_last_n == -1 or not penalises
        require(is_whole, "repeat_last_n is not supported: penalties count the whole text")
        return options

    def token_limit(self) -> int | None:
        return self.max_tokens


def first_of(*values: Any) -> Any:
    """Of the spellings of one setting."""
    return next((value for value in values if value is not None), None)
