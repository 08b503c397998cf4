"""A draft that runs a model."""

import functools
import time
from concurrent.futures import Future

from prometheus_client import CollectorRegistry

from draft_service.order import read_order
from draft_service.proposer import Proposer
from specserve import v1
from specserve.engine.checkpoint import Checkpoint
from specserve.engine.service import ModelService
from specserve.engine.settings import ModelSettings
from specserve.protocol import limits


class DraftModelService(ModelService):
    def __init__(
        self, settings: ModelSettings, found: Future[Checkpoint], registry: CollectorRegistry
    ) -> None:
        super().__init__(settings, found, as_draft=True, registry=registry)
        self.proposer = Proposer(self.ops.steps_ahead)

    async def Propose(self, request: v1.ProposeRequest, caller: bytes) -> v1.ProposeResponse:
        arrived, prompt_seconds = time.perf_counter(), self.batcher.scheduler.prompt_seconds
        width, tokens = self.loaded.vocab_size, request.context.append
        order = read_order(request, width, self.runner.context_length)
        if max(tokens, default=0) >= width:  # the target drew from padding that this model lacks
            tokens[:] = [token if token < width else 0 for token in tokens]
        nodes = limits.MAX_TREE_NODES if order.is_planned else order.depth
        start = functools.partial(self.proposer.propose, order=order)
        response = await self.serve(request.context, order.decoding, nodes, start)
        response.total_ms = (time.perf_counter() - arrived) * 1000
        prompt_ms = (self.batcher.scheduler.prompt_seconds - prompt_seconds) * 1000
        response.catch_up_ms = min(prompt_ms, response.total_ms)
        return response
