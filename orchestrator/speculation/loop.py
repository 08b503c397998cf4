"""The speculation loop of one request."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from functools import partial

from orchestrator.fleet.sessions import TargetSession
from orchestrator.request import Request
from orchestrator.speculation import rules
from orchestrator.speculation.drafting import Draft, Drafter
from specserve import v1
from specserve.protocol import noise
from specserve.protocol.tree import Tree


@dataclass(frozen=True)
class Round:
    draft: Draft
    verdict: v1.VerifyResponse
    verify_ms: float
    kept: list[int]  # nodes of the draft's tree
    tokens: list[int]  # theirs, then the target's own


async def speculate(
    request: Request, drafter: Drafter, target: TargetSession
) -> AsyncGenerator[Round, None]:
    """Rounds, until the caller stops. Each gives at least one token."""
    rule, tokens = rules.by_name(request.decoding.rule), list(request.prompt)
    try:
        while True:
            replica = await target.wait(tokens)
            draft = await drafter.propose(tokens, replica)
            drafter.work_ahead(tokens, replica, draft)

            question = v1.VerifyRequest(
                decoding=request.decoding_message,
                proposal=draft.proposal,
                logprobs=request.logprobs,
            )
            verdict, verify_ms = await target.verify(tokens, question)

            r = partial(
                noise.uniform, noise.key(request.decoding.seed, len(tokens), noise.Stream.TEST)
            )
            kept, own = rule(draft.tree, verdict.acceptance, verdict.corrections, r)
            if verdict.overflows:
                kept, own = _stop_before_overflow(draft.tree, kept, own, verdict.overflows)
            new = [*(draft.tree.tokens[node] for node in kept), own]

            # Nothing is rolled back here: the next calls say which tokens to keep.
            tokens += new
            drafter.learn(replica, draft, len(new))
            yield Round(draft, verdict, verify_ms, kept, new)
    finally:
        drafter.close()
        target.detach()


def _stop_before_overflow(
    tree: Tree, kept: list[int], own: int, overflows: Sequence[int]
) -> rules.Outcome:
    """The output may end with that guess. If it does not, the next round fails, as a plain one."""
    for count, node in enumerate(kept):
        if node + 1 in overflows:
            return rules.Outcome(kept[:count], tree.tokens[node])
    return rules.Outcome(kept, own)
