"""A model that also drafts for targets with other tokenizers.

Such a target's session has a twin, which takes its place in the job and grows a tree as any session
does. That tree is then translated. No draft token is sampled, so the p/q rules count it as certain.
"""

import functools
import hashlib
import zlib
from concurrent.futures import Future

import numpy as np
from prometheus_client import CollectorRegistry
from tokenizers import Tokenizer

from draft_service.proposers import Budget
from draft_service.proposers.model import ModelProposer
from draft_service.translation.lexicon import Lexicon
from draft_service.translation.translator import Translator
from draft_service.translation.twin import Twin
from draft_service.trees.tables import Tables
from specserve import v1
from specserve.engine.checkpoint import Checkpoint
from specserve.engine.job import Call, Job
from specserve.engine.sampling.ranker import CANDIDATES
from specserve.engine.sampling.sampler import Samples
from specserve.engine.scheduler import Spans
from specserve.engine.settings import ModelSettings
from specserve.errors import InvalidRequest, SetupError, one_line

_TOKENIZERS = 8  # that are remembered
_MOST_TOKENIZER_BYTES = 2**27


class TranslatingProposer(ModelProposer):
    def __init__(
        self, settings: ModelSettings, found: Future[Checkpoint], registry: CollectorRegistry
    ) -> None:
        super().__init__(settings, found, registry)
        self._translators: dict[bytes, Translator] = {}
        self._twins: dict[int, Twin | None] = {}  # by their originals; None: tokenizer forgotten
        self._sampled: dict[Job, dict[int, Twin]] = {}  # by entry, those whose target adds noise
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
        if not (twins := self._twins_in(job, budgets) if self._twins else None):
            return super().propose(job, tables, gammas, budgets)
        is_noisy = (
            tables.records["is_coupled"][job.slots] * tables.records["temperature"][job.slots]
        )
        self._sampled[job] = {entry: twin for entry, twin in twins.items() if is_noisy[entry]}
        self.sessions.busy |= (keys := {twin.key for twin in twins.values()})
        try:
            self._stand_in(job, twins)
            q = super().propose(job, tables, gammas, budgets)
        finally:
            self.sessions.busy -= keys
            del self._sampled[job]
        for entry, twin in twins.items():
            if (slot := job.slots[entry]) >= 0:
                twin.hand_back(tables, slot, gammas[entry])
                job.slots[entry] = twin.original
        return q

    @functools.cached_property
    def _lexicon(self) -> Lexicon:
        return Lexicon(Tokenizer.from_str(self.loaded.tokenizer.json))

    def _twins_in(self, job: Job, budgets: list[Budget]) -> dict[int, Twin]:
        ahead, twins = {budget.entries.start for budget in budgets if budget.drafts_ahead}, {}
        for entry, slot in enumerate(job.slots.tolist()):
            if slot not in self._twins:
                continue
            if not (twin := self._twins[slot]):
                job.fail(entry, SetupError("this draft no longer has the target's tokenizer"))
            elif entry in ahead:
                job.fail(entry, InvalidRequest("pending needs the target's own tokenizer"))
            else:
                twins[entry] = twin
        return twins

    def _stand_in(self, job: Job, twins: dict[int, Twin]) -> None:
        request, entries = v1.ProposeBatchRequest(), [*twins]
        for twin in twins.values():
            twin.follow(self.sessions, request.batch)
        own = Job([Call(None, [twin.key for twin in twins.values()], lambda _: None, request)])
        self.update(own)
        job.slots[entries] = own.slots
        for index, error in own.failures.items():
            job.fail(entries[index], error)
            self.sessions.release(twins[entries[index]].key)

    def _sample(self, job: Job, tables: Tables, spans: Spans, count: int) -> Samples | None:
        if not (twins := self._sampled.get(job)):
            return self.run(job, spans, count)
        if samples := self.run(job, spans, max(count, CANDIDATES)):
            tokens, scores = samples.tokens[:, :CANDIDATES], samples.scores[:, :CANDIDATES]
            for entry, slot, _, outputs, end in zip(*spans, spans.outputs.cumsum(), strict=True):
                for back in range(1, outputs + 1 if entry in twins else 0):
                    node, row = tables.records["nodes"][slot] - back, end - back
                    twins[entry].add_noise(tables, slot, node, tokens[row], scores[row])
        return samples

    def _open(self, slot: int, opening: v1.Opening) -> None:
        if opening.tokenizer_id:
            owner, number = self.sessions.by_slot[slot].key
            translator = self._translators.get(opening.tokenizer_id)
            self._twins[slot] = Twin(translator, (owner, ~number), slot) if translator else None

    def _release(self, slot: int) -> None:
        if twin := self._twins.pop(slot, None):
            self.sessions.release(twin.key)
