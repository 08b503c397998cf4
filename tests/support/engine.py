"""Drives the engine directly, with no batcher."""

from specserve.engine.cache import sizing
from specserve.engine.loader import load
from specserve.engine.settings import ModelSettings
from specserve.engine.step_buffer import Span


def open_runner(folder, ops, cache_bytes=2**23, as_draft=False, **settings):
    loaded = load(ModelSettings(str(folder), **settings), ops, as_draft)
    return sizing.open_runner(loaded, ops, cache_bytes)


def compute(runner, sequence, chunk=None):
    """The logits of every slot that was pending, as a list of rows."""
    sequence.reserve(len(sequence.tree))
    rows = []
    while count := min(sequence.pending, chunk or runner.ops.chunk_rows):
        rows += runner.prepare([Span(sequence, count, count)])().clone().cpu()
    return rows


def prefill(runner, tokens, chunk=None):
    sequence = runner.new_sequence(b"fresh")
    sequence.extend(list(tokens))
    rows = compute(runner, sequence, chunk)
    sequence.release()
    return rows
