"""The arrays that hold every session's candidates: the tokens that it could draft this round.

Candidates form a tree, whose root stands for the session's last token. One is *expanded* once the
model has computed what may follow it.
"""

import functools
import hashlib
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from draft_service.trees import calibration, memory, suffix_index
from specserve import v1
from specserve.engine.rows import Rows
from specserve.engine.sessions import Sessions
from specserve.protocol.limits import MAX_SESSIONS, MAX_TREE_NODES

CAPACITY = 512  # candidates of one session
MAX_WIDTH = 10  # that are expanded in one step
NONE, UNEXPANDED = -1, -2
CANDIDATE = np.dtype(
    [
        ("token", "u4"),
        *((name, "i2") for name in ("parent", "child", "sibling", "depth")),
        ("node", "i2"),  # in the session's own tree, or UNEXPANDED
        ("place", "i2"),  # in the proposal
        ("is_looked_up", "?"),
        ("is_drawn", "?"),  # it is sent, whatever it is worth
        ("is_chosen", "?"),
        ("given_parent", "f4"),  # the chance that it is kept if its parent is
        ("chance", "f4"),  # that its whole path is kept
        ("pinned", "f4"),  # unless negative: this stands for its chance, and it is not sent
        ("evidence", "f4", len(calibration.WEIGHTS)),
    ],
    align=True,
)
ROUND = np.dtype(
    [
        *((name, "i8") for name in ("epoch", "length", "count", "gamma", "wanted_count")),
        ("scope", "u8"),  # the key to its part of the memory
        ("tip", "i8"),  # a chain's last candidate
        ("is_chain", "?"),
        ("wanted", "i2", MAX_WIDTH),  # for the next step to expand
        ("candidates", "i2", MAX_TREE_NODES),  # by node
    ],
    align=True,
)
SHARED = np.dtype(
    [
        ("weights", "f8", len(calibration.WEIGHTS)),
        ("first_choice", "f8"),
        ("remembered", "i8"),  # tokens, ever
        ("is_serial", "?"),  # the model cannot expand a node in the same step as its parent
        ("ending", "i8", suffix_index.LONGEST_MATCH),  # scratch, as is the next
        ("found", "i8", (suffix_index.MOST_MATCHES + memory.MOST_RECALLED, 2)),
    ],
    align=True,
)


class Tables(NamedTuple):
    records: np.ndarray
    tokens: np.ndarray
    rounds: np.ndarray
    candidates: np.ndarray
    heads: np.ndarray
    links: np.ndarray
    shared: np.ndarray
    memory: np.ndarray


def open_tables(sessions: Sessions) -> Tables:
    links, shared = Rows(2 * sessions.context_length, np.int32), np.zeros(1, SHARED)
    sessions.on_release.append(links.forget)
    shared["weights"], shared["first_choice"] = calibration.WEIGHTS, calibration.FIRST_CHOICE
    tables = Tables(
        records=sessions.records,
        tokens=sessions.tokens,
        rounds=np.zeros(MAX_SESSIONS, ROUND),
        candidates=Rows(CAPACITY, CANDIDATE).array,
        heads=Rows(suffix_index.BUCKETS, np.int32).array,
        links=links.array,
        shared=shared,
        memory=np.zeros(memory.TOKENS, memory.PLACE),
    )
    sessions.on_open.append(functools.partial(_give_key, tables, secrets.token_bytes(16)))
    sessions.on_release.insert(0, functools.partial(remember, tables))  # while it has its tokens
    return tables


def _give_key(tables: Tables, secret: bytes, slot: int, opening: v1.Opening) -> None:
    digest = hashlib.blake2b(opening.cache_scope, digest_size=8, key=secret).digest()
    tables.rounds["scope"][slot] = int.from_bytes(digest)


def remember(tables: Tables, slot: int, last: Sequence[int] = ()) -> None:
    """As a session ends: its output with the `last` tokens, and enough of the prompt to find it."""
    record, state, shared = tables.records[slot], tables.rounds[slot], tables.shared[0]
    length, ending = record["length"], np.array(last, np.uint32)
    if state["epoch"] == record["epoch"] and length + len(ending) > record["prompt_length"]:
        start = max(0, record["prompt_length"] - suffix_index.LONGEST_MATCH)
        tokens = np.append(tables.tokens[slot, start:length], ending)
        memory.remember(tables.memory, shared["remembered"], state["scope"], tokens)
        shared["remembered"] += len(tokens)
        state["epoch"] = -1  # once
