"""The handshakes between a draft and a target, which never reach each other."""

import asyncio
import contextlib
import zlib
from collections.abc import Iterator

from orchestrator.fleet import sessions
from orchestrator.fleet.draft_model import DraftModel, Fit, Kind
from orchestrator.fleet.replica import Replica
from orchestrator.fleet.served_model import ServedModel
from specserve import v1
from specserve.errors import SpecserveError

_TAP_SECONDS = 900.0  # a GPU captures its graphs again, and timing out would end its sessions


def start(
    draft: Replica[DraftModel], model: ServedModel, targets: list[Replica[ServedModel]]
) -> Iterator[asyncio.Task[None]]:
    """Those that are due."""
    assert draft.model
    fit, layers = draft.model.fit(model), draft.info.hidden_layers[:]
    if difference := fit.difference:
        fit.difference = ""
        yield draft.spawn(_introduce(draft, model, fit, difference))
    for target in targets if fit.kind == Kind.HEAD else ():
        if target.info.hidden_size and not target.tapped.issuperset(layers):
            target.tapped.update(layers)
            yield target.spawn(_tap(target, layers))


async def _introduce(
    draft: Replica[DraftModel], model: ServedModel, fit: Fit, difference: str
) -> None:
    packed = await asyncio.to_thread(lambda: zlib.compress(model.tokenizer.to_str().encode(), 1))
    try:
        fit.tokenizer_id, fit.kind = await draft.link.introduce(packed), Kind.TRANSLATOR
    except SpecserveError as error:
        fit.refusal = f"{difference}, and it does not translate: {error}"


async def _tap(target: Replica[ServedModel], layers: list[int]) -> None:
    with contextlib.suppress(SpecserveError):  # the first request's batch would do the same
        await sessions.send(target, v1.VerifyBatchRequest(hidden_layers=layers), [], _TAP_SECONDS)
