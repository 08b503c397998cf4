"""Translates between the verdict on one proposal and its place in that on a batch."""

import numpy as np

from specserve import v1
from specserve.protocol.decoding import COUPLED
from specserve.protocol.logprobs import LOGPROBS
from specserve.protocol.proposals import Proposal


def to_message(
    batch: v1.VerifyBatchResponse, proposal: Proposal, rule: str, top: int | None
) -> v1.VerifyResponse:
    """`batch` has one entry."""
    corrections = batch.corrections
    nodes = list(zip(proposal.tokens, proposal.parents, strict=True))
    if rule == COUPLED:
        acceptance = [float(token == corrections[parent + 1]) for token, parent in nodes]
    else:
        acceptance = batch.acceptance[: len(nodes)]
    message = v1.VerifyResponse(
        acceptance=acceptance,
        corrections=corrections,
        total_ms=batch.outcome.total_ms,
        last_pass=batch.outcome.passes[-1],
        cached_tokens=batch.cached_tokens[0],
        overflows=batch.overflows,
    )
    if top is not None:
        rows = np.frombuffer(batch.logprobs[0], LOGPROBS)
        for row, correction in zip(rows, corrections, strict=True):
            tokens, values = row["tokens"][:top].tolist(), row["values"][:top].tolist()
            message.logprobs.add(tokens=[*tokens, correction], values=[*values, row["correction"]])
        for (token, parent), value in zip(nodes, rows["node"][1:].tolist(), strict=True):
            message.logprobs[parent + 1].tokens.append(token)
            message.logprobs[parent + 1].values.append(value)
    return message


def add_message(
    batch: v1.VerifyBatchResponse, message: v1.VerifyResponse, proposal: Proposal, top: int | None
) -> None:
    """Append an entry. One that was not answered has an empty `message`."""
    size = len(proposal.tokens) + 1
    batch.overflows.extend(len(batch.corrections) + place for place in message.overflows)
    batch.corrections.extend(message.corrections or [0] * size)
    batch.acceptance.extend([*message.acceptance, *[0] * (size - len(message.acceptance))])
    batch.cached_tokens.append(message.cached_tokens)
    rows = np.zeros(len(message.logprobs), LOGPROBS)
    if len(rows):
        values = [dict(zip(at.tokens, at.values, strict=True)) for at in message.logprobs]
        for row, known, correction in zip(rows, values, message.corrections, strict=True):
            best = list(known)[:top]
            row["tokens"][: len(best)], row["values"][: len(best)] = best, [*map(known.get, best)]
            row["correction"] = known[correction]
        nodes = zip(proposal.tokens, proposal.parents, strict=True)
        rows["node"][1:] = [values[parent + 1][token] for token, parent in nodes]
    batch.logprobs.append(rows.tobytes())
