"""Grammar masks for a whole pass. Another thread makes them, so a slow one can be left behind.

Its entry is then deferred, and finds the masks ready when it comes again.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from queue import Empty, SimpleQueue

import numpy as np
from torch import Tensor

from specserve.engine.job import Job
from specserve.engine.kernels.ops import Ops
from specserve.engine.sampling.adjustments import to_device
from specserve.engine.scheduler import Spans
from specserve.engine.sessions import Sessions
from specserve.errors import InvalidRequest, SpecserveError
from specserve.grammar import Grammars, GrammarState
from specserve.protocol.decoding import Decoding
from specserve.rpc.priority import step_back

_LEAST_PATIENCE_SECONDS = 0.01  # with one session's masks; more if a pass takes longer
_MOST_PATIENCES = 8  # for all the masks of a pass
_IDLE_SECONDS = 30.0  # after which the thread ends


class _Follower:
    """One session's grammar."""

    def __init__(self, grammars: Grammars, decoding: Decoding, epoch: int) -> None:
        self.epoch = epoch
        self._state = GrammarState(grammars, decoding.constraint, decoding.constraint_lead)
        self.output: list[int] = []
        self._paths: list[list[int]] = []
        self._answers: dict[tuple[int, ...], bytes] = {}  # for this output, by draft tokens
        self.error: SpecserveError | None = None
        self.is_working = False
        self.seconds = 0.0  # that its latest masks took

    def ask(self, new: list[int], paths: list[list[int]]) -> None:
        self.output += new
        if new:
            self._answers, self.error = {}, None
        self._paths = paths
        self.is_working = not self.error and any(tuple(path) not in self._answers for path in paths)

    def work(self) -> None:
        started = time.thread_time()
        try:
            for path in self._paths:
                if tuple(path) not in self._answers:
                    self._answers[tuple(path)] = self._state.allowed(self.output, path)
        except SpecserveError as error:
            self.error = error
        except BaseException as error:  # llguidance's panics are no Exception
            self.error = InvalidRequest(
                f"constraint: it cannot be followed ({type(error).__name__})"
            )
        self.seconds, self.is_working = time.thread_time() - started, False

    def masks(self) -> list[bytes]:
        return [self._answers[tuple(path)] for path in self._paths]


class _Worker(threading.Thread):
    """It ends when it is told to, or has had no work for a while."""

    def __init__(self) -> None:
        super().__init__(name="grammars", daemon=True)
        self._inbox: SimpleQueue[tuple[deque[_Follower], threading.Event] | None] = SimpleQueue()
        self.since = time.monotonic()  # when it was last given work, or took up a session
        self.start()

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() < self.since + _IDLE_SECONDS

    def give(self, followers: deque[_Follower]) -> threading.Event:
        self.since = time.monotonic()
        self._inbox.put((followers, done := threading.Event()))
        return done

    def leave_behind(self) -> None:
        """It finishes the session in hand, when the passes leave it time."""
        self._inbox.put(None)
        step_back(self.native_id)

    def run(self) -> None:
        with contextlib.suppress(Empty):
            while work := self._inbox.get(timeout=2 * _IDLE_SECONDS):
                for follower in _drain(work[0]):
                    self.since = time.monotonic()
                    follower.work()
                work[1].set()


class GrammarMasks:
    def __init__(self, ops: Ops, sessions: Sessions, grammars: Grammars, logits: Tensor) -> None:
        self._ops, self._sessions, self._grammars, self._logits = ops, sessions, grammars, logits
        self.pass_ms = 0.0
        self._worker: _Worker | None = None
        self._slow_worker: _Worker | None = None
        self._left_behind: list[_Follower] = []

    def warm_up(self) -> None:
        self._mask([0], [b"\xff" * self._grammars.mask_bytes])

    def still_working(self, slots: np.ndarray) -> list[int]:
        """The entries whose masks were left behind, and are not done yet."""
        if not self._left_behind:
            return []
        self._left_behind = [follower for follower in self._left_behind if follower.is_working]
        by_slot, late = self._sessions.by_slot, set(self._left_behind)
        return [e for e, s in enumerate(slots.tolist()) if s >= 0 and by_slot[s].grammar in late]

    def apply(self, job: Job, spans: Spans) -> None:
        has_grammar = self._sessions.records["has_grammar"][spans.slots] & (spans.outputs > 0)
        starts = spans.outputs.cumsum() - spans.outputs
        chosen = np.stack([spans.entries, spans.slots, starts, spans.outputs])[:, has_grammar]
        entries, slots, firsts, counts = chosen.tolist()
        followers = [*map(self._ask, slots, counts)]
        self._work([follower for follower in followers if follower.is_working])

        rows: list[int] = []
        masks: list[bytes] = []
        for entry, first, count, follower in zip(entries, firsts, counts, followers, strict=True):
            if follower.is_working:
                self._left_behind.append(follower)
                job.defer([entry])
            elif follower.error:
                job.fail(entry, follower.error)
            else:
                rows += range(first, first + count)
                masks += follower.masks()
        if rows:
            self._mask(rows, masks)

    def _ask(self, slot: int, outputs: int) -> _Follower:
        session, record = self._sessions.by_slot[slot], self._sessions.records[slot]
        if session.grammar is None or session.grammar.epoch != record["epoch"]:
            session.grammar = _Follower(self._grammars, session.decoding, record["epoch"])
        follower: _Follower = session.grammar
        paths: list[list[int]] = [[]]
        tree = record["tree"][: record["nodes"]].tolist()
        for token, parent in zip(tree, record["parents"].tolist(), strict=False):
            paths.append([*paths[parent + 1], token])
        start = session.decoding.constraint_start + len(follower.output)
        new = self._sessions.tokens[slot, start : record["length"]].tolist()
        follower.ask(new, paths[-outputs:])
        return follower

    def _work(self, followers: list[_Follower]) -> None:
        """Wait for them, but not long for any one, nor for very many that are slow."""
        patience = max(_LEAST_PATIENCE_SECONDS, self.pass_ms / 2000)
        deadline = time.monotonic() + _MOST_PATIENCES * patience
        followers.sort(key=lambda follower: follower.seconds or patience)  # the untried come late
        slow = deque(follower for follower in followers if follower.seconds > patience)
        waiting = deque(followers[: len(followers) - len(slow)])
        while waiting and time.monotonic() < deadline:
            if not (self._worker and self._worker.is_fresh):
                self._worker = _Worker()
            worker = self._worker
            done = worker.give(waiting)
            while (left := min(worker.since + patience, deadline) - time.monotonic()) > 0:
                if done.wait(left):
                    break
            else:
                worker.leave_behind()
                self._worker, waiting = None, deque(_drain(waiting))
        if waiting or slow:
            if not (self._slow_worker and self._slow_worker.is_fresh):
                self._slow_worker = _Worker()
                step_back(self._slow_worker.native_id)
            self._slow_worker.give(waiting + slow)

    def _mask(self, rows: list[int], masks: list[bytes]) -> None:
        bits = np.frombuffer(bytearray().join(masks), np.int32).reshape(len(rows), -1)
        ops = self._ops
        ops.mask(self._logits, to_device(ops, np.array(rows)), to_device(ops, bits))


def _drain(followers: deque[_Follower]) -> Iterator[_Follower]:
    """Another thread may be taking from it too."""
    with contextlib.suppress(IndexError):
        while True:
            yield followers.popleft()
