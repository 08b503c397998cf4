"""Turns the logits of a pass into samples. Its launches do not grow with the batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from specserve.engine.compiling import compiled, helper
from specserve.engine.job import Job
from specserve.engine.kernels.ops import Ops
from specserve.engine.kernels.splitmix import GOLDEN, mix
from specserve.engine.sampling import adjustments, residuals
from specserve.engine.sampling.logprobs import Logprobs
from specserve.engine.sampling.masks import GrammarMasks
from specserve.engine.sampling.ranker import CANDIDATES, Ranker
from specserve.engine.scheduler import Spans
from specserve.engine.sessions import Sessions
from specserve.grammar import Grammars
from specserve.protocol import noise
from specserve.protocol.limits import MAX_SUPPORT, MAX_TREE_NODES
from specserve.protocol.logprobs import LOGPROBS

_BIASES, _PENALISES, _MASKS, _REPORTS = 1, 2, 4, 8
_SHARED, _DRAFT, _STREAMS = int(noise.Stream.SHARED), int(noise.Stream.DRAFT), len(noise.Stream)


class Samples(NamedTuple):
    """A row for each output. The first three are as in `Ranking`."""

    tokens: np.ndarray
    scores: np.ndarray
    probabilities: np.ndarray
    acceptance: np.ndarray | None  # if there was a q; the first token is then the correction
    logprobs: np.ndarray | None  # if any session asks for them

    @staticmethod
    def join(parts: "list[Samples]") -> "Samples":
        if len(parts) == 1:
            return parts[0]

        def column(index: int, dtype: Any) -> Any:
            if all(part[index] is None for part in parts):
                return None
            return np.concatenate(
                [np.zeros(len(p.tokens), dtype) if p[index] is None else p[index] for p in parts]
            )

        return Samples(*map(column, range(5), (None, None, None, np.float32, LOGPROBS)))


class Sampler:
    def __init__(
        self, ops: Ops, sessions: Sessions, grammars: Grammars, logits: Tensor, is_draft: bool
    ) -> None:
        self._ops, self._sessions, self._logits, self._is_draft = ops, sessions, logits, is_draft
        self._ranker = Ranker(ops, logits)
        self.masks = GrammarMasks(ops, sessions, grammars, logits)
        self._rows = np.zeros((ops.max_rows, 2), np.int64)

    def warm_up(self) -> None:
        self._ranker.capture_all((1, CANDIDATES, MAX_SUPPORT) if self._is_draft else (1,))
        self.masks.warm_up()

    def sample(
        self, job: Job, spans: Spans, count: int, q: np.ndarray | None
    ) -> tuple[list[Tensor], Callable[[list[np.ndarray]], Samples]]:
        """The tensors to download, and a function that makes samples of them."""
        ops, logits, sessions, ranker = self._ops, self._logits, self._sessions, self._ranker
        size, needs = _describe(
            *(sessions.records, spans.slots, spans.outputs, self._is_draft),
            *(self._rows, ranker.settings, ranker.keys),
        )
        rows = self._rows[:size]
        logprobs = Logprobs(ops, sessions.records, rows, logits) if needs & _REPORTS else None
        if needs & _BIASES:
            adjustments.add_biases(ops, sessions, rows, logits)
        if needs & _PENALISES:
            adjustments.penalise(ops, sessions, rows, logits)
        if needs & _MASKS:
            self.masks.apply(job, spans)

        ranked = ranker.rank(size, count)
        tensors, picks = [ranked.packed], ranked.ranking.tokens
        if q is not None:
            q, packed = q[:size], ranked.packed.clone()  # the residuals are ranked in its place
            picks, p = residuals.correct(ops, ranker, logits, ranked.ranking, q)
            tensors = [packed, picks, p]
        if logprobs:
            tensors += logprobs.pick(picks)

        def read(arrays: list[np.ndarray]) -> Samples:
            tokens, scores, probabilities = ranked.unpack(arrays[0], size)
            reported, acceptance = logprobs.read(arrays) if logprobs else None, None
            if q is not None:
                tokens, acceptance = arrays[1], residuals.acceptance(q, arrays[2])
            return Samples(tokens, scores, probabilities, acceptance, reported)

        return tensors, read


@helper
def _key(seed: Any, position: int, stream: int) -> Any:
    """`noise.key`, in words that wrap around."""
    step = np.uint64(position * _STREAMS + stream) * GOLDEN
    return np.int64(mix(mix(seed + GOLDEN) + step) >> np.uint64(1))


@compiled
def _describe(
    records: Any, slots: Any, outputs: Any, is_draft: bool, rows: Any, settings: Any, keys: Any
) -> Any:
    """For each output: its slot and the node that it follows, its filters, and its noise."""
    row = needs = 0
    for entry, slot in enumerate(slots):
        session = records[slot]
        start, stream, top_k = session.length + session.skipped, _SHARED, session.top_k
        if is_draft and not session.is_coupled:
            # Fresh noise each round: discarded draft tokens have used theirs.
            start, stream = start * (MAX_TREE_NODES + 1), _DRAFT
            # q is cut to what can be sent. One more candidate shows whether ties let others in.
            top_k = min(top_k if top_k else MAX_SUPPORT, MAX_SUPPORT - 1)
        for node in range(session.nodes - outputs[entry], session.nodes):
            rows[row, 0], rows[row, 1] = slot, node
            settings[row, 0], settings[row, 1] = session.temperature, top_k
            settings[row, 2], settings[row, 3] = session.top_p, session.min_p
            keys[row] = _key(
                session.seed, start + (session.depths[node] if node >= 0 else 0), stream
            )
            row += 1
        if outputs[entry]:
            is_short = session.length - session.prompt_length < session.min_tokens
            needs |= _BIASES * (session.has_bias or is_short) | _PENALISES * session.penalises
            needs |= _MASKS * session.has_grammar
            needs |= _REPORTS * (session.logprobs >= 0 and not is_draft)
    return row, needs
