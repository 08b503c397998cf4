"""Spends one budget of rows on the likeliest candidates of a whole batch. `t` is the `Tables`.

`prices[i]` is what verifying i + 1 nodes costs, in tokens.
"""

from typing import Any

import numpy as np

from draft_service.trees.growth import can_extend
from draft_service.trees.tables import MAX_WIDTH, NONE, UNEXPANDED
from specserve.engine.compiling import compiled, helper
from specserve.engine.records import add_node
from specserve.protocol.limits import MAX_TREE_NODES
from specserve.protocol.proposals import ROOT

_NEGLIGIBLE = 0.015  # a chance too small to be worth even a free row
_SECOND_CHOICE = 0.6  # what the model's other choices get of the chance that its first leaves
_LEVELS = 1024  # of chance, which are counted in place of sorting
_DRAWN = _LEVELS - 1


@helper
def _level(chance: float) -> int:
    return min(int(chance * _LEVELS), _DRAWN - 1)


@helper
def _level_of(candidate: Any) -> int:
    """0 for one that is never sent."""
    if candidate.is_drawn:
        return _DRAWN
    return (
        _level(candidate.chance) if candidate.pinned < 0 and candidate.chance > _NEGLIGIBLE else 0
    )


@helper
def _tally(t: Any, slots: Any, counts: Any) -> None:
    for slot in slots:
        if slot >= 0 and t.records[slot].is_planned:
            for at in range(1, t.rounds[slot].count):
                counts[_level_of(t.candidates[slot, at])] += 1


@helper
def _best_size(counts: Any, prices: Any) -> tuple[int, int, int, float]:
    """How many to send, the last one's level, how many of that level, and the tokens gained."""
    size, total, best = 0, 0.0, (0, _LEVELS, 0, 0.0)
    for level in range(_DRAWN, 0, -1):
        for taken in range(min(counts[level], len(prices) - size)):
            size, total = size + 1, total + (level + 0.5) / _LEVELS
            if total - prices[size - 1] > best[3] or level == _DRAWN:
                best = (size, level, taken + 1, total - prices[size - 1])
    return best


@helper
def _want(t: Any, slot: int, needed: float, counts: Any) -> None:
    """A tree's likeliest unexpanded candidates. `counts` gains their expected children."""
    session, state, tree = t.records[slot], t.rounds[slot], t.candidates[slot]
    most, first = min(MAX_WIDTH, MAX_TREE_NODES - session.nodes), t.shared[0].first_choice
    for at in range(1, state.count):
        each = tree[at]
        if t.shared[0].is_serial and tree[each.parent].node == UNEXPANDED:
            continue
        if each.node == UNEXPANDED and each.chance > needed and can_extend(session, state, each):
            place, state.wanted_count = state.wanted_count, min(most, state.wanted_count + 1)
            while place and tree[state.wanted[place - 1]].chance < each.chance:
                state.wanted[min(place, most - 1)], place = state.wanted[place - 1], place - 1
            if place < most:
                state.wanted[place] = at
    for at in state.wanted[: state.wanted_count]:
        unknown, child = 1.0, tree[at].child
        while child != NONE:  # lookup has accounted for these
            unknown, child = unknown - tree[child].given_parent, tree[child].sibling
        unknown = max(0.0, unknown) * tree[at].chance
        counts[_level(unknown * first)] += 1
        counts[_level(unknown * (1 - first) * _SECOND_CHOICE)] += not state.is_chain


@compiled
def choose(t: Any, slots: Any, prices: Any, row_price: float, is_late: bool) -> tuple[int, float]:
    """Mark what the next step should expand. Returns its rows, and its gain in tokens."""
    counts, rows, is_needed = np.zeros(_LEVELS, np.int32), 0, False
    _tally(t, slots, counts)
    size, level, _, before = _best_size(counts, prices)
    # A new node either pays for one more row, or displaces the weakest that may be left out.
    bar = prices[size] - (prices[size - 1] if size else 0) if size < len(prices) else np.inf
    bar = min(bar, level / _LEVELS) if level < _DRAWN else bar
    needed = max((bar + row_price) / t.shared[0].first_choice, _NEGLIGIBLE)
    for slot in slots:
        if slot < 0:
            continue
        state, tree = t.rounds[slot], t.candidates[slot]
        state.wanted_count = 0
        if is_late:
            continue
        if t.records[slot].is_planned:
            _want(t, slot, needed, counts)
        elif state.tip > 0 and tree[state.tip].depth < state.gamma:
            state.wanted[0], state.wanted_count, is_needed = state.tip, 1, True
        rows += state.wanted_count
    return rows, np.inf if is_needed else _best_size(counts, prices)[3] - before


@compiled
def commit(t: Any, slots: Any) -> Any:
    """Make the marked candidates nodes of their sessions. Returns how many each has gained."""
    added = np.zeros(len(slots), np.int64)
    for entry, slot in enumerate(slots):
        if slot >= 0:
            state, tree = t.rounds[slot], t.candidates[slot]
            for at in state.wanted[: state.wanted_count]:
                tree[at].node = add_node(
                    t.records[slot], tree[at].token, tree[tree[at].parent].node
                )
                state.candidates[tree[at].node] = at
            added[entry] = state.wanted_count
    return added


@compiled
def pack(t: Any, slots: Any, prices: Any, root: int) -> Any:
    """The proposals below `root`: sizes, tokens, parents and probabilities.

    Depth first and likeliest first, so that the path most often kept need not move in the cache.
    """
    counts = np.zeros(_LEVELS, np.int32)
    _tally(t, slots, counts)
    _, lowest, left, _ = _best_size(counts, prices)
    sizes, used = np.zeros(len(slots), np.int64), 0
    nodes = np.empty((2, len(slots) * MAX_TREE_NODES), np.int64)
    probabilities = np.empty(len(slots) * MAX_TREE_NODES, np.float32)
    for entry, slot in enumerate(slots):
        if slot < 0:
            continue
        tree, is_planned = t.candidates[slot], t.records[slot].is_planned
        for at in range(1, t.rounds[slot].count):
            level = _level_of(tree[at])
            is_tied = is_planned and level == lowest and left > 0
            tree[at].is_chosen = tree[at].is_drawn or is_tied or (is_planned and level > lowest)
            left -= is_tied

        at, tree[root].place = root, ROOT
        while at != tree[root].parent and sizes[entry] < MAX_TREE_NODES:
            best, child = NONE, tree[at].child
            while child != NONE:
                if tree[child].is_chosen and (
                    best == NONE or tree[child].chance > tree[best].chance
                ):
                    best = child
                child = tree[child].sibling
            if best == NONE:
                at = tree[at].parent
                continue
            nodes[0, used], nodes[1, used] = tree[best].token, tree[at].place
            probabilities[used] = tree[best].given_parent
            tree[best].place, tree[best].is_chosen, at = sizes[entry], False, best
            sizes[entry], used = sizes[entry] + 1, used + 1
    return sizes, nodes[0, :used], nodes[1, :used], probabilities[:used]
