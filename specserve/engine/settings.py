"""How to run a model. Importing this does not import torch."""

from dataclasses import dataclass

from specserve.engine.sessions import SESSION_TTL_SECONDS


@dataclass(frozen=True)
class ModelSettings:
    model: str
    dtype: str = "auto"
    device: str = "auto"
    threads: int | None = None
    cache_gb: float | None = None
    session_ttl: float = SESSION_TTL_SECONDS
