"""How to run a model. Importing this does not import torch."""

from dataclasses import dataclass
from types import MappingProxyType

LOOKUP = "lookup"  # the draft with no model
QUANTIZATIONS = MappingProxyType({"int8": 8, "int4": 4})
SESSION_TTL_SECONDS = 120.0
DRAFT_CACHE_SHARE = 0.15  # of memory that a target needs too


@dataclass(frozen=True)
class ModelSettings:
    model: str
    revision: str | None = None
    served_model_name: str | None = None
    max_model_len: int | None = None
    chat_template: str | None = None
    dtype: str = "auto"
    quantization: str | None = None
    device: str = "auto"
    threads: int | None = None
    cache_gb: float | None = None
    session_ttl: float = SESSION_TTL_SECONDS
    tensor_parallel_size: int | None = None
    target: str | None = None  # of a head
    target_revision: str | None = None

    @property
    def cache_bytes(self) -> int | None:
        return None if self.cache_gb is None else int(self.cache_gb * 2**30)
