"""The ways in which a proposer's tokens join the trees. `t` is the `Tables`."""

from typing import Any

import numpy as np

from draft_service.trees.growth import (
    add_children,
    can_extend,
    clear,
    find_child,
    lengthen,
    work_out_chances,
)
from draft_service.trees.tables import CAPACITY, NONE
from specserve.engine.compiling import compiled, helper
from specserve.protocol.limits import MAX_SUPPORT
from specserve.protocol.proposals import ROOT

_MOST_CHILDREN = 8  # from the model
_WORTH_A_ROW = 0.03


@helper
def _ranked(scores: Any) -> int:
    count = 0
    while count < min(_MOST_CHILDREN, len(scores)) and scores[count] > -np.inf:
        count += 1
    return count


@helper
def _take_row(t: Any, slot: int, at: int, best: Any, scores: Any, q: Any) -> None:
    """One row of the model's samples, for what follows a candidate."""
    session, state, tree = t.records[slot], t.rounds[slot], t.candidates[slot]
    if session.is_planned:
        add_children(t, slot, at, best, scores, _ranked(scores))
    elif best[0] < session.vocab_size:  # a fixed chain has nothing to weigh
        tree[find_child(state, tree, at, best[0])].given_parent = t.shared[0].first_choice
    if state.is_chain:
        # Under p/q, whether a token is sent must not depend on which one was drawn.
        is_sent = scores[0] > -np.inf
        for place in range(0 if session.is_coupled else len(q)):
            fits = place < MAX_SUPPORT - 1 and best[place] < session.vocab_size
            is_sent &= fits or q[place] == 0
        lengthen(state, tree, best[0] if is_sent else NONE, True)


@compiled
def expand(t: Any, slots: Any, outputs: Any, best: Any, scores: Any, q: Any) -> None:
    """Take in the model's samples after each session's last `outputs` nodes."""
    end = 0
    for entry, slot in enumerate(slots):
        end += outputs[entry]
        if slot < 0:
            continue
        for row in range(end - outputs[entry], end):
            node = t.records[slot].nodes - (end - row)
            at = 0 if node == ROOT else t.rounds[slot].candidates[node]
            _take_row(t, slot, at, best[row], scores[row], q[row])
        work_out_chances(t, slot, best[0], scores[0])


@compiled
def spread(t: Any, slots: Any, outputs: Any, best: Any, scores: Any, q: Any, bars: Any) -> None:
    """The same for samples by depth, each of which may follow any candidate of the depth before.

    A planned chain goes on while its next token has a better chance than `bars[entry]`.
    """
    end = 0
    for entry, slot in enumerate(slots):
        first, end, at = end, end + outputs[entry], 0
        if slot < 0:
            continue
        session, state, tree = t.records[slot], t.rounds[slot], t.candidates[slot]
        while NONE < at < state.count:
            each, row = tree[at], first + tree[at].depth
            each.chance = tree[each.parent].chance * each.given_parent if at else 1
            hope = each.chance * t.shared[0].first_choice
            if state.is_chain:
                is_worth = not (at and session.is_planned) or hope > bars[entry]
            else:
                is_worth = hope > _WORTH_A_ROW and state.count < CAPACITY - 2 * _MOST_CHILDREN
            if is_worth and row < end and can_extend(session, state, each):
                _take_row(t, slot, at, best[row], scores[row], q[row])
            elif state.is_chain:
                break
            at = state.tip if state.is_chain else at + 1
        work_out_chances(t, slot, best[0], scores[0])


@compiled
def graft(t: Any, slot: int, tokens: Any, parents: Any, chances: Any) -> None:
    """Make these a session's only candidates. A parent is 0 for the root, or its index plus 1."""
    state, tree = t.rounds[slot], t.candidates[slot]
    clear(tree[0], 0, NONE, 0)
    state.count, tree[0].chance = 1, 1
    for at in range(min(len(tokens), CAPACITY - 1)):
        new = tree[find_child(state, tree, parents[at], tokens[at])]
        new.chance, new.is_drawn = chances[at], not t.records[slot].is_planned
        new.given_parent = new.chance / tree[new.parent].chance
