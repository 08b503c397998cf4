"""OpenAI's request bodies, as GenerateRequests."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

from orchestrator.api.http.body import Body
from orchestrator.api.http.dialect import Generation, Reply, first_of
from orchestrator.api.http.tool_sets import ToolSet
from orchestrator.api.openai.messages import ChatMessage, Content, plain_text
from orchestrator.api.openai.replies import ChatReply, CompletionReply, Wanted
from orchestrator.api.openai.tools import Tool, ToolChoice, tool_options
from specserve import v1
from specserve.errors import require
from specserve.grammar.strict import close_objects
from specserve.options import build_request
from specserve.protocol import limits


class StreamOptions(Body):
    include_usage: bool = False


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    strict: bool = False
    content: dict[str, Any] = Field(default={"type": "object"}, alias="schema")

    def constraint(self) -> dict[str, Any]:
        return close_objects(self.content) if self.strict else self.content


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    content: dict[str, Any] | None = Field(default=None, alias="schema")  # as llama.cpp has it

    def constraint(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if named := self.json_schema:
            return named.constraint()
        require(self.content or self.type == "json_object", "response_format needs json_schema")
        return self.content or {"type": "object"}


class StructuredOutputs(Body):
    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choices: list[str] | None = Field(default=None, alias="choice")
    grammar: str | None = None


class PredictedOutput(Body):
    type: Literal["content"] = "content"
    content: Content


class Choices(Generation):
    """What the two endpoints share."""

    n: int = Field(1, ge=1, le=limits.MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    stop: str | list[str | None] = ""
    include_stop_str_in_output: bool | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    prediction: PredictedOutput | None = None

    def requests(self) -> list[v1.GenerateRequest]:
        """One for each choice. Choice i of a prompt uses the seed plus i."""
        options, inputs, requests, size = self.options(), self.inputs(), [], 0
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

    def options(self) -> dict[str, Any]:
        require(
            self.prompt_logprobs is None or not self.stream, "prompt_logprobs cannot be streamed"
        )
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        own = {"stop": [stop for stop in stops if stop]}
        prediction = {"prediction": self.prediction and plain_text(self.prediction.content, "")}
        return super().options() | own | prediction | self._constraint()

    def token_limit(self) -> int | None:
        limit: int | None = first_of(self.max_completion_tokens, self.n_predict, self.max_tokens)
        return limit

    def wanted(self, echoes_logprobs: bool = False) -> Wanted:
        usage, scores = self.stream_options.include_usage, self.prompt_logprobs is not None
        return Wanted(self.n, self.stream, usage, self.return_token_ids, scores, echoes_logprobs)

    def _constraint(self) -> dict[str, Any]:
        given, form = self.structured_outputs, self.response_format
        schemas = [given.json_schema, self.json_schema, form and form.constraint()]
        schemas = [schema for schema in schemas if schema is not None]
        schemas += [{"type": "object"}] * given.json_object
        require(len(schemas) < 2, "set only one of response_format and structured_outputs")
        schema, grammar = schemas[0] if schemas else None, self.grammar or given.grammar
        return {
            "json_schema": schema,
            "regex": given.regex,
            "choices": given.choices,
            "grammar": grammar,
        }


_Ids = Annotated[list[int], Field(fail_fast=True)]


class Completion(Choices):
    prompt: str | _Ids | Annotated[list[str | _Ids], Field(max_length=limits.MAX_CHOICES)]
    max_tokens: int | None = 16
    logprobs: StrictBool | int | None = None
    tool_choice: Literal["none", "auto", None] = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    echo: bool = False
    suffix: str | None = None

    def inputs(self) -> list[dict[str, Any]]:
        given: Any = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        prompts = [given] if is_one else given
        shared = {"logprobs": (count := self._alternatives())}
        if self.echo and count is not None:
            shared["prompt_logprobs"] = max(count, self.prompt_logprobs or 0)
        return [shared | {"prompt" if isinstance(p, str) else "token_ids": p} for p in prompts]

    def reply(self, first: v1.GenerateResponse) -> Reply:
        return CompletionReply(self.wanted(self.echo and self._alternatives() is not None), first)

    def _alternatives(self) -> int | None:
        return None if self.logprobs is None or self.logprobs is False else int(self.logprobs)


class Conversation(Choices):
    messages: list[ChatMessage] = Field([], max_length=limits.MAX_MESSAGES, fail_fast=True)
    tools: ToolSet[Tool] | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def options(self) -> dict[str, Any]:
        messages = {"messages": [message.plain() for message in self.messages]}
        return super().options() | messages | tool_options(self.tools, self.tool_choice)


class Chat(Conversation):
    messages: list[ChatMessage] = Field(
        min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True
    )
    echo: Literal[False] = False
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.MAX_LOGPROBS)

    def inputs(self) -> list[dict[str, Any]]:
        require(self.logprobs or not self.top_logprobs, "top_logprobs needs logprobs to be true")
        return [{"logprobs": self.top_logprobs if self.logprobs else None}]

    def reply(self, first: v1.GenerateResponse) -> Reply:
        return ChatReply(self.wanted(), first)


class Prediction(Completion):
    """The body of /predict, with the settings that feifeibear/LLMSpeculativeSampling serves."""

    prompt: str
    max_tokens: int | None = 40
    top_k: int | None = 10
    top_p: float | None = 0.9
    n: Literal[1] = 1
    stream: Literal[False] = False
    logprobs: None = None
    echo: Literal[False] = False
