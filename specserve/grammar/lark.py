"""Writes a constraint in llguidance's notation."""

from collections.abc import Callable, Sequence

from specserve import v1
from specserve.errors import require
from specserve.grammar.calls import calls_rule
from specserve.grammar.gbnf import gbnf_rule
from specserve.grammar.regex import translate_regex
from specserve.grammar.rules import Rules, json_value, quoted, regex
from specserve.vocabulary import Vocabulary

Spell = Callable[[bytes], list[int]]
_MOST_SPELT, _MOST_SPELT_CHARACTERS = 256, 8192  # the parser slows with each token that it names
AFTER_THINKING = "\n\n"  # fixed, so that there is no doubt where the answer starts


def to_lark(
    constraint: v1.Constraint, thinking: v1.Thinking, spell: Spell, vocabulary: Vocabulary
) -> str:
    rules, has_calls = Rules(vocabulary.marked), constraint.HasField("calls")
    at_once, after_thinking = [], []
    if constraint.WhichOneof("kind") or not has_calls:
        answer, gap = _answer(constraint, spell, rules), rules.marker(thinking.gap)
        at_once.append(f"{gap} {answer}")
        after_thinking.append(
            f"{gap if thinking.HasField('gap') else quoted(AFTER_THINKING)} {answer}"
        )
    if has_calls:
        at_once.append(calls := calls_rule(constraint.calls, rules))
        after_thinking.append(calls)
    starts = at_once if thinking.opening or not thinking.closing else []
    if thinking.closing:
        thought = f"{rules.marker(thinking.opening)} {rules.until(thinking.closing)}"
        starts += [f"{thought} {rest}" for rest in after_thinking]
    rules.add(" | ".join(starts), "start")
    return "\n".join(rules.lines)


def _answer(constraint: v1.Constraint, spell: Spell, rules: Rules) -> str:
    kind = constraint.WhichOneof("kind")
    require(kind, "constraint is of a kind that this version lacks")
    if kind == "regex":
        return rules.add(regex(translate_regex(constraint.regex)))
    if kind == "choices":
        return rules.add(_choices(constraint.choices.values, spell, rules))
    if kind == "grammar":
        return gbnf_rule(constraint.grammar, rules)
    return rules.add(json_value(constraint.json_schema))


def _choices(texts: Sequence[str], spell: Spell, rules: Rules) -> str:
    """As whole tokens, or a stray "t" could outbid "four" and leave only "three"."""
    require(texts, "constraint.choices is empty")
    if len(texts) <= _MOST_SPELT and sum(map(len, texts)) <= _MOST_SPELT_CHARACTERS:
        spellings = [spell(text.encode()) for text in dict.fromkeys(texts)]
        return " | ".join(" ".join(f"<[{t}]>" for t in tokens) or '""' for tokens in spellings)
    return rules.add(" | ".join(map(quoted, texts)), "CHOICE")
