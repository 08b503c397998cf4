"""A draft that runs a model."""

import time

from prometheus_client import CollectorRegistry

from draft_service.order import Order, read_order
from draft_service.proposer import Proposer
from specserve import limits, v1
from specserve.engine.query import Program
from specserve.engine.sequence import CachedSequence
from specserve.engine.service import ModelService
from specserve.engine.settings import ModelSettings


class DraftModelService(ModelService):
    def __init__(self, settings: ModelSettings, registry: CollectorRegistry) -> None:
        super().__init__(settings, as_draft=True, registry=registry)
        self._proposer = Proposer(self.ops.steps_ahead)

    async def Propose(self, request: v1.ProposeRequest, caller: bytes) -> v1.ProposeResponse:
        arrived = time.perf_counter()
        width, tokens = self.loaded.vocab_size, request.context.append
        order = read_order(request, width, self.runner.context_length)
        if max(tokens, default=0) >= width:  # the target drew from padding that this model lacks
            tokens[:] = [token if token < width else 0 for token in tokens]
        nodes = limits.MAX_TREE_NODES if order.is_planned else order.depth
        response = await self.batcher.serve(
            request.context, nodes, lambda sequence: self._propose(sequence, order, arrived)
        )
        response.total_ms = (time.perf_counter() - arrived) * 1000
        return response

    def _propose(
        self, sequence: CachedSequence, order: Order, arrived: float
    ) -> Program[v1.ProposeResponse]:
        """Run the proposer, and keep count of its steps."""
        response, has_backlog = v1.ProposeResponse(), sequence.pending > limits.MAX_GAMMA + 1
        program = self._proposer.propose(sequence, order)
        try:
            answer = yield next(program)
            if has_backlog:
                response.catch_up_ms = (time.perf_counter() - arrived) * 1000
            while True:
                response.steps += answer.last_pass.steps
                answer = yield program.send(answer)
        except StopIteration as finished:
            response.proposal.CopyFrom(finished.value)
        return response
