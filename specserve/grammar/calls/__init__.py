"""Calls of tools: how each family of models writes them, as a grammar and for a parser."""

from specserve import v1
from specserve.errors import InvalidRequest, require
from specserve.grammar.calls.formats import FORMATS, SPACE, Parts, Pattern
from specserve.grammar.calls.parameters import read_parameters
from specserve.grammar.rules import Rules, quoted, regex


def calls_rule(calls: v1.Calls, rules: Rules) -> str:
    form = FORMATS.get(calls.format)
    if form is None:
        raise InvalidRequest("tools are in a format that this version lacks")
    require(calls.tools, "constraint.calls has no tools")

    def written(parts: Parts) -> str:
        return " ".join(
            rules.marker(part)
            if isinstance(part, str)
            else regex(part.regex)
            if isinstance(part, Pattern)
            else f"({written(part)})?"
            for part in parts
        )

    options, after_name = [], written(form.after_name)
    for tool in calls.tools:
        try:
            arguments = form.notation.rule(read_parameters(tool), tool.strict, rules)
        except InvalidRequest as error:
            raise InvalidRequest(f"tools: {tool.name}: {error}") from None
        options.append(f"{quoted(tool.name)} {after_name} {arguments}")
    named = rules.add("\n  | ".join(options))
    call = rules.add(f"{written(form.before_name)} {named} {written(form.after_arguments)}")
    openings = " | ".join(map(rules.marker, (*form.openings, *form.first_openings)))
    opening = "" if calls.is_opened else f"{written((SPACE,))} ({openings})"
    others = f"({written(form.between)} {call})*" if calls.is_parallel and form.between else ""
    return rules.add(f"{opening} {call} {others} {written((*form.ending, SPACE))}")
