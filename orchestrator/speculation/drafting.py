"""Gets each round's proposal: none, a fresh one, or one drafted while the target was busy."""

import contextlib
import re
import time
from dataclasses import dataclass, field

from orchestrator.fleet.replica import Replica
from orchestrator.fleet.sessions import DraftSession
from orchestrator.request import Request
from orchestrator.speculation.lookahead import Lookahead
from specserve import v1
from specserve.errors import InvalidRequest
from specserve.protocol import limits
from specserve.protocol.decoding import COUPLED
from specserve.protocol.proposal import read_tree
from specserve.protocol.tree import Tree


@dataclass
class Draft:
    order: v1.ProposeRequest | None = None  # None in a plain round
    proposal: v1.Proposal = field(default_factory=v1.Proposal)
    tree: Tree = field(default_factory=Tree)
    waited_ms: float = 0.0
    rpc_ms: float = 0.0  # the part of the wait that was spent in transit
    catch_up_ms: float = 0.0  # the part that was spent on reading prompts


class Drafter:
    def __init__(self, request: Request, vocab_size: int, session: DraftSession) -> None:
        self._request, self._vocab_size, self._session = request, vocab_size, session
        self._lookahead = Lookahead(session)

    async def propose(self, tokens: list[int], target: Replica) -> Draft:
        if self._lookahead.is_reading:  # plain rounds are better than a wait
            return Draft()
        started, draft = time.perf_counter(), Draft()
        foreseen = await self._lookahead.collect(tokens)
        if order := self._plan(tokens, target):
            if foreseen.proposal is not None:
                draft = self._checked(order, foreseen.proposal)
            if not _keeps_pace(draft, target):
                draft = await self._ask(tokens, order, target)
        draft.catch_up_ms += foreseen.catch_up_ms
        draft.waited_ms = (time.perf_counter() - started) * 1000
        await target.turns.wait_for_draft()
        return draft

    def work_ahead(self, tokens: list[int], target: Replica, draft: Draft) -> None:
        """Where the draft has hardware of its own, use it while the target verifies `draft`."""
        replica, order, request = self._session.replica, draft.order, self._request
        if replica is None or not replica.info.hardware_id or self._shares_hardware(target):
            return
        if order is None:
            if len(tokens) == len(request.prompt):  # both read the prompt at once
                self._lookahead.send(tokens, self._order(gamma=0))
        elif request.gamma is None and request.decoding.rule == COUPLED and replica.load == 1:
            verify_ms = target.planner.verify_ms(target.sharers, len(draft.tree))
            self._lookahead.draft_past(tokens, order, draft.proposal, verify_ms)

    def learn(self, target: Replica, draft: Draft, tokens: int) -> None:
        """Tell the planner how a round that it planned has turned out."""
        if self._request.gamma is not None:
            return
        if draft.order is None:
            target.planner.observe_plain(target.sharers)
        else:
            wait_ms = draft.waited_ms - draft.catch_up_ms
            target.planner.observe_speculation(target.sharers, len(draft.tree), tokens, wait_ms)

    def close(self) -> None:
        self._lookahead.cancel()
        self._session.detach()

    def _plan(self, tokens: list[int], target: Replica) -> v1.ProposeRequest | None:
        """What to ask of the draft, or None for a plain round."""
        request = self._request
        generated = len(tokens) - len(request.prompt)
        remaining = request.max_tokens - generated
        gamma = min(limits.MAX_GAMMA if request.gamma is None else request.gamma, remaining - 1)
        if gamma == 0 or not self._session.can_propose(tokens):
            return None
        if request.gamma is not None:
            return self._order(gamma)
        if generated == 0:  # the first token does not wait for the draft to read the prompt
            return None
        unread, trip_ms = self._session.unread(tokens), self._session.trip_ms
        prices = target.planner.plan(target.sharers, unread, remaining, trip_ms)
        return None if prices is None else self._order(gamma, prices)

    def _shares_hardware(self, target: Replica) -> bool:
        replica, theirs = self._session.replica, target.info.hardware_id
        return replica is not None and replica.info.hardware_id == theirs != ""

    def _order(self, gamma: int, prices: v1.Prices | None = None) -> v1.ProposeRequest:
        decoding, width = self._request.decoding_message, self._vocab_size
        return v1.ProposeRequest(decoding=decoding, gamma=gamma, prices=prices, vocab_size=width)

    async def _ask(self, tokens: list[int], order: v1.ProposeRequest, target: Replica) -> Draft:
        unread = self._session.unread(tokens)
        with target.turns.drafting() if self._shares_hardware(target) else contextlib.nullcontext():
            response = await self._session.propose(tokens, order)
        if order.prices.nodes and response.catch_up_ms:
            target.planner.observe_catch_up(unread, response.catch_up_ms)
        draft = self._checked(order, response.proposal)
        draft.rpc_ms, draft.catch_up_ms = self._session.trip_ms, response.catch_up_ms
        return draft

    def _checked(self, order: v1.ProposeRequest, proposal: v1.Proposal) -> Draft:
        """Drop a proposal that the target would refuse: a broken draft costs only speed."""
        try:
            tree = read_tree(proposal, self._request.decoding.rule, self._vocab_size, order.gamma)
        except InvalidRequest as error:
            if replica := self._session.replica:
                reason = re.sub(r" \d+", " N", str(error))  # so that it is logged once
                replica.complain(f"a proposal of the {replica} was dropped: {reason}")
            return Draft(order)
        return Draft(order, proposal, tree)


def _keeps_pace(draft: Draft, target: Replica) -> bool:
    """Whether a proposal in hand promises as many tokens as its round's time usually gives."""
    if draft.order is None:
        return False
    chances = [1.0]  # of the target's own token, and then of each node's whole path
    for parent, chance in zip(draft.tree.parents, draft.proposal.probabilities, strict=False):
        chances.append(chances[parent + 1] * chance)
    verify_ms = target.planner.verify_ms(target.sharers, len(draft.tree))
    return sum(chances) >= verify_ms * draft.order.prices.millisecond
