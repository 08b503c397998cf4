"""The speculation loop of one request."""

import time
from dataclasses import dataclass

from orchestrator import rules
from orchestrator.planner import Planner
from orchestrator.request import Request
from orchestrator.sessions import DraftSession, TargetSession
from specserve import limits, noise, v1
from specserve.errors import InvalidRequest
from specserve.proposal import read_tree
from specserve.tree import Tree


@dataclass(frozen=True)
class Round:
    tree: Tree
    verdict: v1.VerifyResponse
    outcome: rules.Outcome
    draft_ms: float
    rpc_ms: float

    @property
    def tokens(self) -> list[int]:
        return [*(self.tree.tokens[node] for node in self.outcome.kept), self.outcome.token]


class Speculation:
    def __init__(
        self, request: Request, vocab_size: int, draft: DraftSession, target: TargetSession
    ) -> None:
        self._request, self._vocab_size = request, vocab_size
        self._draft, self._target = draft, target
        self._rule = rules.by_name(request.decoding.rule)
        self._tokens = list(request.prompt)

    async def round(self) -> Round:
        """Propose, verify, and keep what the rule allows: always at least one token."""
        request, tokens = self._request, self._tokens
        replica = await self._target.wait(tokens)
        planner, load = replica.planner, replica.load + replica.others

        order = self._plan(planner, load)
        unread, started = len(tokens) - self._draft.sent, time.perf_counter()
        drafted = await self._draft.propose(tokens, order) if order else v1.ProposeResponse()
        propose_ms = (time.perf_counter() - started) * 1000
        tree = self._check(drafted.proposal, order)

        question = v1.VerifyRequest(
            decoding=request.decoding_message, proposal=drafted.proposal, logprobs=request.logprobs
        )
        verdict, verify_ms = await self._target.verify(tokens, question)

        outcome = self._rule(tree, verdict.acceptance, verdict.corrections, self._uniform)
        rpc_ms = propose_ms - drafted.total_ms + verify_ms - verdict.total_ms
        done = Round(tree, verdict, outcome, drafted.total_ms, rpc_ms)
        tokens += done.tokens

        if drafted.catch_up_ms:
            planner.observe_catch_up(unread, drafted.catch_up_ms)
        if order is None:
            planner.observe_plain(load)
        elif order.HasField("prices"):
            draft_ms = propose_ms - drafted.catch_up_ms
            planner.observe_speculation(load, len(tree), len(done.tokens), draft_ms)
        return done

    def _plan(self, planner: Planner, load: int) -> v1.ProposeRequest | None:
        """What to ask of the draft, if anything."""
        request, tokens = self._request, self._tokens
        generated = len(tokens) - len(request.prompt)
        remaining = request.max_tokens - generated
        gamma = min(limits.MAX_GAMMA if request.gamma is None else request.gamma, remaining - 1)
        if gamma == 0 or not self._draft.can_propose(tokens):
            return None
        prices = None
        if request.gamma is None:
            if generated == 0:  # the first token does not wait for the draft to read the prompt
                return None
            prices = planner.plan(load, len(tokens) - self._draft.sent, remaining)
            if prices is None or not prices.nodes:
                return None
        return v1.ProposeRequest(
            decoding=request.decoding_message,
            gamma=gamma,
            prices=prices,
            vocab_size=self._vocab_size,
        )

    def _check(self, proposal: v1.Proposal, order: v1.ProposeRequest | None) -> Tree:
        """Empty a proposal that the target would refuse: a broken draft costs only speed."""
        try:
            depth = order.gamma if order else 0
            return read_tree(proposal, self._request.decoding.rule, self._vocab_size, depth)
        except InvalidRequest:
            proposal.Clear()
            return Tree()

    def _uniform(self, node: int) -> float:
        key = noise.key(self._request.decoding.seed, len(self._tokens), noise.Stream.TEST)
        return noise.uniform(key, node)
