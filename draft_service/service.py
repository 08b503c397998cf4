"""ProposeBatch, and Propose for one session."""

import asyncio
import math

import numpy as np
from prometheus_client import CollectorRegistry

from draft_service.proposers import Budget, Proposer
from draft_service.trees import branches, expansion, growth, selection
from draft_service.trees.tables import open_tables, remember
from specserve import v1
from specserve.engine.job import Call, Job
from specserve.engine.records import survey
from specserve.engine.service import BatchService, trial_batch
from specserve.errors import InvalidRequest, require
from specserve.protocol import limits, proposals
from specserve.protocol.decoding import COUPLED, check_count


class DraftService(BatchService):
    def __init__(self, proposer: Proposer, session_ttl: float, registry: CollectorRegistry) -> None:
        self.proposer, self.tables = proposer, open_tables(proposer.sessions)
        self.tables.memory["token"] = 0  # takes its pages now, so a replica's size stays level
        super().__init__(proposer, "draft", session_ttl, registry)
        trial = v1.ProposeBatchRequest(batch=trial_batch(COUPLED), gammas=[1])
        trial.pending.proposal.CopyFrom(v1.Proposal(tokens=[0], parents=[proposals.ROOT]))
        self.warm_up(trial)
        growth.refresh(self.tables, np.int64(0))
        expansion.graft(self.tables, 0, np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))

    ProposeBatch = BatchService.exchange

    def check(self, request: v1.ProposeBatchRequest) -> None:
        gammas, prices, most = request.gammas[:], request.prices, limits.MAX_GAMMA
        require(len(gammas) == len(request.batch.sessions), "each entry must have a gamma")
        require(max(gammas, default=0) <= most, f"gamma must be at most {most}")
        check_count("prices.nodes", prices.nodes, limits.MAX_BATCH_NODES)
        values = [*prices.nodes[:], prices.millisecond]
        require(
            min(values) >= 0 and sum(values) < math.inf, "prices must be finite, and not negative"
        )
        require(
            all(each.entry < len(gammas) for each in request.states), "states must have entries"
        )
        ended = {ending.session for ending in request.batch.endings[:]}
        require(ended.issubset(request.batch.releases[:]), "endings must be of released sessions")
        if request.HasField("pending"):
            require(len(gammas) == 1, "pending needs a batch of one")
            proposals.from_message(request.pending.proposal, COUPLED)

    def serve(self, job: Job) -> list[v1.ProposeBatchResponse]:
        for call in job.calls:
            for ending in call.request.batch.endings[:]:
                if (slot := self.sessions.slots.get((call.owner, ending.session))) is not None:
                    remember(self.tables, slot, ending.tokens[:])
        self.proposer.update(job)
        gammas, budgets = job.column(lambda request: request.gammas), [*map(_budget, job.calls)]
        if any(budget.drafts_ahead for budget in budgets):
            sizes = np.zeros(job.size, np.int64)
            for call in job.calls:
                sizes[call.entries] = len(call.request.pending.proposal.tokens)
                if call.request.HasField("pending"):
                    record = self.sessions.records[job.slots[entry := call.entries.start]]
                    if not (record["is_planned"] and record["is_coupled"]):
                        job.fail(entry, InvalidRequest("pending needs prices and the coupled rule"))
            tokens = job.column(lambda request: request.pending.proposal.tokens)
            parents = job.column(lambda request: request.pending.proposal.parents)
            self.sessions.plant(job, sizes, tokens, parents)
        q = self.proposer.propose(job, self.tables, gammas, budgets)
        return [self._respond(job, *pair, q) for pair in zip(job.calls, budgets, strict=True)]

    async def Propose(self, request: v1.ProposeRequest, caller: bytes) -> v1.ProposeResponse:
        is_planned, most = request.HasField("prices"), len(request.prices.nodes)
        check_count("prices.nodes", request.prices.nodes, limits.MAX_TREE_NODES)
        batch = v1.ProposeBatchRequest(gammas=[request.gamma], prices=request.prices)
        if request.HasField("pending"):
            batch.pending.CopyFrom(request.pending)
        elif is_planned and most < request.gamma <= limits.MAX_GAMMA:
            batch.gammas[0] = most
        opening = v1.Opening(
            decoding=request.decoding, vocab_size=request.vocab_size, is_planned=is_planned
        )
        response = await self.alone(request.context, opening, batch)
        (proposal,), passes = proposals.unpack(response.proposals), response.outcome.passes
        return v1.ProposeResponse(
            proposal=proposals.to_message(proposal),
            total_ms=response.outcome.total_ms,
            catch_up_ms=sum(p.model_ms + p.sampling_ms for p in passes if p.prefill_rows),
            steps=len(passes),
            branches=response.branches,
        )

    async def Introduce(self, request: v1.IntroduceRequest, caller: bytes) -> v1.IntroduceResponse:
        name = await asyncio.to_thread(self.proposer.introduce, request.tokenizer)
        return v1.IntroduceResponse(tokenizer_id=name)

    async def Info(self, request: v1.ModelInfoRequest, caller: bytes) -> v1.ModelInfoResponse:
        return self.proposer.info(request)

    def _respond(
        self, job: Job, call: Call, budget: Budget, q: np.ndarray | None
    ) -> v1.ProposeBatchResponse:
        response, slots = v1.ProposeBatchResponse(), job.slots[call.entries]
        if budget.drafts_ahead:
            if slots[0] >= 0:
                response.branches.extend(
                    branches.pack(self.tables, slots, budget.prices, budget.outcomes)
                )
            slots = np.full(1, -1)
        sizes, tokens, parents, chances = selection.pack(self.tables, slots, budget.prices, 0)
        out = response.proposals
        out.sizes.extend(counts := sizes.tolist())
        out.tokens.extend(tokens.tolist())
        out.parents.extend(parents.tolist())
        out.probabilities.extend(chances.tolist())
        if survey(self.sessions.records, slots)[1]:
            is_coupled = self.sessions.records["is_coupled"][slots]
            drawn_from = np.split(proposals.certain(tokens), sizes.cumsum()[:-1])
            if q is not None:
                for entry in q["q"][call.entries, :1, 0].nonzero()[0].tolist():
                    drawn_from[entry] = q[call.entries.start + entry]
            entries = zip(drawn_from, counts, is_coupled.tolist(), strict=True)
            out.distributions.extend(b"" if none else own[:n].tobytes() for own, n, none in entries)
        job.report(call, response.outcome)
        return response


def _budget(call: Call) -> Budget:
    request = call.request
    drafts_ahead = request.HasField("pending")
    ms = request.pending.budget_ms if drafts_ahead else request.budget_ms or math.inf
    prices, deadline = np.array(request.prices.nodes[:]), call.arrived + ms / 1000
    return Budget(call.entries, prices, request.prices.millisecond, deadline, drafts_ahead)
