"""Gives a head the hidden states of the tokens that become part of the text."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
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
        found = defaultdict(list)  # by entry
        for spans, starts, layers, wait in passes:
            parts = np.split(wait()[0], spans.rows.cumsum()[:-1])
            for entry, slot, start, rows in zip(
                spans.entries, spans.slots, starts, parts, strict=True
            ):
                found[entry].append((slot, int(start), layers, rows))
        for call, response in zip(job.calls, responses, strict=True):
            request, room = call.request, _MOST_BYTES
            kept_nodes = functools.partial(self._kept, _verdicts(request, response))
            entries = [
                e for e in request.state_entries if call.entries.start + e not in job.failures
            ]
            for entry in entries:
                for slot, start, layers, rows in found[call.entries.start + entry]:
                    if not set(layers).issuperset(request.hidden_layers):
                        break  # another job has chosen others between two steps
                    length = int(self.sessions.records["length"][slot])
                    first = max(start, length - limits.MAX_STATE_TOKENS)
                    wanted = [*range(first - start, min(length - start, len(rows)))]
                    if start >= length:  # a later step of plain decoding
                        wanted = [0]
                    elif start + len(rows) > length:
                        wanted += [length - start + node for node in kept_nodes(entry, slot)]
                    columns = [layers.index(layer) for layer in request.hidden_layers]
                    data = rows[np.ix_(wanted, columns)].tobytes() if wanted else b""
                    if data and (room := room - len(data)) >= 0:
                        response.states.add(entry=entry, start=first + 1, rows=data)

    def _kept(self, verdicts: list[Any], entry: int, slot: int) -> list[int]:
        """The orchestrator will find the same, since the rule's random numbers follow the seed."""
        decoding, length = (
            self.sessions.by_slot[slot].decoding,
            self.sessions.records["length"][slot],
        )
        draw = functools.partial(rules.draw, decoding.seed, int(length))
        proposal, acceptance, corrections = verdicts[entry]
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


def _verdicts(request: v1.VerifyBatchRequest, response: v1.VerifyBatchResponse) -> list[Any]:
    """For each entry, what a rule takes."""
    acceptance, corrections, each, end = response.acceptance[:], response.corrections[:], [], 0
    for proposal in proposals.unpack(request.proposals):
        own = slice(end, end := end + len(proposal.tokens) + 1)
        each.append((proposal, acceptance[own][: len(proposal.tokens)], corrections[own]))
    return each
