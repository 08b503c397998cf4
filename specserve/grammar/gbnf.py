"""Reads a grammar in llama.cpp's GBNF."""

from llguidance.gbnf_to_lark import GrammarParser, resolve

from specserve.errors import InvalidRequest, one_line, require
from specserve.grammar.rules import Rules
from specserve.protocol import limits


def gbnf_rule(text: str, rules: Rules) -> str:
    size, limit = text.count("::=") + text.count("("), limits.MAX_GRAMMAR_PARTS
    require(size <= limit, f"constraint.grammar has over {limit} rules and opening parentheses")
    try:
        resolve(parsed := GrammarParser().parse(text.removeprefix("\ufeff")))
    except Exception as error:  # the library has no class of its own
        reason = one_line(error)[:300]
        raise InvalidRequest(f"constraint.grammar is not valid GBNF: {reason}") from None
    root = parsed["start"]
    root.rule_is_terminal = root.alternatives.is_terminal()  # so that no part of it is greedy
    for rule in parsed.values():  # none may have a name of ours
        rule.name, rule.comment = rules.name("GBNF" if rule.rule_is_terminal else "gbnf"), ""
    rules.lines += map(str, parsed.values())
    return root.name
