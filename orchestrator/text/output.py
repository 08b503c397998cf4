"""Turns rounds into responses: where to stop, the text, and the request's statistics."""

import time

from orchestrator.fleet.served_model import ServedModel
from orchestrator.request import Request
from orchestrator.speculation.loop import Round
from orchestrator.text.detokenizer import Detokenizer, StopStrings
from orchestrator.text.reasoning import ReasoningSplitter
from specserve import v1
from specserve.protocol.tree import ROOT


class Output:
    def __init__(self, request: Request, model: ServedModel, arrived: float) -> None:
        self._request, self._model, self._arrived = request, model, arrived
        is_constrained = bool(request.decoding.constraint)
        self._detokenizer = Detokenizer(model, request.prompt, is_constrained)
        self._splitter = ReasoningSplitter(request.decoding_message.thinking, is_constrained)
        self._stops = StopStrings(request.stop)
        self._count = self._first_round_count = 0
        self._totals = v1.GenerateResponse(seed=request.decoding.seed)

    def add(self, done: Round) -> v1.GenerateResponse:
        """The response for one round. It has a finish reason if it is the last."""
        model, tree, kept = self._model, done.draft.tree, done.kept
        response = v1.GenerateResponse(model=model.name, system_fingerprint=model.fingerprint)
        thoughts, texts = [], []
        for place, (parent, token) in enumerate(zip([ROOT, *kept], done.tokens, strict=True)):
            rejected = tree.children(parent) if place == len(kept) else []
            own = v1.ORIGIN_CORRECTION if rejected else v1.ORIGIN_BONUS
            if self._request.logprobs is not None:
                response.logprobs.append(self._logprob(token, done.verdict.logprobs[parent + 1]))
            thought, text, response.finish_reason = self._advance(token)
            thoughts.append(thought)
            texts.append(text)
            response.token_ids.append(token)
            response.origins.append(v1.ORIGIN_DRAFT if place < len(kept) else own)
            if self._request.trace:
                names = (model.vocabulary.name(tree.tokens[node]) for node in rejected)
                guesses = [name.decode(errors="replace") for name in names]
                response.pieces.add(text=text, reasoning_content=thought, rejected=guesses)
            if response.finish_reason:
                break
        response.reasoning_content, response.text = "".join(thoughts), "".join(texts)
        self._count_round(done, accepted=min(len(kept), len(texts)))
        if response.finish_reason:
            response.MergeFrom(self._finish())
        return response

    def _advance(self, token: int) -> tuple[str, str, str]:
        """The thinking and text that `token` releases, and the finish reason if it is the last."""
        decoding, was_thinking = self._request.decoding, self._splitter.is_thinking
        self._count += 1
        is_end = token in decoding.end_tokens
        is_last = is_end or self._count == self._request.max_tokens
        piece = "" if is_end else self._detokenizer.add(token)
        if is_last:
            piece += self._detokenizer.flush()
        thought, piece = self._splitter.add(piece, is_last)
        if was_thinking or self._splitter.is_thinking:
            self._totals.usage.reasoning_tokens = self._count
        text, has_stopped = self._stops.add(piece, may_stop=self._count > decoding.min_tokens)
        if has_stopped or is_last:
            return (
                thought,
                text + self._stops.flush(),
                "stop" if has_stopped or is_end else "length",
            )
        return thought, text, ""

    def _logprob(self, token: int, position: v1.Logprobs) -> v1.TokenLogprob:
        values = dict(zip(position.tokens, position.values, strict=True))
        vocabulary, ends = self._model.vocabulary, self._request.decoding.end_tokens

        def entry(token: int) -> v1.TokenLogprob:
            return v1.TokenLogprob(
                token_id=token,
                token_bytes=vocabulary.name(token),
                logprob=values[token],
                is_special=token in ends or not vocabulary.text(token),
            )

        result = entry(token)
        result.text_offset = self._detokenizer.offset(token)
        result.top.extend(map(entry, list(values)[: self._request.logprobs]))
        return result

    def _count_round(self, done: Round, accepted: int) -> None:
        totals, timings, last_pass = self._totals, self._totals.timings, done.verdict.last_pass
        timings.rounds += 1
        if done.draft.tree:
            totals.num_spec_steps += 1
            totals.num_draft_tokens += len(done.draft.tree)
            totals.num_accepted_draft_tokens += accepted
        if timings.rounds == 1:
            timings.first_token_ms = (time.perf_counter() - self._arrived) * 1000
            totals.usage.cached_tokens = done.verdict.cached_tokens
            self._first_round_count = self._count
        else:
            timings.draft_ms += done.draft.waited_ms - done.draft.rpc_ms
            timings.verify_ms += last_pass.model_ms
            timings.sampling_ms += last_pass.sampling_ms
            timings.rpc_ms += done.draft.rpc_ms + done.verify_ms - done.verdict.total_ms

    def _finish(self) -> v1.GenerateResponse:
        totals, usage, timings = self._totals, self._totals.usage, self._totals.timings
        usage.prompt_tokens, usage.completion_tokens = len(self._request.prompt), self._count
        usage.total_tokens = usage.prompt_tokens + usage.completion_tokens
        timings.total_ms = (time.perf_counter() - self._arrived) * 1000
        if later := self._count - self._first_round_count:
            timings.tokens_per_second = later / (timings.total_ms - timings.first_token_ms) * 1000
        steps = max(1, totals.num_spec_steps)
        totals.mean_acceptance_length = 1 + totals.num_accepted_draft_tokens / steps
        return totals
