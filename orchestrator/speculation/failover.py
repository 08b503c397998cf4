"""Takes a request from target to target, until one has finished it."""

import time
from collections.abc import AsyncGenerator

from orchestrator.fleet.catalog import Pin
from orchestrator.fleet.placement import wait_for_targets
from orchestrator.fleet.pool import choose
from orchestrator.fleet.replica import Replica
from orchestrator.fleet.served_model import ServedModel
from orchestrator.speculation.loop import Loop
from orchestrator.speculation.stream import Stream
from orchestrator.speculation.surroundings import Surroundings
from orchestrator.speculation.verifying import Moved
from specserve import v1
from specserve.errors import SpecserveError
from specserve.protocol import limits

_MOST_INTERNAL_ERRORS = 2  # a request that breaks every replica must not tour them for ever


class Loops:
    def __init__(self, around: Surroundings) -> None:
        self._around = around
        self.by_target: dict[Replica[ServedModel], Loop] = {}

    async def generate(
        self, stream: Stream, model: ServedModel, pin: Pin
    ) -> AsyncGenerator[v1.GenerateResponse, None]:
        fleet, deadline, internal_errors = self._around.fleet, None, 0
        try:
            while True:
                needed = min(stream.length + limits.MAX_GAMMA, stream.final_length)
                targets = await wait_for_targets(fleet, model, pin, needed, deadline)
                target = choose(targets, stream.tokens, stream.opening.cache_scope)
                self._loop(target, model).join(stream)
                try:
                    while True:
                        response, deadline, internal_errors = await stream.get(), None, 0
                        pin.fix(model)
                        yield response
                        if response.finish_reason:
                            return
                except Moved as moved:
                    internal_errors += type(moved.cause) is SpecserveError
                    if moved.cause and internal_errors >= _MOST_INTERNAL_ERRORS:
                        raise moved.cause from None
                    deadline = deadline or time.monotonic() + fleet.patience
        finally:
            stream.close()

    def _loop(self, target: Replica[ServedModel], model: ServedModel) -> Loop:
        if target not in self.by_target or self.by_target[target].model is not model:
            present = set(self._around.fleet.targets.replicas)
            self.by_target = {t: loop for t, loop in self.by_target.items() if t in present}
            self.by_target[target] = Loop(target, model, self._around)
        return self.by_target[target]
