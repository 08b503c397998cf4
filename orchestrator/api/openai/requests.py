"""OpenAI's request bodies, as GenerateRequests."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

from orchestrator.api.http.body import Body
from orchestrator.api.openai.messages import ChatMessage
from orchestrator.api.openai.strict import close_objects
from specserve import v1
from specserve.errors import require
from specserve.options import Options, build_request
from specserve.protocol import limits

_MOST = 2**31 - 1  # some clients say "no limit" with a number that the wire cannot carry
_Pairs = Annotated[list[tuple[int, StrictBool | float]], Field(fail_fast=True)]


class StreamOptions(Body):
    include_usage: bool = False


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    strict: bool = False
    content: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    content: dict[str, Any] | None = Field(default=None, alias="schema")  # as llama.cpp has it

    def constraint(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if named := self.json_schema:
            return close_objects(named.content) if named.strict else named.content
        require(self.content or self.type == "json_object", "response_format needs json_schema")
        return self.content or {"type": "object"}


class StructuredOutputs(Body):
    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choices: list[str] | None = Field(default=None, alias="choice")


class Generation(Body):
    """What the two endpoints share. Names beyond OpenAI's follow vLLM and llama.cpp."""

    model: str | None = None
    n: int = Field(1, ge=1, le=limits.MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    json_schema: dict[str, Any] | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str | None] = ""
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    rule: str | None = None
    gamma: int | None = None
    cache_salt: str | None = None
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

    def requests(self) -> list[v1.GenerateRequest]:
        """One for each choice. Choice i of a prompt uses the seed plus i."""
        options, inputs, requests, size = self._options(), self.inputs(), [], 0
        limit = limits.MAX_CHOICES
        require(0 < len(inputs) * self.n <= limit, f"prompt times n must give 1 to {limit} choices")
        for given in inputs:
            for index in range(self.n):
                request = build_request(**options | given)
                size, most = size + request.ByteSize(), 4 * limits.MAX_REQUEST_BYTES
                require(size <= most, f"prompt times n must take at most {most} bytes")
                if request.sampling.HasField("seed"):
                    request.sampling.seed = (request.sampling.seed + index) % 2**64
                requests.append(request)
        return requests

    def inputs(self) -> list[dict[str, Any]]:
        """The options that differ between the endpoints, for each prompt."""
        raise NotImplementedError

    def _options(self) -> dict[str, Any]:
        options = {name: value for name, value in self if name in Options.__annotations__}
        limit = _first(self.max_completion_tokens, self.n_predict, self.max_tokens, -1)
        options["max_tokens"] = None if limit == -1 else min(limit, _MOST)
        penalty = options["repetition_penalty"] = _first(
            self.repetition_penalty, self.repeat_penalty
        )
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        options["stop"] = [stop for stop in stops if stop]
        if isinstance(self.logit_bias, list):  # llama.cpp's pairs, in which false forbids a token
            options["logit_bias"] = {t: -100 if b is False else b for t, b in self.logit_bias}
        if self.top_k:
            options["top_k"] = min(self.top_k, _MOST)
        if self.top_p == 0:  # OpenAI allows it, and it leaves the likeliest token
            options |= {"top_p": None, "top_k": 1}
        penalises = self.presence_penalty or self.frequency_penalty or penalty not in (None, 1)
        is_whole = self.repeat_last_n == -1 or not penalises
        require(is_whole, "repeat_last_n is not supported: penalties count the whole text")
        return options | self._constraint()

    def _constraint(self) -> dict[str, Any]:
        given, form = self.structured_outputs, self.response_format
        schemas = [given.json_schema, self.json_schema, form and form.constraint()]
        schemas = [schema for schema in schemas if schema is not None]
        schemas += [{"type": "object"}] * given.json_object
        require(len(schemas) < 2, "set only one of response_format and structured_outputs")
        schema = schemas[0] if schemas else None
        return {"json_schema": schema, "regex": given.regex, "choices": given.choices}


def _first(*values: Any) -> Any:
    """Of the spellings of one setting."""
    return next((value for value in values if value is not None), None)


_Ids = Annotated[list[int], Field(fail_fast=True)]


class Completion(Generation):
    prompt: str | _Ids | Annotated[list[str | _Ids], Field(max_length=limits.MAX_CHOICES)]
    max_tokens: int | None = 16
    logprobs: StrictBool | int | None = None
    add_special_tokens: Literal[True] = True

    def inputs(self) -> list[dict[str, Any]]:
        given: Any = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        prompts = [given] if is_one else given
        is_off = self.logprobs is None or self.logprobs is False
        shared = {"logprobs": None if is_off else int(self.logprobs or 0)}
        return [shared | {"prompt" if isinstance(p, str) else "token_ids": p} for p in prompts]


class Chat(Generation):
    messages: list[ChatMessage] = Field(
        min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True
    )
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: Literal[False] = False
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.MAX_LOGPROBS)

    def inputs(self) -> list[dict[str, Any]]:
        require(self.logprobs or not self.top_logprobs, "top_logprobs needs logprobs to be true")
        messages = [message.plain() for message in self.messages]
        return [{"messages": messages, "logprobs": self.top_logprobs if self.logprobs else None}]


class Prediction(Completion):
    """The body of /predict, with the settings that feifeibear/LLMSpeculativeSampling serves."""

    prompt: str
    max_tokens: int | None = 40
    top_k: int | None = 10
    top_p: float | None = 0.9
    n: Literal[1] = 1
    stream: Literal[False] = False
    logprobs: None = None
