"""A session as a record of numbers, and the kernels that bring a batch of them up to date.

Position i of a session holds its token i, and the nodes of its tree follow. The first `computed`
positions are in the KV cache, so rolling back is lowering `computed`.
"""

from typing import Any

import numpy as np

from specserve.engine.compiling import compiled, helper
from specserve.protocol.decoding import RANGES
from specserve.protocol.limits import MAX_TREE_NODES
from specserve.protocol.proposals import ROOT

SETTINGS = [
    *((name, "f4") for name, _ in RANGES),
    *((name, "i8") for name in ("top_k", "prompt_length", "min_tokens")),
    ("seed", "u8"),
    ("penalises", "?"),
]
ENDS = 4  # end tokens that a draft knows not to go on after
SESSION = np.dtype(
    [
        *((name, "i8") for name in ("length", "computed", "nodes", "vocab_size", "skipped")),
        ("epoch", "i8"),  # changes whenever tokens are taken away
        ("pages", "i8"),  # in its block table
        ("sealed", "i8"),  # leading pages that others may share, and so are never written
        ("floor", "i8"),  # the least that `computed` can go back to, short of starting again
        *((name, "i8") for name in ("slid", "held")),  # the range of pages in its window
        ("state", "i8"),  # the slot of its recurrent state
        ("committed", "i8"),  # tokens that this state has taken in
        ("kept", "i8"),  # bit i: node i has become a token that the state is yet to take in
        ("snapshots", "i8", (3, 2)),  # that the next pass takes: a position, and a slot
        ("reused", "i8"),  # tokens that came from the prefix cache
        ("logprobs", "i8"),  # -1: none
        ("tenant", "i8"),
        ("priority", "i8"),
        *((name, "f8") for name in ("opened", "last_used", "last_served")),
        *SETTINGS,
        *((name, "?") for name in ("is_coupled", "is_planned", "has_bias", "has_grammar")),
        ("ends", "i8", ENDS),
        ("tree", "u4", MAX_TREE_NODES),
        ("parents", "i1", MAX_TREE_NODES),
        ("depths", "i1", MAX_TREE_NODES),
        ("lineages", "i8", MAX_TREE_NODES),  # bit i: node i is this one or an ancestor
    ],
    align=True,
)
# What may be wrong with an entry.
UNKNOWN, BAD_LENGTH, BAD_TOKEN, BAD_NODE, BAD_PARENT, TWINS, TOO_DEEP, NO_CHAIN = range(1, 9)


@helper
def add_node(session: Any, token: int, parent: int) -> int:
    node: int = session.nodes
    session.tree[node], session.parents[node] = token, parent
    session.depths[node] = 1 if parent == ROOT else session.depths[parent] + 1
    session.lineages[node] = (0 if parent == ROOT else session.lineages[parent]) | 1 << node
    session.nodes += 1
    return node


@compiled
def append(
    records: Any, tokens: Any, slots: Any, keeps: Any, counts: Any, new: Any, faults: Any
) -> Any:
    """Keep and add tokens. Those that were drafted are computed already, and only move into place.

    Returns the moves, as rows of (slot, from, to). An entry with a fault changes nothing.
    """
    moves, moved, end = np.empty((len(new), 3), np.int64), 0, 0
    for entry, slot in enumerate(slots):
        added, keep, end = new[end : end + counts[entry]], keeps[entry], end + counts[entry]
        if slot < 0:
            continue
        session, length = records[slot], keep + len(added)
        if not 0 < length <= tokens.shape[1]:
            faults[entry] = BAD_LENGTH
        elif session.length < keep:
            faults[entry] = UNKNOWN
        for token in added:
            if token >= session.vocab_size:
                faults[entry] = BAD_TOKEN
        if faults[entry]:
            continue

        if keep < session.length:
            session.nodes, session.epoch = 0, session.epoch + 1
        place, parent = keep, ROOT
        for node in range(min(session.nodes, session.computed - keep)):
            is_next = place < length - 1 and session.tree[node] == added[place - keep]
            if is_next and session.parents[node] == parent:
                if keep + node != place:
                    moves[moved, 0], moves[moved, 1], moves[moved, 2] = slot, keep + node, place
                    moved += 1
                place, parent, session.kept = place + 1, node, session.lineages[node]
        for index, token in enumerate(added):
            tokens[slot, keep + index] = token
        # The last token's logits are about to be needed.
        session.computed = min(session.computed, place, length - 1)
        session.length, session.nodes = length, 0
    return moves[:moved]


@compiled
def plant(
    records: Any, limit: int, slots: Any, sizes: Any, tokens: Any, parents: Any, faults: Any
) -> None:
    """Give each session a tree from the wire. No draft is trusted."""
    end = 0
    for entry, slot in enumerate(slots):
        start, end = end, end + sizes[entry]
        if slot < 0:
            continue
        session = records[slot]
        for node in range(sizes[entry]):
            token, parent = tokens[start + node], parents[start + node]
            if token >= session.vocab_size:
                faults[entry] = BAD_NODE
            elif not ROOT <= parent < node:
                faults[entry] = BAD_PARENT
            elif not session.is_coupled and parent != node - 1:
                faults[entry] = NO_CHAIN
            for other in range(node):
                if session.tree[other] == token and session.parents[other] == parent:
                    faults[entry] = TWINS
            if faults[entry]:
                break
            if session.length + session.depths[add_node(session, token, parent)] > limit:
                faults[entry] = TOO_DEEP


@compiled
def touch(records: Any, slots: Any, now: float) -> None:
    for slot in slots:
        if slot >= 0:
            records[slot].last_used = now


@compiled
def survey(records: Any, slots: Any) -> tuple[bool, bool, bool]:
    """Whether any session is planned, any has a p/q rule, and any of those samples."""
    plans = has_q = samples_q = False
    for slot in slots:
        if slot >= 0:
            session = records[slot]
            plans, has_q = plans or session.is_planned, has_q or not session.is_coupled
            samples_q = samples_q or (not session.is_coupled and session.temperature > 0)
    return plans, has_q, samples_q
