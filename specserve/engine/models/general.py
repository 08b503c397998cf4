"""Any other family: transformers' own modules, with the engine's linear and attention ops."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from specserve.engine.kernels.ops import Attention, Ops
from specserve.engine.kernels.step import POSITION, TOKEN, Step
from specserve.engine.layers.linear import PROJECTIONS, project, take_matrix, take_table
from specserve.engine.models import bloom

# Each is tested against transformers. A model may hide state or a mask from the attention
# function, which would give wrong text with no error, so the others are refused.
FAMILY = frozenset(
    {"bloom", "gemma", "gemma2", "gemma3", "gemma3_text", "gpt2", "gpt_neox", "granite"}
    | {"llama", "ministral", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3", "starcoder2"}
)


def _delegate(
    module: Any, *qkv_and_mask: Tensor, attend: Any, **options: Any
) -> tuple[Tensor, None]:
    """What transformers calls for attention. `attend` arrives through the model's forward."""
    return attend(module.layer_idx, *qkv_and_mask[:3], options), None


AttentionInterface.register("specserve", _delegate)


class Projection(nn.Module):
    def __init__(self, ops: Ops, source: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self._outputs = source.out_features if isinstance(source, nn.Linear) else source.nf
        self._device = source.weight.device
        self._ops, self._matrix, self._dtype = ops, take_matrix(ops, source), dtype

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self._device)
        out = x.new_empty((*x.shape[:-1], self._outputs), dtype=self._dtype)
        if out.numel():
            rows = x.reshape(-1, x.shape[-1]).contiguous()
            project(self._ops, rows, self._matrix, out.view(-1, self._outputs))
        return out


class Head(Projection):
    """Picks its own rows. transformers would index one GPU's states with another's indices."""

    wanted: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.index_select(1, self.wanted.to(x.device)))


class General:
    def __init__(self, source: Any, ops: Ops, progress: Callable[..., Any]) -> None:
        self._ops = ops
        self._is_spread = len({weight.device for weight in source.parameters()}) > 1
        _convert(source, ops, progress)
        _freeze_rope(source)
        self._head: Head = source.get_output_embeddings()
        if source.config.model_type == "bloom":
            self._source: Any = bloom.Bloom(source)
        else:
            self._source = source
            source.get_decoder().config._attn_implementation = "specserve"
        self.attention = self._discover_attention()

    def prepare(
        self, steps: Mapping[torch.device, Step], cache: Any, logits: Tensor
    ) -> Callable[[], None]:
        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, _: Any) -> Tensor:
            spec = self.attention[layer]
            qkv = torch.cat([x[0].transpose(0, 1) for x in (query, key, value)], dim=1).contiguous()
            out = qkv.new_empty((len(qkv), spec.heads, spec.head_dim))
            self._ops.attention(qkv.flatten(1), spec, cache, steps[spec.device], out.flatten(1))
            return out[None]

        def run() -> None:
            rows, _, outputs, _ = steps[self._ops.device]
            logits.copy_(self._call(rows[:, TOKEN], rows[:, POSITION], outputs, attend))

        # Only ops with fixed shapes record torch's own operations too, and on a single device.
        has_graphs = self._ops.shapes and not self._is_spread
        return self._ops.capture(run, self._ops.device) if has_graphs else run

    def _call(self, tokens: Tensor, positions: Tensor, outputs: Tensor, attend: Any) -> Tensor:
        """All sequences go in as one, flattened: only attention needs to tell them apart."""
        self._head.wanted = outputs
        logits: Tensor = self._source(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend
        ).logits
        return logits[0]

    @torch.inference_mode()
    def _discover_attention(self) -> list[Attention]:
        """Run one token, and note what each layer asks of its attention."""
        layers = []

        def note(layer: int, query: Tensor, key: Tensor, _: Tensor, options: Any) -> Tensor:
            head_dim = query.shape[3]
            spec = Attention(
                layer=layer,
                device=query.device,
                heads=query.shape[1],
                kv_heads=key.shape[1],
                head_dim=head_dim,
                scale=options.get("scaling") or head_dim**-0.5,
                window=options.get("sliding_window") or 0,
                soft_cap=options.get("softcap") or 0.0,
                slopes=options["slopes"].to(query.device) if "slopes" in options else None,
            )
            layers.append(spec)
            return torch.zeros_like(query).transpose(1, 2)

        zero = torch.zeros(1, dtype=torch.int64, device=self._ops.device)
        self._call(zero, zero, zero, note)
        return layers


def _convert(source: Any, ops: Ops, progress: Callable[..., Any]) -> None:
    """Swap every projection for the device's own, and run the rest in its activations' type."""
    dtype, head = ops.activation_dtype(source.dtype), source.get_output_embeddings()
    for module in list(source.modules()):
        if isinstance(module, nn.Embedding):
            if hasattr(module, "quantised"):
                raise ValueError("its embeddings are quantised, which its family does not support")
            take_table(module)
            module.register_forward_hook(lambda _module, _inputs, out: out.to(dtype))
        elif not isinstance(module, PROJECTIONS):
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.to(dtype, copy=True)
    names = [name for name, module in source.named_modules() if isinstance(module, PROJECTIONS)]
    for name in progress(names):
        module = source.get_submodule(name)
        kind, out_dtype = (Head, torch.float32) if module is head else (Projection, dtype)
        source.set_submodule(name, kind(ops, module, out_dtype))


def _freeze_rope(source: Any) -> None:
    """Dynamic rope and longrope wait for the device to learn the highest position of a pass.

    They change their angles only past the context that is served, so they need not look.
    """
    for module in source.modules():
        if isinstance(kinds := getattr(module, "rope_type", None), dict):  # by kind of layer
            module.rope_type = dict.fromkeys(kinds, "default")
        elif kinds:
            module.rope_type = "default"
