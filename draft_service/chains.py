"""Drafts a chain: for a fixed gamma, and under the p/q rules."""

import dataclasses
import math

from draft_service.steps import CANDIDATES, Steps
from specserve import v1
from specserve.engine.query import Program, Query
from specserve.protocol import limits
from specserve.protocol.decoding import COUPLED, Decoding
from specserve.protocol.noise import Stream


def draw_chain(steps: Steps) -> Program[v1.Proposal]:
    """Whatever is drawn is sent: under p/q, dropping a token for its q would bias the text."""
    order, proposal, guess = steps.order, v1.Proposal(), steps.guesses.root
    query, sends_q = _query(order.decoding), order.decoding.rule != COUPLED
    while True:
        further = steps.worth_queueing(order.depth - len(guess.path))
        answer = yield from steps.take(dataclasses.replace(query, further_steps=further))
        for row, tokens in enumerate(answer.tokens):
            scores, q = answer.scores[row], answer.probabilities[row]
            if scores[0] == -math.inf or (sends_q and q[-1] > 0):
                return proposal  # ties made q too wide to send, whichever token was drawn
            steps.guesses.add_children(guess, tokens[:CANDIDATES], scores[:CANDIDATES])
            proposal.parents.append(len(guess.path) - 1)
            guess = guess.child(tokens[0])
            proposal.tokens.append(tokens[0])
            proposal.probabilities.append(q[0] if sends_q else guess.given_parent)
            if sends_q:
                support = {token: value for token, value in zip(tokens, q, strict=True) if value}
                proposal.distributions.add(tokens=support, probabilities=support.values())
        if not steps.chain_goes_on(len(guess.path), guess.chance):
            return proposal
        steps.sequence.tree.add(proposal.tokens[-1], proposal.parents[-1])


def _query(decoding: Decoding) -> Query:
    if decoding.rule == COUPLED:
        return Query(decoding, candidates=CANDIDATES)
    # q is cut to what can be sent. One more candidate shows whether ties have let others in.
    top_k = min(decoding.top_k or limits.MAX_SUPPORT, limits.MAX_SUPPORT - 1)
    count = limits.MAX_SUPPORT if decoding.temperature else CANDIDATES
    return Query(decoding._replace(top_k=top_k), candidates=count, stream=Stream.DRAFT)
