"""Mistral's, Mixtral's and SmolLM2's files say llama too."""

import re
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from specserve.engine.loader.assembly import Tensors
from specserve.engine.loader.formats.gguf.architectures.common import Architecture
from specserve.engine.weights.selecting import select_rows

_FREQUENCIES = "model.rotary_emb.inv_freq"


class Llama(Architecture):
    model_type = "llama"
    names = MappingProxyType({**Architecture.names, "rope_freqs.weight": _FREQUENCIES})

    def describe(self) -> dict[str, Any]:
        config = super().describe()
        return config | ({"model_type": "mixtral"} if "num_local_experts" in config else {})

    def restore(self, tensors: Tensors) -> None:
        head_dim, theta = self.config["head_dim"], self.config["rope_parameters"]["rope_theta"]
        for name in [name for name in tensors if re.search(r"\.[qk]_proj\.", name)]:
            # llama.cpp rotates neighbouring dimensions, and transformers the halves of a head.
            pairs = np.arange(tensors[name].shape[0]).reshape(-1, head_dim // 2, 2)
            tensors[name] = select_rows(tensors[name], pairs.swapaxes(1, 2).ravel())
        if _FREQUENCIES in tensors:  # Llama 3's scaling, as a divisor of each
            exponents = torch.arange(0, head_dim, 2).float() / head_dim
            tensors[_FREQUENCIES] = 1 / theta**exponents / tensors[_FREQUENCIES]
