"""Reads a checkpoint's weights, and makes one rank's share of the model from them."""

import functools
from typing import Any

import torch
from tqdm import tqdm

from specserve.engine.checkpoint import Checkpoint
from specserve.engine.kernels.ops import Ops
from specserve.engine.layers.builder import Builder
from specserve.engine.loader import assembly, experts, formats, placement, text_model, trial
from specserve.engine.loader.context import context_length
from specserve.engine.models import Model, families, general
from specserve.engine.parallel.ranks import Ranks
from specserve.engine.settings import QUANTIZATIONS, ModelSettings


class Weights:
    """Whatever can be refused from the config is refused before any of them is read."""

    def __init__(
        self,
        settings: ModelSettings,
        ops: Ops,
        opened: tuple[Checkpoint, assembly.Tensors | None],
        as_draft: bool,
        ranks: Ranks,
    ) -> None:
        self._name, self._ops, self._as_draft, self._ranks = settings.model, ops, as_draft, ranks
        self._checkpoint, tensors = opened
        self._config = config = text_model.read_config(self._checkpoint)
        if not (family := families.find(config)):
            general.refuse_by_config(config)
        elif tensors is None and _has_experts(config):
            tensors = formats.separate_experts(self._checkpoint)
        self._family = family
        self._tensors = tensors and text_model.own_tensors(config, tensors)
        if tensors:
            tensors.clear()  # or they would outlive their packing

        stated, text = config.dtype or torch.float32, config.get_text_config()
        self.dtype = stated if settings.dtype == "auto" else getattr(torch, settings.dtype)
        self.vocab_size = text.vocab_size
        self._length = context_length(text, settings.max_model_len)
        default_bits = ops.draft_bits if as_draft else None
        self._bits = QUANTIZATIONS.get(settings.quantization or "", default_bits)
        sizes = (self._tensors, self._bits, ranks.count)
        self._layout = placement.device_map(self._name, config, self.dtype, ops, *sizes)

    def read(self) -> Model:
        ops, ranks, dtype = self._ops, self._ranks, self.dtype
        is_packed = bool(self._bits) or self._tensors is not None
        is_on_host = is_packed or ranks.count > 1
        if self._tensors is None:
            source = self._from_pretrained({"": "cpu"} if is_on_host else self._layout)
        else:
            source = assembly.assemble(self._config, self._tensors, dtype)
        if self._bits:
            assembly.quantise_all(source, self._bits)
        if is_on_host and ranks.count == 1:  # a rank moves only its share, as it packs it
            assembly.place(source, self._layout, ops.device, dtype)

        is_quiet = None if ranks.is_first else True
        progress = functools.partial(
            tqdm, desc=f"Preparing {self._name}", leave=False, disable=is_quiet
        )
        activations, is_mixture = ops.activation_dtype(dtype), _has_experts(self._config)
        build = Builder(ops, ranks, ops.device, activations, self._length, progress, is_mixture)
        network = (self._family or general.General)(build, source)
        sizes = (dtype, self.vocab_size, self._length, self._as_draft, build.taps)
        model = Model(network, ranks, build.attention, build.recurrences, *sizes)
        if isinstance(network, general.General) and not self._as_draft:  # its errors cost only time
            trial.compare(network, model, ops, is_rounded=is_packed or dtype != torch.float32)
        return model

    def _from_pretrained(self, layout: dict[str, Any]) -> Any:
        config, adapter = self._config, self._checkpoint.adapter
        with self._checkpoint.base_alone() as folder:
            source, report = text_model.model_class(config).from_pretrained(
                folder,
                config=config,
                key_mapping={**text_model.RENAMES} if config.get_text_config() is config else None,
                dtype=self.dtype,
                device_map=layout,
                weights_only=True,
                trust_remote_code=False,
                # These could fetch code from the Hub: by default, or as config.json asks.
                use_kernels=False,
                attn_implementation="eager",
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):  # transformers would fill them with noise
            raise ValueError(f"it lacks {len(missing)} weights, such as {missing[0]}")
        if adapter:
            from specserve.engine.loader.adapter import apply_adapter  # peft is slow to import

            source = apply_adapter(source, adapter)
        experts.split(source, {})
        return source.requires_grad_(False)


def _has_experts(config: Any) -> bool:
    text = config.get_text_config()
    return any(getattr(text, name, None) for name in ("num_experts", "num_local_experts"))
