"""Takes the model's steps for one Propose call, and says what another would cost."""

from draft_service.calibration import Calibration
from draft_service.guesses import Guesses
from draft_service.order import Order
from draft_service.step_costs import StepCosts
from specserve.engine.cache.sequence import CachedSequence
from specserve.engine.query import Answer, Program, Query

CANDIDATES = 8  # of the model's best tokens, at each guess that it reads


class Steps:
    def __init__(
        self,
        sequence: CachedSequence,
        order: Order,
        calibration: Calibration,
        costs: StepCosts,
        most_queued: int,
    ) -> None:
        self.sequence, self.order, self.costs = sequence, order, costs
        self.guesses = Guesses(sequence, order, calibration)
        self.first_choice = calibration.first_choice
        self.taken = 0
        self._most_queued = most_queued

    def take(self, query: Query) -> Program[Answer]:
        answer = yield query
        self.taken += answer.last_pass.steps
        self.costs.observe(answer.last_pass)
        return answer

    def price(self, rows: int) -> float:
        """Of a step, in tokens."""
        return self.order.millisecond_price * self.costs.ms(rows)

    def chain_goes_on(self, length: int, chance: float) -> bool:
        """Whether a chain that is kept with this chance should have one more token."""
        order, prices = self.order, self.order.node_prices
        if length >= order.depth or not order.is_planned:
            return length < order.depth
        return chance * self.first_choice > self.price(1) + prices[length] - prices[length - 1]

    def worth_queueing(self, depth: int) -> int:
        """Steps to take beyond the next without looking at results, at most `depth` in all."""
        if self.order.decoding.follows_history:  # each token is then needed on the host
            return 0
        if self.order.is_planned and not self.costs.ms(1):  # none is timed yet, so all seem free
            return 0
        steps, most = 1, min(depth, self._most_queued)
        while steps < most and self.chain_goes_on(steps, self.first_choice**steps):
            steps += 1
        return steps - 1
