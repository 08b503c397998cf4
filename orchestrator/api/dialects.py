"""The HTTP dialects, by path."""

from collections.abc import Mapping
from types import MappingProxyType

from orchestrator.api.anthropic.requests import Messages
from orchestrator.api.http.dialect import Generation
from orchestrator.api.openai.requests import Chat, Completion
from orchestrator.api.responses.requests import ResponseBody

DIALECTS: Mapping[str, type[Generation]] = MappingProxyType(
    {
        "/v1/completions": Completion,
        "/v1/chat/completions": Chat,
        "/v1/responses": ResponseBody,
        "/v1/messages": Messages,
    }
)
