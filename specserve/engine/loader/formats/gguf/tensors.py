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
from specserve.engine.loader.formats.gguf.architectures.common import Architecture
from specserve.engine.loader.formats.gguf.blocks import NATIVE
from specserve.engine.weights.quantised import GROUP, Quantised, Rows
from specserve.engine.weights.selecting import split_rows

log = logging.getLogger(__name__)
_DENSE = MappingProxyType(
    {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
)
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(([^.]*)(.*))", re.S)


def convert(architecture: Architecture, files: Mapping[str, Path]) -> Tensors:
    """`files` has the one that each tensor is in."""
    config, names, stored = architecture.config, architecture.names, architecture.stored
    dtype, layers = getattr(torch, config["dtype"]), config["num_hidden_layers"]
    unused = range(layers, architecture.stated("block_count"))
    tensors: Tensors = {}
    for name, tensor in stored.items():
        layer, whole, module, suffix = _NAME.fullmatch(name).groups()  # type: ignore[union-attr]
        if layer and int(layer) in unused:
            continue
        if whole not in names and module not in names:
            raise ValueError(f"it has a tensor that its family lacks, {name!r}")
        ours = names[whole] if whole in names else names[module] + suffix
        ours = f"model.layers.{layer}.{ours}" if layer else ours
        for expert, data in enumerate(tensor.data if "*" in ours else [tensor.data]):
            weight: Tensor | Quantised
            if tensor.tensor_type in NATIVE and data.ndim == 2:
                weight = _quantised(files[name], tensor.data_offset + expert * data.nbytes, tensor)
            else:
                weight = _dense(tensor, data, dtype)
            tensors |= _apart(ours.replace("*", str(expert), 1), weight)
    try:
        architecture.restore(tensors)
    except KeyError as error:
        raise ValueError(f"it lacks {error.args[0]}") from None

    kinds = Counter(tensor.tensor_type for tensor in stored.values())
    if others := [f"{n} of {k.name}" for k, n in kinds.items() if k not in {*NATIVE, *_DENSE}]:
        message = "tensors with no kernel are dequantised to %s, and take that much memory: %s"
        log.warning(message, config["dtype"], ", ".join(others))
    return tensors


def _apart(name: str, weight: Any) -> Tensors:
    if "gate_up_proj" not in name:
        return {name: weight}
    gate, up = split_rows(weight, weight.shape[0] // 2)
    return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}


def _dense(tensor: Any, data: np.ndarray, dtype: torch.dtype) -> Tensor:
    if tensor.tensor_type in _DENSE:
        return torch.from_numpy(data).view(_DENSE[tensor.tensor_type])
    try:
        return torch.from_numpy(gguf.dequantize(data, tensor.tensor_type)).to(dtype)
    except NotImplementedError:
        raise ValueError(
            f"{tensor.name} is {tensor.tensor_type.name}, which cannot be read"
        ) from None


def _quantised(file: Path, offset: int, tensor: Any) -> Quantised:
    scheme, unpack = NATIVE[tensor.tensor_type]
    span, block_bytes = gguf.GGML_QUANT_SIZES[tensor.tensor_type]
    outputs, row_bytes = tensor.data.shape[-2:]
    inputs = row_bytes // block_bytes * span

    def read(start: int, stop: int) -> Rows:
        count = stop - start
        # Read, not mapped: mapped pages would count as the process's memory.
        data = np.fromfile(file, np.uint8, count * row_bytes, offset=offset + start * row_bytes)
        codes, coarse, fine = unpack(data.reshape(-1, block_bytes))
        return Rows(
            codes.reshape(count, inputs),
            coarse.reshape(count, inputs // span, -1),
            None if fine is None else fine.reshape(count, inputs // GROUP, 2),
        )

    return Quantised(scheme, (outputs, inputs), span, read)
