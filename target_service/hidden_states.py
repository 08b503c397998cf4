"""Gives a head the hidden states of the tokens that become part of the text."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from specserve import v1
from specserve.engine.engine import Engine
from specserve.engine.job import Job
from specserve.engine.kernels.step import Shape
from specserve.engine.scheduler import Spans
from specserve.errors import require
from specserve.protocol import limits, proposals, rules

_MOST_BYTES = 2**27  # in a response; half of what an orchestrator takes


class Tapped(NamedTuple):
    """One pass."""

    spans: Spans
    starts: np.ndarray  # the position of each span's first row
    layers: list[int]
    states: Callable[[], list[np.ndarray]]


class _Part(NamedTuple):
    """One entry's rows of a pass."""

    slot: int
    start: int
    layers: list[int]
    rows: np.ndarray


class TappedEngine(Engine):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._taps = self.loaded.model.taps
        self._tapping: dict[Job, list[Tapped]] = {}

    def check(self, request: v1.VerifyBatchRequest) -> None:
        layers, entries = request.hidden_layers, request.state_entries
        if layers or entries:
            most, count = limits.MAX_HIDDEN_LAYERS, self._taps.layer_count
            reason = f"hidden_layers must be 1 to {most} of the {count} that this target can give"
            require(0 < len(layers) <= most and max(layers) < count, reason)
            is_known = len(set(entries) & {*range(len(request.batch.sessions))}) == len(entries)
            require(is_known, "state_entries must be different entries of the batch")

    @contextlib.contextmanager
    def tapping(self, job: Job) -> Iterator[list[Tapped]]:
        """Collects the passes that the job runs meanwhile, if it wants any states."""
        layers = {layer for call in job.calls for layer in call.request.hidden_layers[:]}
        if not layers.issubset(self._taps.layers):
            both = layers.union(self._taps.layers)  # for heads that take turns
            self.runner.executor.tap(
                sorted(both if len(both) <= limits.MAX_HIDDEN_LAYERS else layers)
            )
            self.runner.record_shapes()
        if layers:
            self._tapping[job] = []
        try:
            yield self._tapping.get(job, [])
        finally:
            self._tapping.pop(job, None)

    def add_states(
        self, job: Job, passes: list[Tapped], responses: list[v1.VerifyBatchResponse]
    ) -> None:
        found = _by_entry(passes)
        for call, response in zip(job.calls, responses, strict=True):
            request, room, offset = call.request, _MOST_BYTES, call.entries.start
            verdicts = _verdicts(request, response)
            for entry in (e for e in request.state_entries if offset + e not in job.failures):
                runs = self._wanted(found[offset + entry], request.hidden_layers, verdicts[entry])
                for start, data in runs:
                    if (room := room - len(data)) >= 0:
                        response.states.add(entry=entry, start=start, rows=data)

    def _wanted(
        self, parts: list[_Part], asked: Sequence[int], verdict: Any
    ) -> Iterator[tuple[int, bytes]]:
        """One entry's states from each pass, and the position of the token drawn from the first."""
        for slot, start, layers, rows in parts:
            if not set(layers).issuperset(asked):
                return  # another job has chosen others between two steps
            length = int(self.sessions.records["length"][slot])
            first = max(start, length - limits.MAX_STATE_TOKENS)
            wanted = [*range(first - start, min(length - start, len(rows)))]
            if start >= length:  # a later step of plain decoding
                wanted = [0]
            elif start + len(rows) > length:
                wanted += [length - start + node for node in self._kept(verdict, slot)]
            if wanted:
                yield first + 1, rows[np.ix_(wanted, [*map(layers.index, asked)])].tobytes()

    def _kept(self, verdict: Any, slot: int) -> list[int]:
        """The orchestrator will find the same, since the rule's random numbers follow the seed."""
        decoding, length = (
            self.sessions.by_slot[slot].decoding,
            self.sessions.records["length"][slot],
        )
        draw = functools.partial(rules.draw, decoding.seed, int(length))
        proposal, acceptance, corrections = verdict
        return rules.by_name(decoding.rule)(proposal, acceptance, corrections, draw).kept

    def _prepare(self, job: Job, shape: Shape, spans: Spans) -> Callable[[], object]:
        if job not in self._tapping:
            return super()._prepare(job, shape, spans)
        starts, taps = self.sessions.records["computed"][spans.slots], self._taps
        forward = super()._prepare(job, shape, spans)

        def run() -> None:
            forward()
            states = self.ops.download([taps.states[: shape.rows].view(torch.int16)])
            self._tapping[job].append(Tapped(spans, starts, taps.layers, states))

        return run


def _by_entry(passes: list[Tapped]) -> dict[int, list[_Part]]:
    found = defaultdict(list)
    for spans, starts, layers, wait in passes:
        parts = np.split(wait()[0], spans.rows.cumsum()[:-1])
        for entry, slot, start, rows in zip(spans.entries, spans.slots, starts, parts, strict=True):
            found[entry].append(_Part(slot, int(start), layers, rows))
    return found


def _verdicts(request: v1.VerifyBatchRequest, response: v1.VerifyBatchResponse) -> list[Any]:
    """For each entry, what a rule takes."""
    acceptance, corrections, each, end = response.acceptance[:], response.corrections[:], [], 0
    for proposal in proposals.unpack(request.proposals):
        own = slice(end, end := end + len(proposal.tokens) + 1)
        each.append((proposal, acceptance[own][: len(proposal.tokens)], corrections[own]))
    return each
