"""Renders a conversation with a model's chat template, in the dialect that transformers defines."""

import functools
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import TypeAdapter, ValidationError

from specserve.errors import InvalidRequest, require

Variables = dict[str, bool | int | str | None]
_VARIABLES = TypeAdapter(Variables)


def read_variables(text: str) -> Variables:
    try:
        variables = _VARIABLES.validate_json(text or "{}", strict=True)
    except ValidationError:
        wanted = "a JSON object of booleans, integers and texts"
        raise InvalidRequest(f"chat_template_kwargs must be {wanted}") from None
    return {name: value for name, value in variables.items() if value is not None}


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is just its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Constant:
    """JSON that many prompts show, so `tojson` remembers its text."""

    @functools.cached_property
    def _texts(self) -> dict[str, str]:
        return {}


class ConstantList(_Constant, list[Any]):
    pass


class ConstantObject(_Constant, dict[str, Any]):
    pass


def _to_json(value: Any, **options: Any) -> str:
    texts, layout = value._texts if isinstance(value, _Constant) else {}, repr(options)
    if layout not in texts:
        texts[layout] = json.dumps(value, **{"ensure_ascii": False, **options})
    return texts[layout]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
        )
        environment.filters["tojson"] = _to_json
        variables = {
            "raise_exception": _refuse,
            "strftime_now": lambda layout: datetime.now().strftime(layout),
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            **special_tokens,
        }
        self.source = source
        self._reserved = {"messages", *variables}
        self._template = environment.from_string(source, variables) if source else None

    def __bool__(self) -> bool:
        return self._template is not None

    def render(
        self, turns: list[Any], variables: Variables, tools: list[Any], opens_turn: bool
    ) -> str:
        if self._template is None:
            raise InvalidRequest("messages needs a model with a chat template; use prompt")
        require(all(turn["role"] for turn in turns), "messages must each have a role")
        taken = sorted(self._reserved.intersection(variables))
        require(not taken, f"chat_template_kwargs cannot set {', '.join(taken)}")
        given = {"messages": turns, "tools": tools or None, "add_generation_prompt": opens_turn}
        try:
            return self._template.render(given | variables)
        except (
            jinja2.TemplateError,
            TypeError,
            ValueError,
            LookupError,
            ArithmeticError,
            RecursionError,
        ) as error:
            raise InvalidRequest(f"messages were refused by the chat template: {error}") from None
