"""Runs one batch: a pass of the model, then sampling."""

import functools
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from specserve import v1
from specserve.engine.cache.pages import PagePool
from specserve.engine.cache.sequence import CachedSequence
from specserve.engine.kernels.ops import Ops
from specserve.engine.kernels.step import Shape
from specserve.engine.loader import LoadedModel
from specserve.engine.query import Answer, Query
from specserve.engine.sampling.sampler import Draw, Sampler
from specserve.engine.step_buffer import Span, StepBuffer
from specserve.errors import SetupError
from specserve.protocol import limits
from specserve.protocol.decoding import read_decoding

_SHAPES_REMEMBERED = 256


class Runner:
    def __init__(self, loaded: LoadedModel, ops: Ops, pages: int) -> None:
        slots = pages * ops.page_size
        self.context_length = min(loaded.context_length, slots - limits.MAX_TREE_NODES)
        if self.context_length < 2:
            raise SetupError(f"too little memory is left for the cache of {loaded.name}")
        self.ops, self._model = ops, loaded.model
        self.pool = PagePool(pages, ops.page_size)
        self._cache = ops.cache(loaded.model.attention, pages, loaded.dtype)

        devices = {ops.device, *(spec.device for spec in loaded.model.attention)}
        self._steps = StepBuffer(ops, devices, self.context_length + limits.MAX_TREE_NODES)
        self._logits = torch.empty((ops.max_rows, loaded.vocab_size), device=ops.device)
        self._usable_logits = self._logits[:, : loaded.usable_vocab_size]
        self._sampler = Sampler(ops, loaded.grammars, self._usable_logits)
        self._recording = functools.lru_cache(_SHAPES_REMEMBERED)(self._record)

    def new_sequence(self, scope: bytes) -> CachedSequence:
        return CachedSequence(self.pool, lambda *pairs: self._cache.move(np.array(pairs)), scope)

    @torch.inference_mode()
    def run(self, spans: Sequence[Span], draws: Sequence[Draw]) -> list[Answer]:
        """`draws` belong, in order, to the spans that have outputs."""
        forward = self.prepare(spans)
        started = time.perf_counter()  # recording a new shape is no part of what a pass costs
        forward()
        computed = time.perf_counter()
        if draws:
            self._sampler.sample(draws)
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
                picks = [row[0] for row in answer.tokens[-further - 1 : -1]]
                draw.sequence.tree.tokens[-further:] = picks
        return answers

    @torch.inference_mode()
    def prepare(self, spans: Sequence[Span], tokens: Tensor | None = None) -> Callable[[], Tensor]:
        """A function that makes the pass, and returns the logits that the spans ask for.

        `tokens`, already on the device, replace those of the spans.
        """
        replay = self._recording(self._steps.write(spans, tokens))

        def forward() -> Tensor:
            with torch.inference_mode():
                replay()
            for span in spans:
                span.sequence.computed += span.rows
                span.sequence.publish()
            return self._usable_logits[: sum(span.outputs for span in spans)]

        return forward

    def warm_up(self, rows: int = 2, sampling: v1.Sampling | None = None) -> None:
        """Run a pass that no request waits for, to compile kernels and touch their memory."""
        decoding = read_decoding(v1.Decoding(sampling=sampling), 1)
        size = min(rows, self.context_length, limits.MAX_TREE_NODES)
        sequences = [self.new_sequence(b"warm-up") for _ in range(rows // size)]
        for sequence in sequences:
            sequence.extend([0])
            for node in range(size - 1):
                sequence.tree.add(0, node - 1)
            sequence.reserve(size - 1)
        spans = [Span(sequence, size, size) for sequence in sequences]
        self.run(spans, [Draw(sequence, Query(decoding, size)) for sequence in sequences])
        for sequence in sequences:
            sequence.release()

    def _record(self, shape: Shape) -> Callable[[], None]:
        logits = self._logits[: shape.outputs]
        return self._model.prepare(self._steps.views(shape), self._cache, logits)

    def _follow_best(self, draws: Sequence[Draw]) -> None:
        picks = []
        for draw in draws:
            ranking, rows = draw.rankings[-1]
            picks.append(ranking.tokens[rows.stop - 1, 0])
            draw.sequence.tree.add(0, parent=len(draw.sequence.tree) - 1)
        self.prepare([Span(draw.sequence, 1, 1) for draw in draws], torch.stack(picks))()
        self._sampler.sample(draws)
