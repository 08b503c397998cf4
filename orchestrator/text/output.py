"""Turns rounds into responses: where to stop, the text, and the request's statistics."""

import time
from typing import Any, NamedTuple

import numpy as np

from orchestrator.fleet.served_model import ServedModel
from orchestrator.request import Request
from orchestrator.speculation.verdict import Verdict
from orchestrator.text.detokenizer import Detokenizer, StopStrings
from orchestrator.text.reasoning import ReasoningSplitter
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
        is_constrained, thinking = (
            bool(request.decoding.constraint),
            request.decoding_message.thinking,
        )
        self._detokenizer = Detokenizer(model, request.prompt, is_constrained)
        self._splitter = ReasoningSplitter(thinking, is_constrained) if thinking.closing else None
        self._stops = StopStrings(request.stop) if request.stop else None
        self._end_tokens = frozenset(request.decoding.end_tokens)
        self._count = self._first_round_count = 0
        self._rounds = self._spec_steps = self._drafted = self._accepted = 0
        self._draft_ms = self._verify_ms = self._sampling_ms = self._rpc_ms = 0.0
        self._totals = v1.GenerateResponse(seed=request.decoding.seed)

    def add(
        self, verdict: Verdict, kept: list[int], tokens: list[int], times: Times
    ) -> v1.GenerateResponse:
        """The response for one round: the tokens of the `kept` nodes, and then the target's own.

        It has a finish reason if it is the last.
        """
        model, proposal, last = self._model, verdict.proposal, kept[-1] if kept else ROOT
        response = v1.GenerateResponse(model=model.name, system_fingerprint=model.fingerprint)
        rows = np.frombuffer(verdict.logprobs, LOGPROBS) if verdict.logprobs else None
        thoughts, texts, reason = [], [], ""
        for place, token in enumerate(tokens):
            if rows is not None:
                self._add_logprob(response, verdict, rows, kept, place, token)
            thought, text, reason = self._advance(token)
            thoughts.append(thought)
            texts.append(text)
            if reason:
                break
        count, own = (
            len(texts),
            v1.ORIGIN_CORRECTION if last in proposal.parents else v1.ORIGIN_BONUS,
        )
        response.token_ids.extend(tokens[:count])
        response.origins.extend(([v1.ORIGIN_DRAFT] * len(kept) + [own])[:count])
        response.text = "".join(texts)
        if self._splitter:
            response.reasoning_content = "".join(thoughts)
        if self._request.trace:
            for thought, text in zip(thoughts, texts, strict=True):
                response.pieces.add(text=text, reasoning_content=thought)
            if count > len(kept):
                nodes = zip(proposal.tokens, proposal.parents, strict=True)
                names = (model.vocabulary.name(token) for token, parent in nodes if parent == last)
                response.pieces[-1].rejected.extend(name.decode(errors="replace") for name in names)
        self._count_round(verdict, min(len(kept), count), times)
        if reason:
            response.finish_reason = reason
            response.MergeFrom(self._finish())
        return response

    def _advance(self, token: int) -> tuple[str, str, str]:
        """The thinking and text that `token` releases, and the finish reason if it is the last."""
        self._count += 1
        is_end = token in self._end_tokens
        is_last = is_end or self._count == self._request.max_tokens
        thought, text, has_stopped = "", "" if is_end else self._detokenizer.add(token), False
        if is_last:
            text += self._detokenizer.flush()
        if splitter := self._splitter:
            was_thinking = splitter.is_thinking
            thought, text = splitter.add(text, is_last)
            if was_thinking or splitter.is_thinking:
                self._totals.usage.reasoning_tokens = self._count
        if stops := self._stops:
            text, has_stopped = stops.add(text, self._count > self._request.decoding.min_tokens)
            text += stops.flush() if has_stopped or is_last else ""
        return thought, text, "stop" if has_stopped or is_end else "length" if is_last else ""

    def _add_logprob(
        self,
        response: v1.GenerateResponse,
        verdict: Verdict,
        rows: np.ndarray,
        kept: list[int],
        place: int,
        token: int,
    ) -> None:
        vocabulary, position = self._model.vocabulary, kept[place - 1] + 1 if place else 0
        _, value, best, values = rows[position].item()
        if token != verdict.corrections[position]:  # so a draft token, which a p/q rule kept
            value = rows["node"][position + 1]

        def add(entries: Any, token: int, value: float) -> Any:
            return entries.add(
                token_id=token,
                token_bytes=vocabulary.name(token),
                logprob=value,
                is_special=token in self._end_tokens or not vocabulary.text(token),
            )

        entry, count = add(response.logprobs, token, value), self._request.logprobs or 0
        entry.text_offset, count = (
            self._detokenizer.offset(token),
            min(count, self._model.vocab_size),
        )
        top = entry.top
        for other, value in zip(best[:count].tolist(), values[:count].tolist(), strict=True):
            add(top, other, value)

    def _count_round(self, verdict: Verdict, accepted: int, times: Times) -> None:
        self._rounds += 1
        if size := len(verdict.proposal.tokens):
            self._spec_steps += 1
            self._drafted += size
            self._accepted += accepted
        if self._rounds == 1:
            self._totals.timings.first_token_ms = (time.perf_counter() - self._arrived) * 1000
            self._totals.usage.cached_tokens = min(verdict.cached_tokens, len(self._request.prompt))
            self._first_round_count = self._count
        else:
            self._draft_ms += times.draft_ms
            self._verify_ms += times.verify_ms
            self._sampling_ms += times.sampling_ms
            self._rpc_ms += times.rpc_ms

    def _finish(self) -> v1.GenerateResponse:
        totals, usage, timings = self._totals, self._totals.usage, self._totals.timings
        usage.prompt_tokens, usage.completion_tokens = len(self._request.prompt), self._count
        usage.total_tokens = usage.prompt_tokens + usage.completion_tokens
        timings.total_ms = (time.perf_counter() - self._arrived) * 1000
        if later := self._count - self._first_round_count:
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
