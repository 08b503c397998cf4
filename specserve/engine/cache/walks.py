"""Tells recurrent layers which tokens to take in, in what order, and from which state.

A walk first takes in the logged tokens that were kept, and then the pass's rows. It saves the state
before the last token. A node that does not follow the row before it starts from there again.
"""

from typing import Any

from specserve.engine.compiling import compiled, helper
from specserve.engine.kernels.step import BLANK, NONE
from specserve.protocol.limits import MAX_TREE_NODES
from specserve.protocol.proposals import ROOT

_LAST = MAX_TREE_NODES  # the last token's entry in the log. A node's is its number.
_LOST = ROOT - 1  # in place of the node that the walk stands at
MOST_WORDS = 5 * (MAX_TREE_NODES + 2)  # that a row can need


@helper
def _line(out: Any, at: int, load: int, row: int, entry: int) -> int:
    out[at], out[at + 1], out[at + 2], out[at + 3], out[at + 4] = load, row, entry, NONE, NONE
    return at + 5


@helper
def _next_node(nodes: int, after: int) -> int:
    """The lowest bit above that one."""
    node = after + 1
    while node < _LAST and not nodes >> node & 1:
        node += 1
    return node


@helper
def _walk(session: Any, row: int, count: int, out: Any, at: int) -> int:
    start, last = session.computed, session.length - 1
    load, goal = session.state if session.committed else BLANK, min(start + count, last)
    node = ROOT
    for place in range(session.committed, goal):
        if place < start:
            at = _line(out, at, load, NONE, _LAST if node == ROOT else node)
            node = _next_node(session.kept, node)
        else:
            at = _line(out, at, load, row + place - start, NONE)
        load = NONE
        if place + 1 == goal:
            out[at - 2] = session.state
        for index in range(len(session.snapshots)):
            if session.snapshots[index, 0] == place + 1:
                out[at - 1], session.snapshots[index, 0] = session.snapshots[index, 1], 0
    session.committed, session.floor = goal, max(goal, session.floor)

    tip = _LOST
    for place in range(max(start, last), start + count):
        node = place - session.length
        if node != ROOT and tip != session.parents[node]:
            at, load = _line(out, at, session.state if goal else BLANK, NONE, _LAST), NONE
            for ancestor in range(node):
                if session.lineages[node] >> ancestor & 1:
                    at = _line(out, at, NONE, NONE, ancestor)
        at = _line(out, at, load, row + place - start, _LAST if node == ROOT else node)
        load, tip = NONE, node
    return at


@compiled
def describe(records: Any, slots: Any, counts: Any, walks: Any, out: Any, at: int) -> int:
    """Fill `walks`, and write their lines into `out` from `at` on. Returns where they end."""
    walks[:], row = 0, 0
    for entry, slot in enumerate(slots):
        end = _walk(records[slot], row, counts[entry], out, at)
        walks[3 * entry], walks[3 * entry + 1] = at, (end - at) // 5
        walks[3 * entry + 2], row, at = records[slot].state, row + counts[entry], end
    return at
