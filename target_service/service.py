"""Verify and Rollback."""

import math
import time
from concurrent.futures import Future

from prometheus_client import CollectorRegistry

from specserve import v1
from specserve.engine.cache.sequence import CachedSequence
from specserve.engine.checkpoint import Checkpoint
from specserve.engine.query import Answer, Program, Query
from specserve.engine.service import ModelService
from specserve.engine.settings import ModelSettings
from specserve.errors import Overflow, SetupError, require
from specserve.protocol import limits
from specserve.protocol.decoding import COUPLED, Decoding, check_token_ids, read_decoding
from specserve.protocol.proposal import read_tree
from specserve.protocol.tree import ROOT, Tree


class TargetService(ModelService):
    def __init__(
        self, settings: ModelSettings, found: Future[Checkpoint], registry: CollectorRegistry
    ) -> None:
        super().__init__(settings, found, as_draft=False, registry=registry)

    async def Verify(self, request: v1.VerifyRequest, caller: bytes) -> v1.VerifyResponse:
        arrived = time.perf_counter()
        if request.fingerprint not in ("", self.loaded.fingerprint):
            raise SetupError(f"this target has version {self.loaded.fingerprint}")
        context, vocab_size = request.context, self.loaded.vocab_size
        room = self.runner.context_length - context.keep - len(context.append)
        check_token_ids("context.append", context.append, vocab_size)
        decoding = read_decoding(request.decoding, vocab_size)
        tree = read_tree(request.proposal, decoding.rule, vocab_size, max_depth=max(room, 0))
        limit = limits.MAX_LOGPROBS
        require(request.logprobs <= limit, f"logprobs must be at most {limit}")

        response = await self.serve(
            context,
            decoding,
            len(tree),
            lambda sequence: _verify(sequence, tree, decoding, request),
        )
        response.total_ms = (time.perf_counter() - arrived) * 1000
        return response

    async def Rollback(self, request: v1.RollbackRequest, caller: bytes) -> v1.RollbackResponse:
        await self.batcher.rollback(request.session_id, request.keep)
        return v1.RollbackResponse(length=request.keep)


def _verify(
    sequence: CachedSequence, tree: Tree, decoding: Decoding, request: v1.VerifyRequest
) -> Program[v1.VerifyResponse]:
    guesses = () if decoding.rule == COUPLED or not tree else request.proposal.distributions
    logprobs = request.logprobs if request.HasField("logprobs") else None
    sequence.tree = tree
    answer = yield Query(decoding, rows=len(tree) + 1, guesses=guesses, logprobs=logprobs)

    corrections = [candidates[0] for candidates in answer.tokens]
    if decoding.rule == COUPLED:
        pairs = zip(tree.tokens, tree.parents, strict=True)
        acceptance = [float(token == corrections[parent + 1]) for token, parent in pairs]
    else:
        acceptance = []
        for node, (guess, residual) in enumerate(zip(guesses, answer.residuals, strict=True)):
            q = guess.probabilities[list(guess.tokens).index(tree.tokens[node])]
            acceptance.append(min(1.0, residual.p / q))
            corrections[node] = residual.token
    # After a guess, an overflow may be of a text that never comes about.
    overflows = [place for place, (score,) in enumerate(answer.scores) if not math.isfinite(score)]
    if 0 in overflows:
        raise Overflow(
            "the model's logits for this text are not finite; "
            "if it runs in float16, serve it with --dtype bfloat16"
        )

    return v1.VerifyResponse(
        acceptance=acceptance,
        corrections=corrections,
        logprobs=_logprobs(answer, request.logprobs, tree, corrections),
        last_pass=answer.last_pass,
        cached_tokens=sequence.reused,
        overflows=overflows,
    )


def _logprobs(answer: Answer, top: int, tree: Tree, corrections: list[int]) -> list[v1.Logprobs]:
    result = []
    for node, values in enumerate(answer.logprobs, ROOT):
        guessed = [tree.tokens[child] for child in tree.children(node)]
        tokens = [*list(values)[:top], corrections[node + 1], *guessed]
        result.append(v1.Logprobs(tokens=tokens, values=[values[token] for token in tokens]))
    return result
