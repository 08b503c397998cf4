"""Runs one batch: a pass of the model, then sampling."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from specserve import limits, v1
from specserve.decoding import read_decoding
from specserve.engine.kernels.ops import Ops
from specserve.engine.loading import LoadedModel
from specserve.engine.pages import PagePool
from specserve.engine.query import Answer, Query
from specserve.engine.sampler import Draw, Sampler
from specserve.engine.sequence import CachedSequence
from specserve.engine.step import Shape, Span, StepBuffer
from specserve.errors import SetupError

_SHAPES_REMEMBERED = 256
_FULL_SEQUENCES = 256  # by default, the cache is no larger than this many full contexts
_IDLE_BYTES = 2**30  # of a default CPU cache, that may hold prefixes which no session uses
_DRAFT_SHARE = 0.15  # of the free memory: a target may be about to load on the same device


class Runner:
    def __init__(self, loaded: LoadedModel, ops: Ops, cache_bytes: int | None = None) -> None:
        self.ops, self._loaded = ops, loaded
        self._logits = torch.empty((ops.max_rows, loaded.vocab_size), device=ops.device)
        self._usable_logits = self._logits[:, : loaded.usable_vocab_size]
        self._sampler = Sampler(ops, loaded.vocabulary, self._usable_logits)
        self._page_bytes: Counter[torch.device] = Counter()
        for spec in loaded.model.attention:
            slot_bytes = 2 * spec.kv_heads * spec.head_dim * loaded.dtype.itemsize
            self._page_bytes[spec.device] += slot_bytes * ops.page_size
        per_sequence = -(-(loaded.context_length + limits.MAX_TREE_NODES) // ops.page_size)
        self._steps = StepBuffer(ops, {ops.device, *self._page_bytes}, per_sequence)

        self._replay_started = 0.0

        if cache_bytes is None:
            pages = min(self._pages_that_fit(), _FULL_SEQUENCES * per_sequence)
        else:
            pages, free = (
                cache_bytes // self._page_bytes.total(),
                sum(map(ops.free_memory, self._page_bytes)),
            )
            if cache_bytes > free:
                raise SetupError(f"--cache-gb is more than the {free / 2**30:.1f} GB that are free")
        self.context_length = min(
            loaded.context_length, pages * ops.page_size - limits.MAX_TREE_NODES
        )
        if self.context_length < 2:
            raise SetupError(f"too little memory is left for the cache of {loaded.name}")
        self._allocate(pages)
        if cache_bytes is None and ops.device.type == "cpu":  # where untouched pages take no memory
            self.pool.most_unused = min(pages // 4, _IDLE_BYTES // self._page_bytes.total())

    def new_sequence(self, scope: bytes) -> CachedSequence:
        return CachedSequence(self.pool, self._cache.move, scope)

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

    @torch.inference_mode()
    def run(self, spans: Sequence[Span], draws: Sequence[Draw]) -> list[Answer]:
        """`draws` belong, in order, to the spans that have outputs."""
        self.forward(spans)
        started = self._replay_started  # recording a new shape is no part of what a pass costs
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
    def forward(self, spans: Sequence[Span], tokens: Tensor | None = None) -> Tensor:
        """The logits that the spans ask for. `tokens`, already on the device, replace theirs."""
        replay = self._replay(self._steps.write(spans, tokens))
        self._replay_started = time.perf_counter()
        replay()
        for span in spans:
            span.sequence.computed += span.rows
            span.sequence.publish()
        return self._usable_logits[: sum(span.outputs for span in spans)]

    def _follow_best(self, draws: Sequence[Draw]) -> None:
        picks = []
        for draw in draws:
            ranking, rows = draw.rankings[-1]
            picks.append(ranking.tokens[rows.stop - 1, 0])
            draw.sequence.tree.add(0, parent=len(draw.sequence.tree) - 1)
        self.forward([Span(draw.sequence, 1, 1) for draw in draws], torch.stack(picks))
        self._sampler.sample(draws)

    def _allocate(self, pages: int) -> None:
        model, steps, logits = self._loaded.model, self._steps, self._logits
        self.pool = PagePool(pages, self.ops.page_size)
        self._cache = cache = self.ops.cache(model.attention, pages, self._loaded.dtype)

        @functools.lru_cache(_SHAPES_REMEMBERED)
        def replay(shape: Shape) -> Callable[[], None]:
            return model.prepare(steps.views(shape), cache, logits[: shape.outputs])

        self._replay = replay

    def _pages_that_fit(self) -> int:
        if self.ops.device.type != "cpu":  # first let the largest pass take what it needs
            self.context_length = self._loaded.context_length
            self._allocate(self.ops.max_rows // 8)
            self.warm_up(self.ops.max_rows, v1.Sampling(top_p=0.9))
        share = _DRAFT_SHARE if self._loaded.is_draft else self.ops.cache_share
        sizes = self._page_bytes.items()
        return min(int(share * self.ops.free_memory(device)) // size for device, size in sizes)
