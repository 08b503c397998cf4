"""Runs one batch: a pass of the model, then sampling."""

import functools
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from specserve import limits, v1
from specserve.engine.kernels.ops import Ops
from specserve.engine.loading import LoadedModel
from specserve.engine.pages import PagePool
from specserve.engine.query import Answer
from specserve.engine.sampler import Draw, Sampler
from specserve.engine.sequence import CachedSequence
from specserve.engine.step import TOKEN, Shape, Span, StepBuffer
from specserve.errors import SetupError

_SHAPES_REMEMBERED = 256
_FULL_SEQUENCES = 256  # by default, the cache is no larger than this many full contexts


class Runner:
    def __init__(self, loaded: LoadedModel, ops: Ops, cache_bytes: int | None = None) -> None:
        self.ops, self._model, self._width = ops, loaded.model, loaded.usable_vocab_size
        self._sampler = Sampler(ops, loaded.vocabulary)
        self._logits = torch.empty((ops.max_rows, loaded.vocab_size), device=ops.device)
        self._replay = functools.lru_cache(_SHAPES_REMEMBERED)(self._capture)

        layers, size = self._model.attention, ops.page_size
        page_bytes = 2 * sum(a.kv_heads * a.head_dim for a in layers) * loaded.dtype.itemsize * size
        per_sequence = -(-(loaded.context_length + limits.MAX_TREE_NODES) // size)
        if cache_bytes is None:
            cache_bytes = min(ops.cache_budget(), _FULL_SEQUENCES * per_sequence * page_bytes)
        pages = cache_bytes // page_bytes
        self.context_length = min(loaded.context_length, pages * size - limits.MAX_TREE_NODES)
        if self.context_length < 2:
            raise SetupError(f"{cache_bytes / 2**30:.3g} GB is too little memory for the cache")
        self.pool = PagePool(pages, size)
        self._cache = ops.cache(layers, pages, loaded.dtype)
        self._steps = StepBuffer(ops, per_sequence)

    def new_sequence(self, scope: bytes) -> CachedSequence:
        return CachedSequence(self.pool, self._cache.move, scope)

    @torch.inference_mode()
    def run(self, spans: Sequence[Span], draws: Sequence[Draw]) -> list[Answer]:
        """`draws` belong, in order, to the spans that have outputs."""
        started = time.perf_counter()
        logits = self.forward(spans)
        computed = time.perf_counter()
        if not draws:
            return []
        self._sampler.sample(logits, draws)
        steps = 1
        while following := [draw for draw in draws if draw.query.further_steps >= steps]:
            self._follow_best(following)
            steps += 1

        answers = self._sampler.collect(draws)
        report = v1.Pass(
            rows=sum(span.rows for span in spans),
            sequences=len(spans),
            steps=steps,
            model_ms=(computed - started) * 1000,
            sampling_ms=(time.perf_counter() - computed) * 1000,
        )
        for draw, answer in zip(draws, answers, strict=True):
            answer.last_pass = report
            if further := draw.query.further_steps:  # only now does the host learn those tokens
                draw.sequence.tree.tokens[-further:] = [
                    row[0] for row in answer.tokens[-further - 1 : -1]
                ]
        return answers

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span], tokens: Tensor | None = None) -> Tensor:
        """The logits that the spans ask for. `tokens`, already on the device, replace theirs."""
        shape = self._steps.write(spans)
        if tokens is not None:
            self._steps.view(shape).rows[: len(tokens), TOKEN] = tokens
        self._replay(shape)()
        for span in spans:
            span.sequence.computed += span.rows
            span.sequence.publish()
        return self._logits[: sum(span.outputs for span in spans), : self._width]

    def _follow_best(self, draws: Sequence[Draw]) -> None:
        picks = []
        for draw in draws:
            ranking, rows = draw.rankings[-1]
            picks.append(ranking.tokens[rows.stop - 1, 0])
            draw.sequence.tree.add(0, parent=len(draw.sequence.tree) - 1)
        logits = self.forward([Span(draw.sequence, 1, 1) for draw in draws], torch.stack(picks))
        self._sampler.sample(logits, draws)

    def _capture(self, shape: Shape) -> Callable[[], None]:
        step, logits = self._steps.view(shape), self._logits[: shape.outputs]
        forward = functools.partial(self._model.forward, step, self._cache, logits)
        return self.ops.capture(forward) if self._model.only_uses_ops else forward
