"""Sends a round to the target, and deals with the requests that get no verdict."""

from orchestrator.fleet import sessions
from orchestrator.fleet.replica import Replica
from orchestrator.fleet.served_model import ServedModel
from orchestrator.speculation.draft_calls import complain
from orchestrator.speculation.stream import Stream
from orchestrator.speculation.surroundings import Surroundings
from orchestrator.speculation.verdict import Verdict
from specserve import v1
from specserve.errors import InvalidRequest, NotFound, Overflow, Overloaded, SpecserveError
from specserve.protocol import limits, proposals
from specserve.protocol.proposals import NO_PROPOSAL

# A dead or frozen replica is noticed within seconds by its connection. This catches a stuck model.
_VERIFY_SECONDS = 900.0
_REST_SECONDS = 0.5  # after a failure
_MOST_RESENDS = 3
_STATE_BYTES = 2**29  # of hidden states that the requests of one target keep, in equal shares


class Moved(Exception):
    """The request must go on with another target, or later: it outgrew this one, or that failed."""

    def __init__(self, cause: SpecserveError | None = None) -> None:
        self.cause = cause


class Verifier:
    def __init__(
        self, target: Replica[ServedModel], model: ServedModel, around: Surroundings
    ) -> None:
        self._target, self._model, self._around = target, model, around

    async def verify(
        self, streams: list[Stream], steps: int
    ) -> tuple[sessions.Answer, list[tuple[Stream, Verdict]]] | None:
        """Verdicts for those streams that have their proposal, and that the target has served.

        If none has a draft token, each may be given as many as `steps` tokens.
        """
        self._around.fleet.check_open()
        streams, request = self._fitting(streams), v1.VerifyBatchRequest(steps=steps)
        if not streams:
            return None
        request.fingerprint = self._model.fingerprint  # another may have taken the address just now
        held = [stream.target for stream in streams if stream.target]
        given = [stream.proposal or NO_PROPOSAL for stream in streams]
        widest = max([len(proposal.distributions) for proposal in given])
        count = sessions.fill(request, held, entry_bytes=widest + 8 * limits.MAX_TREE_NODES)
        del streams[count:], given[count:]
        proposals.pack(given, request.proposals)
        _ask_for_states(streams, request)
        try:
            answer = await sessions.send(self._target, request, held, _VERIFY_SECONDS)
        except SpecserveError as error:
            self._fail_over(streams, error)
            return None
        self._around.trace.call(self._target, answer, count)

        response, each, start = answer.response, [], 0
        for states in response.states:
            if log := streams[states.entry].states:
                log.add(states.start, states.rows, _STATE_BYTES // max(1, self._target.load))
        corrections, acceptance = response.corrections[:], response.acceptance[:]
        overflows, logprobs = response.overflows[:], response.logprobs[:] or [b""] * count
        columns = zip(streams, given, response.cached_tokens[:], logprobs, strict=True)
        for entry, (stream, proposal, cached, reported) in enumerate(columns):
            first, start = start, start + len(proposal.tokens) + (response.steps or 1)
            if stream.target is not held[entry]:  # its client has gone
                continue
            if entry in answer.unanswered:
                self._set_back(stream, answer.unanswered[entry])
                continue
            own = overflows and [place - first for place in overflows if first <= place < start]
            picks, ratios = corrections[first:start], acceptance[first : start - 1]
            each.append((stream, Verdict(proposal, picks, ratios, own, cached, reported)))
            stream.resends = 0
        return answer, each

    def _fitting(self, streams: list[Stream]) -> list[Stream]:
        room, fitting = self._target.info.context_length, []
        for stream in streams:
            if stream.final_length > room and len(stream.tokens) + limits.MAX_GAMMA > room:
                stream.leave_target(Moved())
            elif stream.target and stream.proposal is not None:
                fitting.append(stream)
        return fitting

    def _set_back(self, stream: Stream, error: SpecserveError | None) -> None:
        if error is None:
            return
        if isinstance(error, NotFound) and stream.resends < _MOST_RESENDS:
            stream.resends += 1
            self._around.metrics.resends.inc()
        elif isinstance(error, InvalidRequest) and str(error).startswith("proposal"):
            complain(stream, error)  # a broken draft costs only speed
            stream.proposal = NO_PROPOSAL
            if stream.target and not self._target.link.takes_batches:  # which then took nothing
                stream.target.sent = 0
        elif isinstance(error, (InvalidRequest, Overflow, Overloaded)):
            stream.leave_target(error)
        else:
            self._fail_over([stream], error)

    def _fail_over(self, streams: list[Stream], error: SpecserveError) -> None:
        self._around.fleet.check_open()
        self._target.rest(_REST_SECONDS)
        self._around.report_failure(self._target, error, len(streams))
        for stream in streams:
            stream.resends = 0
            stream.leave_target(Moved(error))


def _ask_for_states(streams: list[Stream], request: v1.VerifyBatchRequest) -> None:
    wanting = [(e, s.states.layers) for e, s in enumerate(streams) if s.states and s.wants_states]
    if wanting:
        request.hidden_layers.extend(layers := wanting[0][1])
        request.state_entries.extend(entry for entry, own in wanting if own == layers)
