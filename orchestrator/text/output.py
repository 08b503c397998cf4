"""Turns rounds into responses: where to stop, the text, and the request's statistics."""

import time
from typing import NamedTuple

import numpy as np

from orchestrator.fleet.served_model import ServedModel
from orchestrator.request import Request
from orchestrator.speculation.verdict import Verdict
from orchestrator.text.calls import CallParser
from orchestrator.text.detokenizer import Detokenizer, StopStrings
from orchestrator.text.logprobs import LogprobWriter
from orchestrator.text.reasoning import ReasoningSplitter
from specserve import v1
from specserve.protocol.decoding import constraint_key
from specserve.protocol.logprobs import LOGPROBS
from specserve.protocol.proposals import ROOT
from specserve.vocabulary import MARK, marked_token


class Times(NamedTuple):
    """Of one round, as in `v1.Timings`."""

    draft_ms: float
    verify_ms: float
    sampling_ms: float
    rpc_ms: float


class Output:
    def __init__(self, request: Request, model: ServedModel, arrived: float) -> None:
        self._request, self._model, self._arrived = request, model, arrived
        self._end_tokens = frozenset(request.decoding.end_tokens)
        is_constrained, marked = bool(request.decoding.constraint), model.vocabulary.marked
        shows_special, thinking = (
            not request.skips_special_tokens,
            request.decoding_message.thinking,
        )
        self._detokenizer = Detokenizer(model, request.prompt, is_constrained, shows_special)
        self._splitter = (
            ReasoningSplitter(thinking, is_constrained, marked) if thinking.closing else None
        )
        self._calls = request.calls and CallParser(
            request.calls, marked, is_constrained, self._may_open_with
        )
        self._once_opened = request.constraint_once_opened
        self.new_decoding: v1.Decoding | None = None  # for the tokens after those of the last round
        markers = "".join(m for part in (self._splitter, self._calls) if part for m in part.markers)
        self._marks = {marked_token(found): found for found in MARK.findall(markers)}
        self._stops = StopStrings(request.stop, request.includes_stop) if request.stop else None
        self._logprobs = LogprobWriter(model, request.logprobs or 0, self._end_tokens)
        self._count = self._first_round_count = 0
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
        thoughts, texts, reason = [], [], ""
        for place, token in enumerate(tokens):
            if rows is not None:
                self._add_logprob(
                    response, verdict, rows, kept[place - 1] + 1 if place else 0, token
                )
            thought, text, reason = self._advance(token, response)
            thoughts.append(thought)
            texts.append(text)
            if reason or self.new_decoding:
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

    def finish_empty(self) -> v1.GenerateResponse:
        response = self._finish()
        response.model, response.system_fingerprint = self._model.name, self._model.fingerprint
        response.finish_reason = "length"
        return response

    def _advance(self, token: int, response: v1.GenerateResponse) -> tuple[str, str, str]:
        """The thinking and text that `token` releases, and the finish reason if it is the last."""
        self._count += 1
        request, is_end = self._request, token in self._end_tokens
        is_last = is_end or self._count == request.max_tokens
        thought, text, stop = "", "", ""
        if not is_end or request.includes_stop:
            text = self._marks.get(token) or self._detokenizer.add(token)
        if is_last:
            text += self._detokenizer.flush()
        if splitter := self._splitter:
            was_thinking = splitter.is_thinking
            thought, text = splitter.add(text, is_last)
            if was_thinking or splitter.is_thinking:
                self._totals.usage.reasoning_tokens = self._count
        if calls := self._calls:
            text = calls.add(text, is_last, response.tool_calls)
        if self._marks:
            thought, text = self._unmarked(thought), self._unmarked(text)
        if stops := self._stops:
            text, stop = stops.add(text, self._count > request.decoding.min_tokens)
            text += stops.flush() if stop or is_last or (calls and calls.is_opened) else ""
            self._totals.stop_reason = stop
        if is_last or stop:
            ending = "tool_calls" if calls and calls.count and is_end else "stop"
            return thought, text, ending if stop or is_end else "length"
        if calls and calls.is_opened and self._once_opened:
            self._constrain(self._once_opened, calls.lead)
        return thought, text, ""

    def _may_open_with(self, lead: str) -> bool:
        """Whether what a token has after the opening of a call could be the call's start."""
        if self._once_opened is None:  # a grammar has seen to that
            return True
        key = constraint_key(v1.Decoding(constraint=self._once_opened))
        is_whole = not self._detokenizer.is_inside_character
        return is_whole and (not lead or self._model.grammars.allows_start(key, lead))

    def _constrain(self, constraint: v1.Constraint, lead: str) -> None:
        self.new_decoding = decoding = v1.Decoding()
        decoding.CopyFrom(self._request.decoding_message)
        decoding.ClearField("thinking")
        decoding.constraint.CopyFrom(constraint)
        decoding.constraint_start = len(self._request.prompt) + self._count
        decoding.constraint_lead, self._once_opened = lead, None

    def _unmarked(self, text: str) -> str:
        if self._request.skips_special_tokens:
            return MARK.sub("", text)
        return MARK.sub(lambda m: self._model.vocabulary.name(marked_token(m[0])).decode(), text)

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
        entry.text_offset = self._detokenizer.offset(token)

    def _count_round(self, verdict: Verdict, accepted: int, times: Times) -> None:
        self._rounds += 1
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
