"""Takes several steps of plain decoding for one call, where the call would cost much beside a pass.

Each new token joins the session's tree, as if it had been drafted. So the caller still says which
tokens to keep, and may drop the last few for nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from specserve.engine.compiling import compiled
from specserve.engine.engine import Engine
from specserve.engine.job import Job
from specserve.engine.records import add_node
from specserve.engine.sampling.sampler import Samples
from specserve.engine.scheduler import Spans


def decode_on(
    engine: Engine, job: Job, first: Samples, most: int, others_wait: Callable[[], bool]
) -> tuple[Samples, int]:
    """Every entry has a sample in `first`. Returns each one's samples in turn, and their number."""
    sessions, parts, ones = engine.sessions, [first], np.ones(job.size, np.int64)
    spans = Spans(np.arange(job.size), job.slots.copy(), ones, ones)
    while len(parts) < most and not others_wait():
        tokens, is_finite = parts[-1].tokens[:, 0].copy(), np.isfinite(parts[-1].scores).all()
        if not (
            is_finite and _extend(sessions.records, sessions.context_length, spans.slots, tokens)
        ):
            break
        if not (samples := engine.run(job, spans, 1)):
            break
        parts.append(samples)
    order = np.arange(job.size * len(parts)).reshape(len(parts), -1).T.ravel()
    columns: list[Any] = [each if each is None else each[order] for each in Samples.join(parts)]
    return Samples(*columns), len(parts)


@compiled
def _extend(records: Any, limit: int, slots: Any, tokens: Any) -> bool:
    """Unless any has ended, or has a grammar, whose masks may be slow."""
    for entry, slot in enumerate(slots):
        session = records[slot]
        goes_on = not session.has_grammar and session.length + session.nodes < limit
        for end in session.ends:
            goes_on &= tokens[entry] != end
        if not goes_on:
            return False
    for entry, slot in enumerate(slots):
        add_node(records[slot], tokens[entry], records[slot].nodes - 1)
    return True
