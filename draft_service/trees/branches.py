"""Drafting ahead: a proposal for each likely way in which a pending round may end.

A round ends with a token that was not proposed. The shared noise lets the draft predict that token
just as it predicts any other.
"""

import numpy as np

from draft_service.trees import growth, selection
from draft_service.trees.tables import MAX_WIDTH, UNEXPANDED, Tables
from specserve import v1


def pin_outcomes(tables: Tables, slots: np.ndarray) -> list[int]:
    """Once the pending nodes are expanded, turn the session's chances to what follows them."""
    (slot,) = slots
    tree = tables.candidates[slot, : tables.rounds["count"][slot]]
    is_expanded = tree["node"] != UNEXPANDED
    is_open = ~np.isin(tree["token"], tables.records["ends"][slot])
    (endings,) = (~is_expanded & is_expanded[tree["parent"]] & is_open).nonzero()
    outcomes = endings[np.argsort(-tree["chance"][endings])[:MAX_WIDTH]]
    # The root spreads the work, since a hit needs some depth to count.
    tree["pinned"][0], tree["pinned"][outcomes] = 0, np.sqrt(tree["chance"][outcomes])
    growth.refresh(tables, slot)
    return list(outcomes.tolist())


def pack(
    tables: Tables, slots: np.ndarray, prices: np.ndarray, outcomes: list[int]
) -> list[v1.Branch]:
    tree, branches = tables.candidates[slots[0]], []
    for outcome in outcomes:
        tree["pinned"][outcomes], tree["pinned"][outcome] = 0, 1
        growth.refresh(tables, slots[0])
        _, tokens, parents, chances = (
            a.tolist() for a in selection.pack(tables, slots, prices, outcome)
        )
        path, at = [], outcome
        while at:
            path.append(int(tree["token"][at]))
            at = tree["parent"][at]
        proposal = v1.Proposal(tokens=tokens, parents=parents, probabilities=chances)
        branches.append(v1.Branch(outcome=path[::-1], proposal=proposal))
    return branches
