"""Chooses the proposer for a checkpoint, by its config."""

from concurrent.futures import Future
from types import MappingProxyType

from prometheus_client import CollectorRegistry

from draft_service.heads.config import DFLASH, EAGLE3, kind_of
from draft_service.proposers import Proposer
from draft_service.proposers.dflash import DFlashProposer
from draft_service.proposers.eagle3 import Eagle3Proposer
from draft_service.proposers.translating import TranslatingProposer
from specserve.engine.checkpoint import Checkpoint
from specserve.engine.checkpoint.files import CONFIG, read_json
from specserve.engine.loader import explained
from specserve.engine.settings import ModelSettings

_HEADS = MappingProxyType({EAGLE3: Eagle3Proposer, DFLASH: DFlashProposer})


def load(
    settings: ModelSettings, found: Future[Checkpoint], registry: CollectorRegistry
) -> Proposer:
    with explained(settings.model):
        checkpoint = found.result()
        kind = None if checkpoint.gguf else kind_of(read_json(checkpoint.base / CONFIG))
        if kind and kind not in _HEADS:
            raise ValueError(f"it is a {kind} head; supported are {', '.join(_HEADS)}")
    return (_HEADS[kind] if kind else TranslatingProposer)(settings, found, registry)
