"""Learns, while serving, how likely the target is to keep a draft token.

It is a logistic regression, with one gradient step for each candidate whose fate becomes known.
"""

import math
from typing import Any

from specserve.engine.compiling import helper

# The evidence, with weights that were fitted on SmolLM2. A match is one that predicts the token;
# a rival's predicts another.
WEIGHTS = (
    *(-0.6, 0.85, 0.35, 0.27, -0.05),  # the model has looked; its log-odds; its pick; match; rival
    *(-2.0, 1.2, -1.0),  # only lookup has; match; rival
)
FIRST_CHOICE = 0.7  # how often the model's own pick is kept, until that has been seen
_IS_PICK, _LOOKUP = 2, 5
_LEARNING_RATE = 0.002


@helper
def note(evidence: Any, confidence: float, is_pick: bool, match: int, rival: int) -> None:
    """`confidence` is negative where the model has not looked."""
    for index in range(len(evidence)):
        evidence[index] = 0
    if confidence < 0:
        evidence[_LOOKUP], last = 1, _LOOKUP
    else:
        confidence, last = min(max(confidence, 0.002), 0.998), _IS_PICK
        evidence[0], evidence[1] = 1, math.log(confidence / (1 - confidence))
        evidence[_IS_PICK] = is_pick
    evidence[last + 1], evidence[last + 2] = math.log2(1 + match), math.log2(1 + rival)


@helper
def chance(learnt: Any, evidence: Any) -> float:
    score = 0.0
    for index in range(len(evidence)):
        score += learnt.weights[index] * evidence[index]
    return min(1 / (1 + math.exp(-score)), 0.999)  # so a child always ranks below its parent


@helper
def learn(learnt: Any, evidence: Any, was_kept: bool) -> None:
    step = _LEARNING_RATE * (was_kept - chance(learnt, evidence))
    for index in range(len(evidence)):
        learnt.weights[index] += step * evidence[index]
    if evidence[_IS_PICK]:
        learnt.first_choice += 0.02 * (was_kept - learnt.first_choice)
