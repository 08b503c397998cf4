"""VerifyBatch, and Verify and Rollback for one session."""

import itertools
from concurrent.futures import Future

import numpy as np
from prometheus_client import CollectorRegistry

from specserve import v1
from specserve.engine.checkpoint import Checkpoint
from specserve.engine.job import Job
from specserve.engine.queue_times import QueueTimes
from specserve.engine.records import survey
from specserve.engine.sampling import residuals
from specserve.engine.sampling.sampler import Samples
from specserve.engine.service import BatchService, trial_batch
from specserve.engine.settings import ModelSettings
from specserve.errors import Overflow, SetupError, require
from specserve.protocol import limits, proposals, verdicts
from specserve.protocol.decoding import COUPLED
from specserve.protocol.logprobs import LOGPROBS
from target_service.hidden_states import TappedEngine
from target_service.multi_step import decode_on

_OVERFLOW = (
    "the model's logits for this text are not finite; "
    "if it runs in float16, serve it with --dtype bfloat16"
)


class TargetService(BatchService):
    def __init__(
        self, settings: ModelSettings, found: Future[Checkpoint], registry: CollectorRegistry
    ) -> None:
        self.engine = TappedEngine(settings, found, as_draft=False, registry=registry)
        super().__init__(self.engine, "target", settings.session_ttl, registry)
        self._queue_times = QueueTimes(self.sessions, registry)
        trial = v1.VerifyBatchRequest(batch=trial_batch("google"))
        q = v1.Distribution(tokens=[0], probabilities=[1])
        chain = v1.Proposal(tokens=[0], parents=[proposals.ROOT], distributions=[q])
        proposals.pack([proposals.from_message(chain, "google")], trial.proposals)
        self.warm_up(trial)
        plain = v1.Proposals(sizes=[0])
        self.warm_up(v1.VerifyBatchRequest(batch=trial_batch(COUPLED), proposals=plain, steps=2))

    VerifyBatch = BatchService.exchange

    def close(self) -> None:
        super().close()
        self.engine.crew.close()

    def check(self, request: v1.VerifyBatchRequest) -> None:
        if request.fingerprint not in ("", self.engine.loaded.fingerprint):
            raise SetupError(f"this target has version {self.engine.loaded.fingerprint}")
        proposals.check_shape(request.proposals, len(request.batch.sessions))
        require(request.steps <= limits.MAX_STEPS, f"steps must be at most {limits.MAX_STEPS}")
        self.engine.check(request)

    def serve(self, job: Job) -> list[v1.VerifyBatchResponse]:
        engine, records = self.engine, self.sessions.records
        engine.update(job)
        sizes, q = job.column(lambda request: request.proposals.sizes), None
        if len(tokens := job.column(lambda request: request.proposals.tokens)):
            self.sessions.plant(job, sizes, tokens, job.column(lambda r: r.proposals.parents))
            if survey(records, job.slots)[1]:
                q = residuals.read(job, records, sizes, _distributions(job))

        # The steps of plain decoding after the first need room for their tokens, as nodes do.
        more = 0 if len(tokens) else max(0, min([call.request.steps for call in job.calls]) - 1)
        positions, steps = sizes + 1, 1
        spans, is_computed = engine.schedule(job, sizes + more, positions), None
        self._queue_times.serve(spans.slots)
        if job.deferred or job.failures:
            is_computed = np.repeat(job.slots >= 0, positions)
            q = q if q is None else q[is_computed]
        with engine.tapping(job) as states:
            samples = engine.run(job, spans, 1, q)
            if more and samples and not (job.deferred or job.failures):
                samples, steps = decode_on(engine, job, samples, 1 + more, self.batcher.has_queue)
        responses = self._respond(job, positions * steps, samples, is_computed)
        for response in responses:
            response.steps = steps
        if states:
            engine.add_states(job, states, responses)
        return responses

    async def Verify(self, request: v1.VerifyRequest, caller: bytes) -> v1.VerifyResponse:
        rule = request.decoding.rule or COUPLED
        logprobs = request.logprobs if request.HasField("logprobs") else None
        proposal = proposals.from_message(request.proposal, rule)
        batch = v1.VerifyBatchRequest(fingerprint=request.fingerprint)
        proposals.pack([proposal], batch.proposals)
        opening = v1.Opening(decoding=request.decoding, logprobs=logprobs)
        response = await self.alone(request.context, opening, batch)
        return verdicts.to_message(response, proposal, rule, logprobs)

    async def Rollback(self, request: v1.RollbackRequest, caller: bytes) -> v1.RollbackResponse:
        key = (request.session_id, 0)
        await self.change(request.session_id, lambda: self.sessions.rollback(key, request.keep))
        return v1.RollbackResponse(length=request.keep)

    async def Info(self, request: v1.ModelInfoRequest, caller: bytes) -> v1.ModelInfoResponse:
        return self.engine.info(request)

    def _respond(
        self, job: Job, positions: np.ndarray, samples: Samples | None, computed: np.ndarray | None
    ) -> list[v1.VerifyBatchResponse]:
        starts = [0, *itertools.accumulate(positions.tolist())]

        def spread(values: np.ndarray) -> np.ndarray:
            """Over all positions."""
            if computed is None:
                return values
            out = np.zeros(starts[-1], values.dtype)
            out[computed] = values
            return out

        corrections, acceptance, overflows, logprobs = [0] * starts[-1], [], [], []
        if samples:
            corrections = spread(samples.tokens[:, 0]).tolist()
            # After a draft token, an overflow may be of a text that never comes about.
            if overflows := spread(~np.isfinite(samples.scores[:, 0])).nonzero()[0].tolist():
                for entry in np.flatnonzero(np.isin(starts[:-1], overflows) & (job.slots >= 0)):
                    job.fail(int(entry), Overflow(_OVERFLOW))
            if samples.acceptance is not None:
                acceptance = spread(samples.acceptance).tolist()
            if samples.logprobs is not None:
                data, size = spread(samples.logprobs).tobytes(), LOGPROBS.itemsize
                wanted = (self.sessions.records["logprobs"][job.slots] >= 0).tolist()
                spans = zip(starts, starts[1:], wanted, strict=False)
                logprobs = [data[a * size : b * size] if asks else b"" for a, b, asks in spans]

        responses, cached = [], self.sessions.records["reused"][job.slots].tolist()
        for call in job.calls:
            start, end = starts[call.entries.start], starts[call.entries.stop]
            response = v1.VerifyBatchResponse(
                corrections=corrections[start:end],
                acceptance=acceptance[start:end],
                overflows=[place - start for place in overflows if start <= place < end],
                cached_tokens=cached[call.entries],
                logprobs=logprobs[call.entries],
            )
            job.report(call, response.outcome)
            responses.append(response)
        return responses


def _distributions(job: Job) -> list[bytes]:
    return [
        data
        for call in job.calls
        for data in call.request.proposals.distributions or [b""] * len(call.keys)
    ]
