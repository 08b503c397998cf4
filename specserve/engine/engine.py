"""A model at work: a job's sessions go in, and samples of their next tokens come out."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import numpy as np
import torch
from prometheus_client import CollectorRegistry

from specserve import v1
from specserve.engine.batcher import Turn
from specserve.engine.cache import sizing
from specserve.engine.checkpoint import Checkpoint
from specserve.engine.devices import for_each_rank, open_device
from specserve.engine.job import Job
from specserve.engine.kernels.step import Shape
from specserve.engine.loader import LoadedModel, explained, load
from specserve.engine.parallel.crew import Crew
from specserve.engine.runner import Runner
from specserve.engine.sampling.sampler import Sampler, Samples
from specserve.engine.scheduler import Scheduler, Spans
from specserve.engine.settings import ModelSettings
from specserve.errors import NotFound, Overloaded, SetupError, SpecserveError
from specserve.rpc.logs import startup
from specserve.rpc.metrics import total, watch

log = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        settings: ModelSettings,
        found: Future[Checkpoint],
        as_draft: bool,
        registry: CollectorRegistry,
    ) -> None:
        own, *_ = each = for_each_rank(settings)
        self.ops = ops = open_device(own.device, own.threads)
        with explained(settings.model), contextlib.ExitStack() as unless_loaded:
            self.crew = crew = unless_loaded.enter_context(Crew(each, found))
            self.loaded = loaded = self._load(settings, as_draft, found)
            # From here on the kernels have the cores. torch's idle threads would spin on them.
            torch.set_num_threads(1)
            sizes = sizing.plan(loaded.model, ops, settings.cache_bytes)
            executor = crew.executor(loaded.model, ops, sizes)
            unless_loaded.pop_all()
        self.runner = runner = Runner(executor, loaded.usable_vocab_size)
        if (length := runner.context_length) < (settings.max_model_len or 0):
            raise SetupError(f"the cache holds {length} tokens, which is under --max-model-len")
        self.sessions, self.turn, self.jobs_in_flight = (
            runner.sessions,
            Turn(),
            ops.passes_in_flight,
        )
        # A request can do without a draft, so it never queues for one's cache.
        self._scheduler = Scheduler(self.sessions, runner.cache, ops, queues=not as_draft)
        self.sampler = Sampler(ops, self.sessions, self.loaded.grammars, runner.logits, as_draft)
        with self.thread():
            runner.warm_up()
            self.sampler.warm_up()
        self._dtype = str(loaded.model.dtype).removeprefix("torch.")
        summary = (self._dtype, ops.device, length, self.loaded.fingerprint)
        startup.info("loaded %s: %s on %s, context %d, version %s", settings.model, *summary)

        watch(registry, "cache_use", "Share of the cache in use", runner.cache.use)
        self.busy_seconds, self.rows = 0.0, 0
        total(registry, "busy_seconds", "Time in passes", lambda: self.busy_seconds)
        total(registry, "rows", "Tokens computed", lambda: self.rows)

    @contextlib.contextmanager
    def thread(self) -> Iterator[None]:
        self.ops.enter_thread()
        with torch.inference_mode():
            yield

    def update(self, job: Job) -> None:
        moves = self.sessions.update(job)
        self.runner.cache.follow(job.slots, moves)

    def schedule(self, job: Job, room: np.ndarray, outputs: np.ndarray) -> Spans:
        if waiting := self.sampler.masks.still_working(job.slots):
            job.defer(waiting)
        return self._scheduler.schedule(job, room, outputs)

    def run(
        self, job: Job, spans: Spans, count: int, q: np.ndarray | None = None
    ) -> Samples | None:
        """Compute the spans, and rank `count` tokens at each output. None if all have failed.

        `q` has a `residuals.DRAFT_Q` for each output, if a p/q rule has a draft token.
        """
        try:
            return self._run(job, spans, count, q)
        except (MemoryError, torch.OutOfMemoryError):
            # The others start again from their tokens.
            job.fail(
                int(spans.entries[spans.rows.argmax()]), Overloaded("the device is out of memory")
            )
            self._drop(job, spans, NotFound("the pass was dropped"))
        except torch.AcceleratorError as error:
            raise SystemExit from error  # every later call to the device would fail too
        except Exception:
            log.exception("a pass failed")
            self._drop(job, spans, SpecserveError("a pass failed; the server's log has the cause"))
        return None

    def info(self, request: v1.ModelInfoRequest) -> v1.ModelInfoResponse:
        loaded, pool = self.loaded, self.runner.pool
        return v1.ModelInfoResponse(
            model=loaded.name,
            fingerprint=loaded.fingerprint,
            vocab_size=loaded.model.vocab_size,
            context_length=self.runner.context_length,
            eos_token_ids=loaded.eos_tokens,
            tokenizer=loaded.tokenizer if request.include_tokenizer else None,
            device=str(self.ops.device),
            dtype=self._dtype,
            sessions=len(self.sessions.slots),
            cache_tokens_used=pool.used * pool.page_size,
            cache_tokens=pool.count * pool.page_size,
            hardware_id=self.ops.hardware_id,
            default_sampling=loaded.default_sampling,
            hidden_size=loaded.model.taps.hidden_size,
            layer_count=loaded.model.taps.layer_count,
        )

    def _load(
        self, settings: ModelSettings, as_draft: bool, found: Future[Checkpoint]
    ) -> LoadedModel:
        return load(settings, self.ops, as_draft, found, self.crew.ranks)

    def _prepare(self, job: Job, shape: Shape, spans: Spans) -> Callable[[], object]:
        """A function that makes one pass."""
        return self.runner.prepare(shape, *spans[1:])

    def _run(self, job: Job, spans: Spans, count: int, q: np.ndarray | None) -> Samples | None:
        """All passes are queued before the first is waited for."""
        ops, runner, queued = self.ops, self.runner, []
        rest = spans if len(spans.slots) else None
        while rest:
            size, prefill, shape = runner.fit(rest.rows, rest.outputs)
            part, rest = rest.split(size)
            forward = self._prepare(job, shape, part)
            began, start = time.perf_counter(), ops.mark()
            forward()
            computed = ops.mark()
            runner.cache.publish(part.slots)
            tensors, read = self.sampler.sample(job, part, count, q)
            q = q if q is None else q[shape.outputs :]
            report = v1.Pass(rows=shape.rows, sequences=size, prefill_rows=prefill)
            queued.append((began, report, start, computed, ops.mark(), read, ops.download(tensors)))

        parts = []
        for began, report, start, computed, sampled, read, arrays in queued:
            parts.append(read(self.turn.wait(arrays)))
            report.model_ms = model_ms = ops.elapsed_ms(start, computed)
            report.sampling_ms = sampling_ms = ops.elapsed_ms(computed, sampled)
            job.passes.append((began, report))
            self.sampler.masks.pass_ms = model_ms
            if not job.is_trial:
                self.busy_seconds += (model_ms + sampling_ms) / 1000
                self.rows += report.rows
        self.sessions.touch(job.slots)
        return Samples.join(parts) if parts else None

    def _drop(self, job: Job, spans: Spans, error: SpecserveError) -> None:
        for entry, slot in zip(spans.entries.tolist(), spans.slots.tolist(), strict=True):
            job.fail(entry, error)
            self.sessions.release(self.sessions.by_slot[slot].key)
