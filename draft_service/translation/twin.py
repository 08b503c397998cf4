"""A target's session again, in the draft's own tokens."""

from dataclasses import dataclass, field

import numpy as np

from draft_service.translation.translator import Path, Translator, likeliest_chain
from draft_service.trees import expansion
from draft_service.trees.tables import Tables
from specserve import v1
from specserve.engine.job import Key
from specserve.engine.sessions import Sessions
from specserve.protocol import noise


@dataclass
class Twin:
    translator: Translator
    key: Key
    original: int  # the slot of the target's session
    _epoch: int = -1  # of that session, when its first `_length` tokens were translated
    _length: int = 0
    _tokens: list[int] = field(default_factory=list)
    _paths: dict[int, Path] = field(default_factory=dict)  # of this round's candidates

    def follow(self, sessions: Sessions, batch: v1.Batch) -> None:
        """Add the entry that brings it up to date. It is greedy: see `add_noise`."""
        record, tokens = sessions.records[self.original], sessions.tokens[self.original]
        if self._epoch != record["epoch"] or self.key not in sessions.slots:
            self._epoch, self._length, self._tokens = record["epoch"], 0, []
        text = self.translator.target.text(tokens[self._length : record["length"]].tolist())
        keep, new = self.translator.draft.extend(self._tokens, text)
        self._tokens[keep:], self._length, self._paths = new, record["length"], {0: ()}
        if not keep:
            prompt = max(0, len(new) - max(0, record["length"] - record["prompt_length"]))
            batch.openings.add(
                entry=len(batch.keeps),
                decoding={"sampling": {"temperature": 0}, "prompt_length": prompt},
                cache_scope=sessions.by_slot[self.original].scope,
                is_planned=bool(record["is_planned"]),
            )
        batch.keeps.append(keep)
        batch.counts.append(len(new))
        batch.tokens.extend(new)

    def add_noise(
        self, tables: Tables, slot: int, node: int, tokens: np.ndarray, scores: np.ndarray
    ) -> None:
        """Rank the tokens after a node as the target will, so far as they correspond to its own."""
        record = tables.records[self.original]
        at = 0 if node < 0 else int(tables.rounds["candidates"][slot, node])
        path = self.translator.path(tables.candidates[slot], at, self._paths)
        position = int(record["length"] + record["skipped"]) + len(path)
        key = noise.key(int(record["seed"]), position, noise.Stream.SHARED)
        scores += record["temperature"] * np.array(self.translator.noise(key, tokens.tolist()))
        order = np.argsort(-scores)
        tokens[:], scores[:] = tokens[order], scores[order]

    def hand_back(self, tables: Tables, slot: int, gamma: int) -> None:
        """Its candidates become those of the target's session."""
        record, tree = tables.records[self.original], tables.candidates[slot]
        paths = self.translator.tree(tree[: tables.rounds["count"][slot]], self._paths, gamma)
        paths = {path: chance for path, chance in paths.items() if max(path) < record["vocab_size"]}
        if not (record["is_planned"] and record["is_coupled"]):
            paths = likeliest_chain(paths)
        places = {path: place for place, path in enumerate([(), *paths])}
        tokens = np.array([path[-1] for path in paths], np.int64)
        parents = np.array([places[path[:-1]] for path in paths], np.int64)
        chances = np.array([*paths.values()], np.float64)
        expansion.graft(tables, self.original, tokens, parents, chances)
