"""A model that also drafts for targets with other tokenizers.

Such a target's session has a *twin*, which holds the same text in the draft's own tokens. The twin
grows a tree as any session does, and that tree is translated. No draft token is sampled, so the
p/q rules count each as certain.
"""

import functools
import hashlib
import zlib
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
from prometheus_client import CollectorRegistry
from tokenizers import Tokenizer

from draft_service.proposers import Budget
from draft_service.proposers.model import ModelProposer
from draft_service.translation.lexicon import Lexicon
from draft_service.translation.translator import Path, Translator, likeliest_chain
from draft_service.trees import expansion
from draft_service.trees.tables import Tables
from specserve import v1
from specserve.engine.checkpoint import Checkpoint
from specserve.engine.job import Call, Job, Key
from specserve.engine.sampling.ranker import CANDIDATES
from specserve.engine.sampling.sampler import Samples
from specserve.engine.scheduler import Spans
from specserve.engine.settings import ModelSettings
from specserve.errors import InvalidRequest, SetupError, one_line
from specserve.protocol import noise

_TOKENIZERS = 8  # that are remembered
_MOST_TOKENIZER_BYTES = 2**27


@dataclass
class _Twin:
    translator: Translator | None  # None if the draft has forgotten it
    key: Key
    of: int  # the slot of the target's session
    epoch: int = -1  # of that session, when its first `length` tokens were translated
    length: int = 0
    tokens: list[int] = field(default_factory=list)
    paths: dict[int, Path] = field(default_factory=dict)  # of this round's candidates


class TranslatingProposer(ModelProposer):
    def __init__(
        self, settings: ModelSettings, found: Future[Checkpoint], registry: CollectorRegistry
    ) -> None:
        super().__init__(settings, found, registry)
        self._translators: dict[bytes, Translator] = {}
        self._twins: dict[int, _Twin] = {}  # by the slot of the target's session
        self._drafting: dict[int, _Twin] = {}  # by their own, while they are in a job
        self.sessions.on_open.append(self._open)
        self.sessions.on_release.append(self._release)

    def introduce(self, tokenizer: bytes) -> bytes:
        name = hashlib.sha256(tokenizer).digest()[:8]
        if not (translator := self._translators.get(name)):
            try:
                text = zlib.decompressobj().decompress(tokenizer, _MOST_TOKENIZER_BYTES)
                translator = Translator(self._lexicon, Lexicon(Tokenizer.from_buffer(text)))
            except Exception as error:  # tokenizers has no class of its own
                raise InvalidRequest(f"tokenizer cannot be read: {one_line(error)}") from None
        self._translators = dict([*self._translators.items(), (name, translator)][-_TOKENIZERS:])
        return name

    def propose(
        self, job: Job, tables: Tables, gammas: np.ndarray, budgets: list[Budget]
    ) -> np.ndarray | None:
        for budget in budgets:
            if budget.drafts_ahead and job.slots[entry := budget.entries.start] in self._twins:
                job.fail(entry, InvalidRequest("pending needs the target's own tokenizer"))
        slots = job.slots.tolist() if self._twins else ()
        twins = {
            entry: self._twins[slot] for entry, slot in enumerate(slots) if slot in self._twins
        }
        if not twins:
            return super().propose(job, tables, gammas, budgets)
        keys, own = {twin.key for twin in twins.values()}, {}
        self.sessions.busy |= keys
        try:
            self._update_twins(job, twins)
            self._drafting |= (own := {s: t for e, t in twins.items() if (s := job.slots[e]) >= 0})
            q = super().propose(job, tables, gammas, budgets)
        finally:
            self.sessions.busy -= keys
            for slot in own:
                del self._drafting[slot]
        for entry, twin in twins.items():
            if (slot := job.slots[entry]) >= 0:
                self._translate(tables, slot, twin, gammas[entry])
                job.slots[entry] = twin.of
        return q

    @functools.cached_property
    def _lexicon(self) -> Lexicon:
        return Lexicon(Tokenizer.from_str(self.loaded.tokenizer.json))

    def _update_twins(self, job: Job, twins: dict[int, _Twin]) -> None:
        """They take their sessions' places in the job."""
        request = v1.ProposeBatchRequest()
        for twin in twins.values():
            self._add_text(twin, request.batch)
        own = Job([Call(None, [twin.key for twin in twins.values()], lambda _: None, request)])
        self.update(own)
        job.slots[[*twins]] = own.slots
        for index, (entry, twin) in enumerate(twins.items()):
            twin.paths = {0: ()}
            if not twin.translator:
                job.fail(entry, SetupError("this draft no longer has the target's tokenizer"))
            elif error := own.failures.get(index):
                twin.epoch = -1
                job.fail(entry, error)

    def _add_text(self, twin: _Twin, batch: v1.Batch) -> None:
        sessions, keep, new = self.sessions, 0, list[int]()
        record, tokens = sessions.records[twin.of], sessions.tokens[twin.of]
        if twin.epoch != record["epoch"] or twin.key not in sessions.slots:
            twin.epoch, twin.length, twin.tokens = record["epoch"], 0, []
        if twin.translator:
            text = twin.translator.target.text(tokens[twin.length : record["length"]].tolist())
            keep, new = self._lexicon.extend(twin.tokens, text)
        twin.tokens[keep:], twin.length = new, record["length"]
        if not keep:  # it is greedy, and the target's noise is added afterwards
            prompt = max(0, len(new) - max(0, record["length"] - record["prompt_length"]))
            batch.openings.add(
                entry=len(batch.keeps),
                decoding={"sampling": {"temperature": 0}, "prompt_length": prompt},
                cache_scope=sessions.by_slot[twin.of].scope,
                is_planned=bool(record["is_planned"]),
            )
        batch.keeps.append(keep)
        batch.counts.append(len(new))
        batch.tokens.extend(new)

    def _sample(self, job: Job, tables: Tables, spans: Spans, count: int) -> Samples | None:
        """Rank a twin's candidates as the target will, so far as the tokens correspond."""
        records, sampled = tables.records, []
        for index, slot in enumerate(spans.slots.tolist() if self._drafting else ()):
            if (twin := self._drafting.get(slot)) and records["is_coupled"][twin.of]:
                sampled += [(index, slot, twin)] * bool(records["temperature"][twin.of])
        samples = self.run(job, spans, max(count, CANDIDATES) if sampled else count)
        ends = spans.outputs.cumsum()
        for index, slot, twin in sampled:
            for back in range(1, spans.outputs[index] + 1 if samples else 0):
                node = records["nodes"][slot] - back
                at = 0 if node < 0 else int(tables.rounds["candidates"][slot, node])
                assert samples and twin.translator
                path = twin.translator.path(tables.candidates[slot], at, twin.paths)
                record, row = records[twin.of], ends[index] - back
                position = int(record["length"] + record["skipped"]) + len(path)
                key = noise.key(int(record["seed"]), position, noise.Stream.SHARED)
                tokens, scores = samples.tokens[row, :CANDIDATES], samples.scores[row, :CANDIDATES]
                scores += record["temperature"] * np.array(
                    twin.translator.noise(key, tokens.tolist())
                )
                order = np.argsort(-scores)
                tokens[:], scores[:] = tokens[order], scores[order]
        return samples

    def _translate(self, tables: Tables, slot: int, twin: _Twin, gamma: int) -> None:
        assert twin.translator
        record, tree = tables.records[twin.of], tables.candidates[slot]
        paths = twin.translator.tree(tree[: tables.rounds["count"][slot]], twin.paths, gamma)
        paths = {path: chance for path, chance in paths.items() if max(path) < record["vocab_size"]}
        if not (record["is_planned"] and record["is_coupled"]):
            paths = likeliest_chain(paths)
        places = {path: place for place, path in enumerate([(), *paths])}
        tokens = np.array([path[-1] for path in paths], np.int64)
        parents = np.array([places[path[:-1]] for path in paths], np.int64)
        expansion.graft(tables, twin.of, tokens, parents, np.array([*paths.values()], np.float64))

    def _open(self, slot: int, opening: v1.Opening) -> None:
        if name := opening.tokenizer_id:
            owner, number = self.sessions.by_slot[slot].key
            self._twins[slot] = _Twin(self._translators.get(name), (owner, ~number), slot)

    def _release(self, slot: int) -> None:
        if twin := self._twins.pop(slot, None):
            self.sessions.release(twin.key)
