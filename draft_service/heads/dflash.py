"""DFlash (arXiv 2602.06036): one pass fills in a block of mask tokens after the text's last token.

The text itself goes through no layer. Its keys and values come straight from the target's states.
"""

from dataclasses import replace

from torch import Tensor

from draft_service.heads.network import Head
from draft_service.heads.parts import Parts
from specserve.engine.layers.forward import Forward


class DFlash(Head):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        options, indices = self.config.options, range(self.config.layer.num_hidden_layers)
        if options.get("mask_token_id") is None:
            raise ValueError("its config has no mask_token_id")
        self.mask_token = options["mask_token_id"]
        # Attention can look ahead only as far as the rows that it takes together.
        self.block_size = min(options.get("block_size", 16), parts.build.ops.block_rows)
        self.depth = self.block_size - (not options.get("sample_from_anchor"))

        names = (f"layers.{i}.self_attn.{part}_proj" for i in indices for part in "kv")
        self._keys_and_values, self._state_norm = parts.matrix(*names), parts.norm("hidden_norm")
        attention = [parts.attention(i, looks_ahead=not _is_causal(parts, i)) for i in indices]
        self._stores = [replace(each.spec, heads=0) for each in attention]
        self._layers = [part for i in indices for part in parts.layer(i, attention[i])]

    def _read(self, f: Forward, states: Tensor, logits: Tensor) -> None:
        context = self._state_norm.of(f, f.project(states, self._fc, "hidden", self.width))
        width = 2 * self._stores[0].kv_heads * self._stores[0].head_dim
        stored = f.project(context, self._keys_and_values, "stored", width * len(self._stores))
        for spec, own in zip(self._stores, stored.split(width, 1), strict=True):
            f.storage.attend(own, spec, f.step, own)

    def _draft(self, f: Forward, logits: Tensor) -> None:
        hidden, options = self._embed(f, f.buffer("hidden", self.width)), self.config.options
        if (factor := options.get("input_embedding_scale", 1)) != 1:
            f.ops.scale(hidden, factor)
        self._finish(f, self._layers, hidden, logits)
        if len(logits) and (factor := options.get("output_multiplier", 1)) != 1:
            f.ops.scale(logits, factor)
        if len(logits) and (cap := options.get("final_logit_softcapping")):
            f.ops.scale(logits, cap, soft_cap=True)


def _is_causal(parts: Parts, index: int) -> bool:
    options = parts.config.options
    by_window = bool(parts.window(index)) and not options.get("sliding_window_non_causal")
    return by_window if options.get("is_causal") is None else bool(options["is_causal"])
