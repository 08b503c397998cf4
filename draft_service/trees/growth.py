"""Starts each round's tree, and gives candidates children and chances. `t` is the `Tables`."""

import math
from typing import Any

import numpy as np

from draft_service.trees.calibration import chance, learn, note
from draft_service.trees.memory import recall
from draft_service.trees.suffix_index import LONGEST_MATCH, continuations, index
from draft_service.trees.tables import CAPACITY, NONE, UNEXPANDED
from specserve.engine.compiling import compiled, helper
from specserve.protocol.proposals import ROOT

_WORTH_A_LOOKUP = 0.06
_FAR_BEHIND = 0.005  # of the weight of the model's best token: too little for a candidate


@helper
def find_child(state: Any, tree: Any, parent: int, token: int) -> int:
    """Finds or adds it. NONE if there is no room."""
    at: int = tree[parent].child
    while at != NONE and tree[at].token != token:
        at = tree[at].sibling
    if at == NONE and state.count < CAPACITY:
        at, state.count = state.count, state.count + 1
        clear(tree[at], token, parent, tree[parent].depth + 1)
        tree[at].sibling, tree[parent].child = tree[parent].child, at
    return at


@helper
def clear(new: Any, token: int, parent: int, depth: int) -> None:
    new.token, new.parent, new.depth, new.child, new.node = token, parent, depth, NONE, UNEXPANDED
    new.is_looked_up = new.is_drawn = False
    new.given_parent, new.chance, new.pinned = 0, 0, -1
    for place in range(len(new.evidence)):
        new.evidence[place] = 0


@helper
def can_extend(session: Any, state: Any, candidate: Any) -> bool:
    is_open: bool = candidate.depth < state.gamma
    for end in session.ends:
        is_open &= candidate.token != end or candidate.depth == 0
    return is_open


@helper
def _look_up(t: Any, slot: int, at: int) -> int:
    tree, tokens, ending = t.candidates[slot], t.tokens[slot], t.shared[0].ending
    size, position = 0, t.records[slot].length
    while size < LONGEST_MATCH and (at or position):
        if at:
            ending[size], at = tree[at].token, tree[at].parent
        else:
            ending[size], position = tokens[position - 1], position - 1
        size += 1
    found, last, scope = t.shared[0].found, t.shared[0].remembered, t.rounds[slot].scope
    count: int = continuations(tokens, t.heads[slot], t.links[slot], ending[:size], found)
    if t.records[slot].is_planned:  # a fixed gamma's rounds must depend on its request alone
        count = recall(t.memory, last, scope, ending[:size], found, count)
    return count


@helper
def add_children(t: Any, slot: int, at: int, best: Any, scores: Any, ranked: int) -> None:
    """From lookup, and from the model's `ranked` best tokens."""
    state, tree, shared = t.rounds[slot], t.candidates[slot], t.shared[0]
    found, count, longest, second, total = shared.found, _look_up(t, slot, at), 0, 0, 0.0
    tree[at].is_looked_up = True
    for other in range(count):
        longest, second = max(longest, found[other, 1]), max(second, min(longest, found[other, 1]))
    for place in range(ranked):
        total += math.exp(scores[place] - scores[0])

    for place in range(ranked + count):
        token = best[place] if place < ranked else found[place - ranked, 0]
        weight, match = (math.exp(scores[place] - scores[0]) if place < ranked else 0.0), 0
        for other in range(count):
            if found[other, 0] == token:
                match = found[other, 1]
                found[other, 0] = NONE  # so that it is not taken again
        if (match or weight >= _FAR_BEHIND) and 0 <= token < t.records[slot].vocab_size:
            child, rival = (
                find_child(state, tree, at, token),
                second if match == longest else longest,
            )
            if child != NONE:
                note(
                    tree[child].evidence, weight / total if ranked else -1, not place, match, rival
                )
                tree[child].given_parent = chance(shared, tree[child].evidence)

    total, child = 0.0, tree[at].child
    while child != NONE:
        total, child = total + tree[child].given_parent, tree[child].sibling
    child = tree[at].child
    while child != NONE:
        tree[child].given_parent /= max(1.0, total)
        child = tree[child].sibling


@helper
def lengthen(state: Any, tree: Any, token: int, is_drawn: bool) -> None:
    """Go on with a chain. The other children stay, to be learnt from."""
    child, state.tip = tree[state.tip].child, NONE
    while child != NONE:
        if tree[child].token == token:
            state.tip, tree[child].is_drawn = child, is_drawn
        else:
            tree[child].pinned = 0
        child = tree[child].sibling


@helper
def work_out_chances(t: Any, slot: int, no_tokens: Any, no_scores: Any) -> None:
    """Work out the chances again. Lookup extends a tree's likely candidates on the way."""
    session, state, tree, at = t.records[slot], t.rounds[slot], t.candidates[slot], 0
    while at < state.count:
        each = tree[at]
        each.chance = (
            each.pinned if each.pinned >= 0 else tree[each.parent].chance * each.given_parent
        )
        is_new = not (state.is_chain or each.is_looked_up) and state.count < CAPACITY // 2
        if is_new and each.chance > _WORTH_A_LOOKUP and can_extend(session, state, each):
            add_children(t, slot, at, no_tokens, no_scores, 0)
        at += 1


@helper
def _learn(t: Any, slot: int) -> None:
    """From the last round's candidates, and the tokens that came of it."""
    tree, at = t.candidates[slot], 0
    for token in t.tokens[slot, t.rounds[slot].length : t.records[slot].length]:
        child, at = tree[at].child, NONE
        while child != NONE:
            learn(t.shared[0], tree[child].evidence, tree[child].token == token)
            at, child = child if tree[child].token == token else at, tree[child].sibling
        if at == NONE:
            return


@helper
def _look_up_chain(t: Any, slot: int, no_tokens: Any, no_scores: Any) -> None:
    state, tree = t.rounds[slot], t.candidates[slot]
    while state.tip != NONE and tree[state.tip].depth < state.gamma:
        add_children(t, slot, state.tip, no_tokens, no_scores, 0)
        token, best, child = NONE, 0.0, tree[state.tip].child
        while child != NONE:
            if tree[child].given_parent >= best:
                token, best = tree[child].token, tree[child].given_parent
            child = tree[child].sibling
        lengthen(state, tree, token, not t.records[slot].is_planned)


@compiled
def begin(t: Any, slots: Any, gammas: Any, has_model: bool) -> None:
    """Start each session's round, with the nodes that it has already and what lookup finds."""
    no_tokens, no_scores = np.empty(0, np.int64), np.empty(0, np.float32)
    for entry, slot in enumerate(slots):
        if slot < 0:
            continue
        session, state, tree = t.records[slot], t.rounds[slot], t.candidates[slot]
        if state.epoch == session.epoch and session.is_planned:
            _learn(t, slot)
        start = state.length if state.epoch == session.epoch else 0
        index(t.tokens[slot], start, session.length, t.heads[slot], t.links[slot])
        state.epoch, state.length, state.count, state.tip = session.epoch, session.length, 1, 0
        gammas[entry] = state.gamma = min(gammas[entry], t.tokens.shape[1] - session.length)
        state.is_chain, state.wanted_count = not (session.is_planned and session.is_coupled), 0
        clear(tree[0], 0, NONE, 0)
        tree[0].node, tree[0].pinned = ROOT, 1
        for node in range(session.nodes):
            parent = 0 if session.parents[node] == ROOT else state.candidates[session.parents[node]]
            state.candidates[node] = at = find_child(state, tree, parent, session.tree[node])
            tree[at].node = node
        if state.is_chain and not has_model:
            _look_up_chain(t, slot, no_tokens, no_scores)
        work_out_chances(t, slot, no_tokens, no_scores)


@compiled
def refresh(t: Any, slot: int) -> None:
    work_out_chances(t, slot, np.empty(0, np.int64), np.empty(0, np.float32))
