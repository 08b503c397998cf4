"""OpenAI's request bodies, as GenerateRequests. An unsupported field is refused by name."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from specserve import limits, v1
from specserve.decoding import check_count
from specserve.errors import InvalidRequest, require
from specserve.options import Options, build_request

_CANNOT_CHANGE_OUTPUT = frozenset(
    {"model", "user", "metadata", "store", "service_tier", "safety_identifier"}
    | {f"prompt_cache_{name}" for name in ("key", "retention", "options", "breakpoint")}
    | {"parallel_tool_calls", "prediction"}
    | {"continuous_usage_stats", "include_obfuscation", "cache_control", "annotations"}
)
# Fields that we lack, with the values that ask for nothing.
_NEUTRAL: Mapping[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "suffix": ("",),
    "echo": (False,),
    "best_of": (1,),
    "modalities": (["text"],),
}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, value in (("the body", data), *data.items()):  # each bad entry would be an error
            if isinstance(value, list | dict) and name != "prompt":
                check_count(name[:200], value, limits.MAX_JSON_ENTRIES)
        return {
            name: value
            for name, value in data.items()
            if name not in _CANNOT_CHANGE_OUTPUT and value not in (None, *_NEUTRAL.get(name, ()))
        }

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as failure:
            errors = failure.errors(include_input=False, include_url=False)
        error = max(errors, key=lambda e: (e["type"] == "extra_forbidden", len(e["loc"])))
        # A union adds the name of the type that it tried.
        path = [str(part) for part in error["loc"] if "[" not in str(part) and part != "str"]
        field = ".".join(path)[:200] or "the body"
        if error["type"] == "extra_forbidden":
            raise InvalidRequest(f"{field} is not supported")
        raise InvalidRequest(f"{field} is not valid: {error['msg']}")


class StreamOptions(Body):
    include_usage: bool = False


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    strict: bool = True  # a schema is always enforced
    content: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    regex: str | None = None
    choices: list[str] | None = Field(default=None, alias="choice")


class Generation(Body):
    """What the two endpoints share. Names and meanings beyond OpenAI's follow vLLM."""

    n: int = Field(1, ge=1, le=limits.MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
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
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None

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
                if self.seed is not None:
                    request.sampling.seed = (request.sampling.seed + index) % 2**64
                requests.append(request)
        return requests

    def inputs(self) -> list[dict[str, Any]]:
        """The options that differ between the endpoints, for each prompt."""
        raise NotImplementedError

    def _options(self) -> dict[str, Any]:
        options = {name: value for name, value in self if name in Options.__annotations__}
        options |= dict(self.structured_outputs)
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.top_k == -1:  # how many clients say "off"
            options["top_k"] = 0
        if self.top_p == 0:  # OpenAI allows it, and it leaves the likeliest token
            options |= {"top_p": None, "top_k": 1}
        if (form := self.response_format) and form.type != "text":
            has_schema = form.json_schema or form.type == "json_object"
            require(has_schema, "response_format needs json_schema")
            is_alone = options["json_schema"] is None
            require(is_alone, "set only one of response_format and structured_outputs")
            options["json_schema"] = (form.json_schema or NamedSchema()).content
        return options


_Ids = Annotated[list[int], Field(fail_fast=True)]


class Completion(Generation):
    prompt: str | _Ids | Annotated[list[str | _Ids], Field(max_length=limits.MAX_CHOICES)]
    max_tokens: int | None = 16
    logprobs: int | None = None

    def inputs(self) -> list[dict[str, Any]]:
        given: Any = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        prompts = [given] if is_one else given
        return [
            {"prompt" if isinstance(prompt, str) else "token_ids": prompt} for prompt in prompts
        ]


class TextPart(Body):
    type: Literal["text"]
    text: str


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]
    name: str = ""

    def plain(self) -> dict[str, str]:
        content = self.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text, "name": self.name}


class Chat(Generation):
    messages: list[ChatMessage] = Field(
        min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True
    )
    chat_template_kwargs: dict[str, Any] | None = None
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
