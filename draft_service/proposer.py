"""Proposes with a model, in whichever way an order calls for."""

from draft_service.calibration import Calibration
from draft_service.chains import draw_chain
from draft_service.order import Order
from draft_service.step_costs import StepCosts
from draft_service.steps import Steps
from draft_service.trees import grow_branches, grow_tree
from specserve import v1
from specserve.engine.cache.sequence import CachedSequence
from specserve.engine.query import Program, Query
from specserve.protocol.decoding import COUPLED


class Proposer:
    """Holds what one draft replica has learnt from all its calls."""

    def __init__(self, steps_ahead: int) -> None:
        self._calibration, self._costs, self._steps_ahead = Calibration(), StepCosts(), steps_ahead

    def propose(self, sequence: CachedSequence, order: Order) -> Program[v1.ProposeResponse]:
        steps = Steps(sequence, order, self._calibration, self._costs, self._steps_ahead)
        proposal, branches = None, None
        if order.depth == 0:  # only read the context
            yield from steps.take(Query(order.decoding))
        elif order.pending is not None:
            branches = yield from grow_branches(steps, order.pending)
        elif order.is_planned and order.decoding.rule == COUPLED:
            proposal = yield from grow_tree(steps)
        else:
            proposal = yield from draw_chain(steps)
        return v1.ProposeResponse(proposal=proposal, branches=branches, steps=steps.taken)
