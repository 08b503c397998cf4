"""A draft of your own, from draft.proto alone. It drafts what followed the same two tokens before.

    python draft.py 127.0.0.1:50051
    specserve orchestrator --targets localhost:50052 --drafts 127.0.0.1:50051

The imports are protoc's output, so the same works in any language. Keep it on a private address:
it checks no token.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

from specserve.v1 import common_pb2, draft_pb2, draft_pb2_grpc


def look_up(tokens: list[int], count: int) -> list[int]:
    for end in range(len(tokens) - 1, 1, -1):
        if tokens[end - 2 : end] == tokens[-2:]:
            return tokens[end : end + count]
    return []


class Draft(draft_pb2_grpc.DraftServicer):
    def __init__(self) -> None:
        self.sessions: dict[str, list[int]] = {}

    def Info(self, request, call):
        return common_pb2.ModelInfoResponse(model="example")

    def Propose(self, request, call):
        context = request.context
        kept = self.sessions.get(context.session_id, [])[: context.keep]
        if len(kept) < context.keep:  # the orchestrator then sends all the tokens
            call.abort(grpc.StatusCode.NOT_FOUND, "unknown session")
        tokens = self.sessions[context.session_id] = [*kept, *context.append]

        # With prices, gamma is only a limit, and each draft token costs the target a row.
        count = min(request.gamma, len(request.prices.nodes) or request.gamma, 8)
        proposal = common_pb2.Proposal()
        for node, token in enumerate(look_up(tokens, count)):
            proposal.tokens.append(token)
            proposal.parents.append(node - 1)  # a chain
            # The google and deepmind rules need to know how the draft token was drawn.
            proposal.distributions.add(tokens=[token], probabilities=[1])
        return draft_pb2.ProposeResponse(proposal=proposal)

    def Release(self, request, call):
        self.sessions.pop(request.session_id, None)
        return common_pb2.ReleaseResponse()


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(8))
    draft_pb2_grpc.add_DraftServicer_to_server(Draft(), server)
    server.add_insecure_port(sys.argv[1])
    server.start()
    server.wait_for_termination()
