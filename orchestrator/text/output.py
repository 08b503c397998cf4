"""Turns rounds into responses: their tokens and text, and the request's statistics."""

import time
from typing import NamedTuple

import numpy as np

from orchestrator.fleet.served_model import ServedModel
from orchestrator.request import Request
from orchestrator.speculation.verdict import Verdict
from orchestrator.text.logprobs import LogprobWriter
from orchestrator.text.transcript import Transcript
from specserve import v1
from specserve.protocol.logprobs import LOGPROBS
from specserve.protocol.proposals import ROOT


class Times(NamedTuple):
    """Of one round, as in `v1.Timings`."""

    draft_ms: float
    verify_ms: float
    sampling_ms: float
    rpc_ms: float


class Output:
    def __init__(self, request: Request, model: ServedModel, arrived: float) -> None:
        self._request, self._model, self._arrived = request, model, arrived
        self.transcript = transcript = Transcript(request, model)
        self._logprobs = LogprobWriter(model, request.logprobs or 0, transcript.end_tokens)
        self._first_round_count = 0
        self._rounds = self._spec_steps = self._drafted = self._accepted = 0
        self._draft_ms = self._verify_ms = self._sampling_ms = self._rpc_ms = 0.0
        self._totals = v1.GenerateResponse(seed=request.decoding.seed)

    def add(
        self, verdict: Verdict, kept: list[int], tokens: list[int], times: Times
    ) -> v1.GenerateResponse:
        """The response for one round: the tokens of the `kept` nodes, and then the target's own.

        It has a finish reason if it is the last, and ends early with a token that opens a call.
        """
        model, proposal, last = self._model, verdict.proposal, kept[-1] if kept else ROOT
        response = v1.GenerateResponse(model=model.name, system_fingerprint=model.fingerprint)
        rows = np.frombuffer(verdict.logprobs, LOGPROBS) if verdict.logprobs else None
        transcript, calls = self.transcript, response.tool_calls
        thoughts, texts, reason = [], [], ""
        for place, token in enumerate(tokens):
            if rows is not None:
                position = kept[place - 1] + 1 if kept and place else place
                self._add_logprob(response, verdict, rows, position, token)
            thought, text, reason = transcript.add(token, calls)
            thoughts.append(thought)
            texts.append(text)
            if reason or transcript.new_decoding:
                break
        count, own = (
            len(texts),
            v1.ORIGIN_CORRECTION if last in proposal.parents else v1.ORIGIN_BONUS,
        )
        response.token_ids.extend(tokens[:count])
        response.origins.extend(([v1.ORIGIN_DRAFT] * len(kept) + [own] * count)[:count])
        response.text = "".join(texts)
        if thinking := "".join(thoughts):
            response.reasoning_content = thinking
        if self._request.trace:
            for thought, text in zip(thoughts, texts, strict=True):
                response.pieces.add(text=text, reasoning_content=thought)
            if count > len(kept):
                nodes = zip(proposal.tokens, proposal.parents, strict=True)
                names = (model.vocabulary.name(token) for token, parent in nodes if parent == last)
                response.pieces[-1].rejected.extend(name.decode(errors="replace") for name in names)
        self._count_round(verdict, min(len(kept), count), count, times)
        if reason:
            response.finish_reason = reason
            response.MergeFrom(self._finish())
        return response

    def finish_empty(self) -> v1.GenerateResponse:
        response = self._finish()
        response.model, response.system_fingerprint = self._model.name, self._model.fingerprint
        response.finish_reason = "length"
        return response

    def _add_logprob(
        self,
        response: v1.GenerateResponse,
        verdict: Verdict,
        rows: np.ndarray,
        position: int,
        token: int,
    ) -> None:
        # If it is not the correction, it is a draft token that a p/q rule kept.
        is_own = token == verdict.corrections[position]
        value = rows["correction"][position] if is_own else rows["node"][position + 1]
        entry = self._logprobs.add(response.logprobs, token, value, rows[position])
        entry.text_offset = self.transcript.detokenizer.offset(token)

    def _count_round(self, verdict: Verdict, accepted: int, tokens: int, times: Times) -> None:
        self._rounds += 1 if verdict.proposal.tokens else tokens  # each plain step counts as one
        if size := len(verdict.proposal.tokens):
            self._spec_steps += 1
            self._drafted += size
            self._accepted += accepted
            if verdict.proposal.is_given:
                self._totals.usage.accepted_prediction_tokens += accepted
                self._totals.usage.rejected_prediction_tokens += size - accepted
        if self._rounds == 1:
            self._totals.timings.first_token_ms = (time.perf_counter() - self._arrived) * 1000
            self._totals.usage.cached_tokens = min(verdict.cached_tokens, len(self._request.prompt))
            self._first_round_count = self.transcript.count
        else:
            self._draft_ms += times.draft_ms
            self._verify_ms += times.verify_ms
            self._sampling_ms += times.sampling_ms
            self._rpc_ms += times.rpc_ms

    def _finish(self) -> v1.GenerateResponse:
        totals, usage, timings = self._totals, self._totals.usage, self._totals.timings
        usage.prompt_tokens, usage.completion_tokens = (
            len(self._request.prompt),
            self.transcript.count,
        )
        usage.reasoning_tokens = self.transcript.reasoning_tokens
        totals.stop_reason = self.transcript.stop_string
        usage.total_tokens = usage.prompt_tokens + usage.completion_tokens
        timings.total_ms = (time.perf_counter() - self._arrived) * 1000
        if later := self.transcript.count - self._first_round_count:
            timings.tokens_per_second = later / (timings.total_ms - timings.first_token_ms) * 1000
        timings.rounds, timings.draft_ms, timings.rpc_ms = (
            self._rounds,
            self._draft_ms,
            self._rpc_ms,
        )
        timings.verify_ms, timings.sampling_ms = self._verify_ms, self._sampling_ms
        totals.num_spec_steps, totals.num_draft_tokens = self._spec_steps, self._drafted
        totals.num_accepted_draft_tokens = self._accepted
        totals.mean_acceptance_length = 1 + self._accepted / max(1, self._spec_steps)
        return totals
