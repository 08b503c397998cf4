"""Gets each round's proposal: none, a fresh one, or one drafted while the target was busy."""

import asyncio
import time
from dataclasses import dataclass, field

from orchestrator.replica import Replica
from orchestrator.request import Request
from orchestrator.sessions import DraftSession
from specserve import limits, v1
from specserve.decoding import COUPLED
from specserve.errors import InvalidRequest
from specserve.proposal import read_tree
from specserve.tree import Tree

_AHEAD_SHARE = 0.85  # of the time until the verdict, that the draft may spend working ahead


@dataclass
class Draft:
    proposal: v1.Proposal = field(default_factory=v1.Proposal)
    tree: Tree = field(default_factory=Tree)
    order: v1.ProposeRequest | None = None  # None in a plain round
    waited_ms: float = 0.0
    rpc_ms: float = 0.0  # the part of the wait that was spent in transit
    catch_up_ms: float = 0.0


class Drafter:
    def __init__(self, request: Request, vocab_size: int, session: DraftSession) -> None:
        self._request, self._vocab_size, self._session = request, vocab_size, session
        self._ahead: asyncio.Task[v1.ProposeResponse] | None = None
        self._ahead_from = 0  # the length of the text that it started from
        self._trip_ms = 0.0

    async def propose(self, tokens: list[int], target: Replica) -> Draft:
        started = time.perf_counter()
        ahead = await self._ahead if self._ahead else v1.ProposeResponse()
        draft = Draft(order=self._order(tokens, target))
        if ahead.catch_up_ms:
            draft.catch_up_ms = (time.perf_counter() - started) * 1000
        self._ahead = None
        if draft.order and not self._take_branch(draft, draft.order, ahead, tokens, target):
            unread, asked = len(tokens) - self._session.sent, time.perf_counter()
            response = await self._session.propose(tokens, draft.order)
            self._accept(draft, response.proposal, draft.order.gamma)
            self._trip_ms = draft.rpc_ms = (time.perf_counter() - asked) * 1000 - response.total_ms
            if draft.order.prices.nodes and response.catch_up_ms:
                target.planner.observe_catch_up(target.sharers, unread, response.catch_up_ms)
            draft.catch_up_ms += response.catch_up_ms
        draft.waited_ms = (time.perf_counter() - started) * 1000
        return draft

    def work_ahead(self, tokens: list[int], target: Replica, draft: Draft) -> None:
        """Where the draft has hardware of its own, use it while the target verifies `draft`."""
        replica, order = self._session.replica, draft.order
        if replica is None or replica.info.hardware_id in ("", target.info.hardware_id):
            return
        is_first_round = len(tokens) == len(self._request.prompt)
        grows_trees = order and order.prices.nodes and self._request.decoding.rule == COUPLED
        if is_first_round and order is None:  # both read the prompt at once
            order = self._question(gamma=0, prices=None)
        elif order and grows_trees and replica.load == 1:
            due_ms = target.planner.verify_ms(target.sharers, len(draft.tree)) - self._trip_ms
            if due_ms <= 0:
                return
            order.pending.CopyFrom(
                v1.Pending(proposal=draft.proposal, budget_ms=_AHEAD_SHARE * due_ms)
            )
        else:
            return
        self._ahead = asyncio.create_task(self._session.propose(tokens.copy(), order))
        self._ahead_from = len(tokens)

    def learn(self, target: Replica, draft: Draft, tokens: int) -> None:
        if self._request.gamma is not None:
            return
        if draft.order is None:
            target.planner.observe_plain(target.sharers)
        else:
            wait_ms = draft.waited_ms - draft.catch_up_ms
            target.planner.observe_speculation(target.sharers, len(draft.tree), tokens, wait_ms)

    def close(self) -> None:
        if self._ahead:
            self._ahead.cancel()
        self._session.detach()

    def _order(self, tokens: list[int], target: Replica) -> v1.ProposeRequest | None:
        request, prices = self._request, None
        generated = len(tokens) - len(request.prompt)
        remaining = request.max_tokens - generated
        gamma = min(limits.MAX_GAMMA if request.gamma is None else request.gamma, remaining - 1)
        if gamma == 0 or not self._session.can_propose(tokens):
            return None
        if request.gamma is None:
            if generated == 0:  # the first token does not wait for the draft to read the prompt
                return None
            prices = target.planner.plan(
                target.sharers, len(tokens) - self._session.sent, remaining
            )
            if prices is None:
                return None
        return self._question(gamma, prices)

    def _question(self, gamma: int, prices: v1.Prices | None) -> v1.ProposeRequest:
        decoding, width = self._request.decoding_message, self._vocab_size
        return v1.ProposeRequest(decoding=decoding, gamma=gamma, prices=prices, vocab_size=width)

    def _take_branch(
        self,
        draft: Draft,
        order: v1.ProposeRequest,
        ahead: v1.ProposeResponse,
        tokens: list[int],
        target: Replica,
    ) -> bool:
        """Use what was drafted for the outcome that came, unless a fresh proposal would pay."""
        for branch in ahead.branches:
            if branch.outcome == tokens[self._ahead_from :]:
                self._accept(draft, branch.proposal, order.gamma)
                chances = [1.0]
                for parent, chance in zip(
                    draft.tree.parents, draft.proposal.probabilities, strict=False
                ):
                    chances.append(chances[parent + 1] * chance)
                verify_ms = target.planner.verify_ms(target.sharers, len(draft.tree))
                return sum(chances) >= verify_ms * order.prices.millisecond
        return False

    def _accept(self, draft: Draft, proposal: v1.Proposal, depth: int) -> None:
        """Drop a proposal that the target would refuse: a broken draft costs only speed."""
        try:
            draft.tree = read_tree(proposal, self._request.decoding.rule, self._vocab_size, depth)
            draft.proposal = proposal
        except InvalidRequest:
            draft.tree, draft.proposal = Tree(), v1.Proposal()
