"""A draft with no model: it guesses that the text will repeat itself."""

import asyncio
import time

from prometheus_client import CollectorRegistry

from draft_service.calibration import Calibration
from draft_service.guesses import Guess, Guesses, to_proposal, worth_sending
from draft_service.order import Order, read_order
from specserve import v1
from specserve.engine.sessions import Sessions, TokenSequence
from specserve.protocol.decoding import COUPLED
from specserve.rpc.metrics import watch

LOOKUP = "lookup"
_CONTEXT_LENGTH = 2**20
_ANY_TOKEN = 2**32


class LookupService:
    def __init__(self, session_ttl: float, registry: CollectorRegistry) -> None:
        self._sessions = Sessions(lambda _: TokenSequence(), _CONTEXT_LENGTH, session_ttl)
        self._calibration = Calibration()
        self._expire()
        watch(registry, "sessions", "Open sessions", lambda: self.session_count)

    @property
    def session_count(self) -> int:
        return len(self._sessions.by_age)

    def close(self) -> None:
        self._timer.cancel()

    async def Propose(self, request: v1.ProposeRequest, caller: bytes) -> v1.ProposeResponse:
        arrived = time.perf_counter()
        order = read_order(request, _ANY_TOKEN, _CONTEXT_LENGTH)
        guesses = Guesses(self._sessions.open(request.context), order, self._calibration)
        if order.pending is not None:  # looking up later takes no time worth hiding
            return v1.ProposeResponse()
        if order.is_planned and order.decoding.rule == COUPLED:
            chosen = guesses.likeliest(len(order.node_prices))
        else:
            chosen = _best_chain(guesses, order)
        proposal = to_proposal(worth_sending(chosen, order) if order.is_planned else chosen)
        if order.decoding.rule != COUPLED:  # nothing was drawn, so each q is all on one token
            for node, token in enumerate(proposal.tokens):
                proposal.probabilities[node] = 1
                proposal.distributions.add(tokens=[token], probabilities=[1])
        return v1.ProposeResponse(
            proposal=proposal, total_ms=(time.perf_counter() - arrived) * 1000
        )

    async def Release(self, request: v1.ReleaseRequest, caller: bytes) -> v1.ReleaseResponse:
        self._sessions.release(request.session_id)
        return v1.ReleaseResponse()

    async def Info(self, request: v1.ModelInfoRequest, caller: bytes) -> v1.ModelInfoResponse:
        return v1.ModelInfoResponse(
            model=LOOKUP,
            fingerprint=LOOKUP,
            context_length=_CONTEXT_LENGTH,
            sessions=self.session_count,
        )

    def _expire(self) -> None:
        self._sessions.expire()
        self._timer = asyncio.get_running_loop().call_later(1, self._expire)


def _best_chain(guesses: Guesses, order: Order) -> list[Guess]:
    chain, guess = [], guesses.root
    for _ in range(order.depth):
        guesses.add_children(guess)
        if not guess.children:
            break
        chain.append(guess := next(iter(guess.children.values())))
    return chain
