"""A body's tools, in any dialect."""

import functools
from typing import Any

from pydantic import Field, RootModel

from orchestrator.api.http.body import Body
from specserve import v1
from specserve.options import build_request
from specserve.protocol import limits


class ToolSet[T: Body](RootModel[list[T]]):
    """Requests share it, so nothing in it may be changed."""

    root: list[T] = Field(max_length=limits.MAX_TOOLS, fail_fast=True)

    @functools.cached_property
    def as_json(self) -> list[dict[str, Any]]:
        return self.model_dump()

    @functools.cached_property
    def messages(self) -> list[v1.Tool]:
        names = v1.Tool.DESCRIPTOR.fields_by_name
        tools = [{name: getattr(tool, name) for name in names} for tool in self.root]
        return [*build_request(tools=tools).tools]
