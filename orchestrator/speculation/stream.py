"""One request while it is being generated: its tokens, its sessions, and its unread responses."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from typing import Any

from orchestrator.fleet.draft_model import DraftModel
from orchestrator.fleet.replica import Replica
from orchestrator.fleet.served_model import ServedModel
from orchestrator.fleet.sessions import Session
from orchestrator.request import Request
from orchestrator.speculation.prediction import Prediction
from orchestrator.speculation.verdict import Verdict
from orchestrator.text.echo import Echo
from orchestrator.text.output import Output
from specserve import v1
from specserve.protocol import rules
from specserve.protocol.hidden_states import StateLog
from specserve.protocol.limits import MAX_TREE_NODES
from specserve.protocol.proposals import Proposal, given_chain

_FEW_TOKENS = 15  # that a draft reads along with a step
_BACKLOG = 2  # unread responses, at which a stream leaves the batch until its client reads


class Stream:
    def __init__(
        self, request: Request, output: Output, opening: v1.Opening, echo: Echo | None = None
    ) -> None:
        self.request, self.output, self.opening = request, output, opening
        self.rule = rules.by_name(request.decoding.rule)
        self.tokens = list(request.prompt)
        self.final_length = len(request.prompt) + request.max_tokens
        can_stop = request.decoding.end_tokens or request.stop
        least = request.decoding.min_tokens if can_stop else request.max_tokens
        self.certain_length = len(request.prompt) + least
        self.proposal: Proposal | None = None  # this round's; it is kept while the target defers

        self.target: Session | None = None
        self.resume: Callable[[Stream], None] | None = None  # offers it to its target's loop
        self.is_in_round = False
        self.resends = 0  # in a row

        self.draft: Session | None = None
        self.draft_task: asyncio.Task[Any] | None = None  # a prefill, or drafting ahead
        self.ahead_from = 0  # the length of the text that drafting ahead started from
        self.awaits_draft = False
        self.drafted_to = 0  # the length of the text, until the draft has missed more than a few
        self.states: StateLog | None = None  # for a head
        self.wants_states = False  # of this round
        self.no_draft_until = math.inf if request.gamma == 0 else 0.0

        self._unread: deque[v1.GenerateResponse | Exception] = deque()
        self._reader: asyncio.Future[None] | None = None

        has_prediction = request.prediction and request.gamma != 0
        self.prediction = Prediction(request) if has_prediction else None
        self.scoring = echo if echo and echo.count is not None else None  # until the prompt ends
        if echo:
            self.put(echo.start())
        if self.scoring:
            del self.tokens[1:]
            self.reopen(v1.Decoding(sampling=v1.Sampling(temperature=0)), self.scoring.count)
        self._prepare_round()

    @property
    def can_go_on(self) -> bool:
        is_ready = len(self._unread) < _BACKLOG and len(self.tokens) < self.final_length
        return is_ready and not (self.is_in_round or self.awaits_draft)

    @property
    def length(self) -> int:
        """Even while the prompt is being scored, with all of it."""
        return max(len(self.tokens), len(self.request.prompt))

    @property
    def can_be_drafted(self) -> bool:
        """A head must wait for the hidden state that the last token was drawn from."""
        return self.states is None or self.states.end >= len(self.tokens)

    def draw(self, node: int) -> float:
        """The r that the p/q rules test this round's node with."""
        return rules.draw(self.request.decoding.seed, len(self.tokens), node)

    def advance(self, tokens: list[int]) -> None:
        if self.drafted_to == len(self.tokens) and self.draft and self.draft.unsent <= _FEW_TOKENS:
            self.drafted_to += len(tokens)
        self.tokens += tokens
        self.proposal = None

    def score(self, echo: Echo, verdict: Verdict) -> None:
        """A prompt is scored as a proposal, all of which is kept."""
        self.put(echo.add(verdict))
        self.tokens += verdict.proposal.tokens
        self._prepare_round()

    def constrain(self, decoding: v1.Decoding) -> None:
        """The tokens that were drawn after its start, without it, are dropped."""
        del self.tokens[decoding.constraint_start :]
        self.drafted_to = min(self.drafted_to, len(self.tokens))
        self.reopen(decoding, self.request.logprobs)

    def reopen(self, decoding: v1.Decoding, logprobs: int | None) -> None:
        self.opening.decoding.CopyFrom(decoding)
        self.opening.ClearField("logprobs")
        self.opening.MergeFrom(v1.Opening(logprobs=logprobs))
        for session in (self.target, self.draft):
            if session:
                session.has_new_opening = True

    def _prepare_round(self) -> None:
        request, done = self.request, len(self.tokens)
        if rest := request.prompt[done : done + MAX_TREE_NODES]:
            self.proposal = given_chain(rest)
            return
        if self.scoring:
            self.scoring = None
            self.reopen(request.decoding_message, request.logprobs)
        self.proposal = None
        if not request.max_tokens:
            self.put(self.output.finish_empty())

    def put(self, item: v1.GenerateResponse | Exception) -> None:
        self._unread.append(item)
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    async def get(self) -> v1.GenerateResponse:
        if not self._unread:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        item = self._unread.popleft()
        if isinstance(item, Exception):
            raise item
        if self.resume and len(self._unread) == _BACKLOG - 1:
            self.resume(self)
        return item

    def leave_target(self, reason: Exception | None = None) -> None:
        if self.target:
            self.target.close()
            self.target = self.resume = None
            if reason:
                self.put(reason)

    def join_draft(self, replica: Replica[DraftModel], target: ServedModel) -> None:
        """A head that takes over from another is sent the states that were kept."""
        assert replica.model
        self.draft = session = Session(replica, self.opening, self.tokens)
        session.tokenizer_id, layers = (
            replica.model.fit(target).tokenizer_id,
            replica.info.hidden_layers,
        )
        if not (self.states and self.states.layers == tuple(layers)):
            self.states = StateLog(tuple(layers), target.hidden_size) if layers else None
        session.states = self.states

    def leave_draft(self) -> None:
        if self.draft:
            self.draft.close()
            self.draft, self.drafted_to = None, 0

    def close(self) -> None:
        self.no_draft_until, self.states = math.inf, None
        if self.draft and self.request.gamma is None:
            self.draft.send_ending()
        self.leave_target()
        self.leave_draft()
