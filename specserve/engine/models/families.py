"""The families that are built from `layers/`. Any other takes the general path."""

from collections.abc import Callable
from typing import Any

from specserve.engine.layers.builder import Builder
from specserve.engine.models import Network, gemma4, gpt_oss, llama, qwen3_5


def find(config: Any) -> Callable[[Builder, Any], Network] | None:
    families: tuple[Any, ...] = (llama, gpt_oss, gemma4, qwen3_5)
    return next((family.assemble for family in families if family.is_supported(config)), None)
