"""Puts the messages of a stream together."""

from collections.abc import Sequence
from itertools import groupby

from specserve import v1


def join_responses(parts: Sequence[v1.GenerateResponse]) -> v1.GenerateResponse:
    """What Generate would have returned for the same output."""
    whole = v1.GenerateResponse()
    for part in parts:
        whole.MergeFrom(part)
    whole.text = "".join(part.text for part in parts)
    whole.reasoning_content = "".join(part.reasoning_content for part in parts)
    if whole.tool_calls:
        calls = [list(pieces) for _, pieces in groupby(whole.tool_calls, lambda call: call.index)]
        joined = [
            v1.ToolCall(
                index=call[0].index,
                id=call[0].id,
                name=call[0].name,
                arguments="".join(piece.arguments for piece in call),
            )
            for call in calls
        ]
        del whole.tool_calls[:]
        whole.tool_calls.extend(joined)
    return whole


def acceptance_rate(origins: Sequence[int]) -> float | None:
    """Of the positions where the target judged draft tokens, the share where it kept one."""
    kept, corrected = origins.count(v1.ORIGIN_DRAFT), origins.count(v1.ORIGIN_CORRECTION)
    return kept / (kept + corrected) if kept + corrected else None
