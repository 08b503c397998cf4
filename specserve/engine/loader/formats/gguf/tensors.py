"""A GGUF file's tensors, under transformers' names and with its order of rows."""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from specserve.engine.loader.assembly import Tensors
from specserve.engine.loader.formats.gguf.blocks import NATIVE
from specserve.engine.weights.quantised import GROUP, Quantised, Rows

log = logging.getLogger(__name__)
_DENSE = MappingProxyType(
    {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
)
_MODULES = MappingProxyType(
    {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
    | {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    | {f"attn_{x}": f"self_attn.{x[0]}_proj" for x in ("q", "k", "v", "output")}
    | {f"attn_{x}_norm": f"self_attn.{x}_norm" for x in ("q", "k")}
    | {f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}
    | {f"ffn_{x}_exps": f"mlp.experts.*.{x}_proj" for x in ("gate", "up", "down")}
    | {"ffn_gate_inp": "mlp.gate"}
)
_GPT_OSS = MappingProxyType(
    {"ffn_gate_inp": "mlp.router", "post_attention_norm": "post_attention_layernorm"}
    | {"attn_sinks": "self_attn.sinks"}
)


def convert(stored: Mapping[str, tuple[Path, Any]], config: Mapping[str, Any]) -> Tensors:
    tensors: Tensors = {}
    dtype, head_dim = getattr(torch, config["dtype"]), config["head_dim"]
    modules = _MODULES | (_GPT_OSS if config["model_type"] == "gpt_oss" else {})
    for name, (file, tensor) in stored.items():
        layer, module, leaf = re.fullmatch(r"(?:blk\.(\d+)\.)?([^.]*)\.?(.*)", name, re.S).groups()  # type: ignore[union-attr]
        if module == "rope_freqs":  # Llama 3's scaling, as a divisor of each frequency
            exponents = torch.arange(0, head_dim, 2).float() / head_dim
            frequencies = 1 / config["rope_parameters"]["rope_theta"] ** exponents
            tensors["model.rotary_emb.inv_freq"] = frequencies / _dense(tensor, tensor.data, dtype)
            continue
        if module not in modules:
            raise ValueError(f"it has a tensor that its family lacks, {name!r}")
        rows = None
        if config["model_type"] in ("llama", "mixtral") and module in ("attn_q", "attn_k"):
            # llama.cpp rotates neighbouring dimensions, and transformers the halves of a head.
            rows = np.arange(len(tensor.data)).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()
        ours = ("" if layer is None else f"model.layers.{layer}.") + modules[module]
        ours += "" if module == "attn_sinks" else f".{leaf}"
        has_experts = module.endswith("_exps")
        for expert in range(len(tensor.data) if has_experts else 1):
            data = tensor.data[expert] if has_experts else tensor.data
            if tensor.tensor_type in NATIVE and data.ndim == 2:
                start = tensor.data_offset + expert * data.nbytes
                tensors[ours.replace("*", str(expert), 1)] = _quantised(file, start, tensor, rows)
            else:
                whole = _dense(tensor, data, dtype)
                tensors[ours.replace("*", str(expert), 1)] = whole if rows is None else whole[rows]

    kinds = Counter(tensor.tensor_type for _, tensor in stored.values())
    if others := [f"{n} of {k.name}" for k, n in kinds.items() if k not in {*NATIVE, *_DENSE}]:
        message = "tensors with no kernel are dequantised to %s, and take that much memory: %s"
        log.warning(message, config["dtype"], ", ".join(others))
    return tensors


def _dense(tensor: Any, data: np.ndarray, dtype: torch.dtype) -> Tensor:
    if tensor.tensor_type in _DENSE:
        return torch.from_numpy(data).view(_DENSE[tensor.tensor_type])
    try:
        return torch.from_numpy(gguf.dequantize(data, tensor.tensor_type)).to(dtype)
    except NotImplementedError:
        raise ValueError(
            f"{tensor.name} is {tensor.tensor_type.name}, which cannot be read"
        ) from None


def _quantised(file: Path, offset: int, tensor: Any, order: np.ndarray | None) -> Quantised:
    scheme, unpack = NATIVE[tensor.tensor_type]
    span, block_bytes = gguf.GGML_QUANT_SIZES[tensor.tensor_type]
    outputs, row_bytes = tensor.data.shape[-2:]
    inputs = row_bytes // block_bytes * span

    def read(start: int, stop: int) -> Rows:
        rows = np.arange(start, stop) if order is None else order[start:stop]
        first, count = rows.min(), rows.max() + 1 - rows.min()
        # Read, not mapped: mapped pages would count as the process's memory.
        data = np.fromfile(file, np.uint8, count * row_bytes, offset=offset + first * row_bytes)
        data = data if order is None else data.reshape(count, -1)[rows - first]
        codes, coarse, fine = unpack(data.reshape(-1, block_bytes))
        return Rows(
            codes.reshape(len(rows), inputs),
            coarse.reshape(len(rows), inputs // span, -1),
            None if fine is None else fine.reshape(len(rows), inputs // GROUP, 2),
        )

    return Quantised(scheme, (outputs, inputs), span, read)
