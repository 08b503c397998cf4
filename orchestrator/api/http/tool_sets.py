"""A body's tools, in any dialect."""

import functools

from pydantic import Field, RootModel
from pydantic_core import to_json

from orchestrator.api.http.body import Body
from specserve import v1
from specserve.options import SharedTools
from specserve.protocol import limits


class ToolSet[T: Body](RootModel[list[T]]):
    """Requests share it, so nothing in it may be changed."""

    root: list[T] = Field(max_length=limits.MAX_TOOLS, fail_fast=True)

    @functools.cached_property
    def as_json(self) -> bytes:
        return to_json(self.model_dump(), ensure_ascii=True)

    @functools.cached_property
    def messages(self) -> SharedTools:
        names = v1.Tool.DESCRIPTOR.fields_by_name
        return SharedTools([{name: getattr(tool, name) for name in names} for tool in self.root])
