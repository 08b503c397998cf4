"""The bodies of /tokenize and /detokenize, as vLLM and llama.cpp have them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from orchestrator.api.http.body import Body
from orchestrator.api.openai.requests import Conversation
from specserve import v1
from specserve.errors import InvalidRequest
from specserve.options import build_request


class Tokenization(Conversation):
    prompt: str | None = None
    content: str | None = None  # llama.cpp's, which adds no BOS unless it is asked to
    add_special: bool = False
    return_token_strs: Literal[False] = False

    def requests(self) -> list[v1.GenerateRequest]:
        options: dict[str, Any] = self.options() | {"prompt": self.prompt}
        if self.content is not None:
            options |= {"prompt": self.content, "add_special_tokens": self.add_special}
        return [build_request(**options)]


class Detokenization(Body):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]

    def request(self) -> v1.DetokenizeRequest:
        try:
            return v1.DetokenizeRequest(model=self.model, token_ids=self.tokens)
        except ValueError as error:
            raise InvalidRequest(f"tokens is not valid: {str(error)[:200]}") from None
