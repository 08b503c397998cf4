"""Drives a runner directly, with no service around it."""

import itertools

import numpy as np

from specserve import v1
from specserve.engine.cache import sizing
from specserve.engine.executor import Executor
from specserve.engine.job import Call, Job
from specserve.engine.loader import load
from specserve.engine.runner import Runner
from specserve.engine.settings import ModelSettings


def open_runner(folder, ops, cache_bytes=2**23, as_draft=False, **settings):
    loaded = load(ModelSettings(str(folder), **settings), ops, as_draft)
    sizes = sizing.plan(loaded.model, ops, cache_bytes)
    return Runner(Executor(loaded.model, ops, sizes), loaded.usable_vocab_size)


def path(record, node):
    """The tokens of a session's tree, from the root down to `node`."""
    return [] if node < 0 else [*path(record, record["parents"][node]), int(record["tree"][node])]


class Sequence:
    """One session."""

    def __init__(self, runner, scope=b""):
        self.runner, self.scope, self.key, self.tokens = runner, scope, (object(), 0), []

    @property
    def slot(self):
        return self.runner.sessions.slots[self.key]

    @property
    def record(self):
        return self.runner.sessions.records[self.slot]

    @property
    def pending(self):
        return int(self.record["length"] + self.record["nodes"] - self.record["computed"])

    def extend(self, tokens, keep=None, tree=()):
        """`tree` holds pairs of a token and its parent."""
        keep, runner = len(self.tokens) if keep is None else keep, self.runner
        openings = [] if keep else [v1.Opening(cache_scope=self.scope)]
        batch = v1.Batch(openings=openings, keeps=[keep], counts=[len(tokens)], tokens=tokens)
        job = Job([Call(None, [self.key], None, v1.VerifyBatchRequest(batch=batch))])
        moves = runner.sessions.update(job)
        runner.cache.follow(job.slots, moves)
        nodes = np.array(tree, np.int64).reshape(-1, 2).T.copy()
        runner.sessions.plant(job, np.array([len(tree)]), *nodes)
        assert not job.failures
        self.tokens[keep:] = tokens
        runner.cache.reserve(self.slot, len(tree))

    def release(self):
        self.runner.sessions.release(self.key)


def prepare(runner, spans):
    """A function that makes one pass over (sequence, rows, outputs), and gives their logits."""
    slots, rows, outputs = np.array([(s.slot, *sizes) for s, *sizes in spans]).T.copy()
    forward = runner.prepare(runner.fit(rows, outputs)[-1], slots, rows, outputs)

    def run():
        forward()
        runner.cache.publish(slots)
        return runner.logits[: outputs.sum()]

    return run


def compute(runner, sequence, chunk=None):
    """The logits of every position that was pending, as a list of rows."""
    counts = iter(lambda: min(sequence.pending, chunk or runner.ops.chunk_rows), 0)
    passes = (prepare(runner, [(sequence, count, count)])().clone().cpu() for count in counts)
    return list(itertools.chain.from_iterable(passes))


def prefill(runner, tokens, chunk=None):
    sequence = Sequence(runner, b"fresh")
    sequence.extend(list(tokens))
    rows = compute(runner, sequence, chunk)
    sequence.release()
    return rows
