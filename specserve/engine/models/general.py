"""Any other causal model: transformers' own forward pass, with the engine's ops in its modules."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from specserve.engine.cache.storage import Storage
from specserve.engine.kernels.specs import Attention
from specserve.engine.kernels.step import POSITION, TOKEN, Step
from specserve.engine.layers.attention import span
from specserve.engine.layers.builder import Builder
from specserve.engine.layers.experts import is_experts
from specserve.engine.layers.forward import Forward
from specserve.engine.layers.linear import is_projection
from specserve.engine.models import bloom
from specserve.engine.models.modules import GroupedExperts, Projection


def _delegate(module: Any, *qkv_and_mask: Tensor, **options: Any) -> tuple[Tensor, None]:
    """What transformers calls for attention."""
    return module.attend_in_engine(*qkv_and_mask[:3], options), None


AttentionInterface.register("specserve", _delegate)


def refuse_by_config(config: Any) -> None:
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or ())
    if others := sorted(kinds - {"attention", "full_attention", "sliding_attention"}):
        raise ValueError(
            f"it is a {config.model_type} model, whose {others[0]} layers have no kernel"
        )


class General:
    def __init__(self, build: Builder, source: Any) -> None:
        self._build, self.source = build, source
        devices = {build.device, *(weight.device for weight in source.parameters())}
        self._memory: dict[torch.device, dict[Any, Tensor]] = {
            device: {} for device in (devices if build.ranks.count == 1 else [build.device])
        }
        # Of the pass that is being run.
        self._forwards: dict[torch.device, Forward] = {}
        self._attend: Callable[..., Tensor]
        self._wanted: Tensor
        found = (getattr(module, "config", None) for module in source.modules())
        self.configs = [*{id(c): c for c in found if isinstance(c, PreTrainedConfig)}.values()]
        self._convert()
        _freeze_rope(source)
        for module in source.modules():  # not every model hands its keyword arguments down
            module.attend_in_engine = lambda *given: self._attend(*given)
        source.get_output_embeddings().register_forward_pre_hook(self._pick_rows)
        self._run: Any = bloom.Bloom(source) if source.config.model_type == "bloom" else source
        self.discover()

    def prepare(
        self, steps: Mapping[torch.device, Step], storage: Storage, logits: Tensor
    ) -> Callable[[], None]:
        ops, ranks = self._build.ops, self._build.ranks

        def attend(layers: Any, query: Tensor, key: Tensor, value: Tensor, _: Any) -> Tensor:
            spec, (_, count, rows, _), width = next(layers), query.shape, value.shape[3]
            heads, kv_heads = self._own_heads(query, key)
            parts = (x[0, own] for x, own in ((query, heads), (key, kv_heads), (value, kv_heads)))
            qkv = torch.cat([_widen(x.transpose(0, 1), spec.head_dim) for x in parts], dim=1)
            out = qkv.new_empty((rows, spec.heads, spec.head_dim))
            storage.attend(qkv.contiguous().flatten(1), spec, steps[spec.device], out.flatten(1))
            if ranks.count > 1:
                ranks.add_up(out := nn.functional.pad(out, (0, 0, heads.start, count - heads.stop)))
            return out[None, ..., :width].contiguous()

        def run() -> None:
            (rows, _, outputs, *_), layers = steps[ops.device], iter(self._build.attention)
            self._begin(steps, storage, outputs)
            given = (rows[:, TOKEN], rows[:, POSITION])
            logits.copy_(self._call(*given, lambda *parts: attend(layers, *parts)))

        # Only ops with fixed shapes record torch's own operations too, and on a single device.
        return ops.capture(run, ops.device) if ops.shapes and len(self._memory) == 1 else run

    @torch.no_grad()
    def discover(self) -> list[Attention]:
        """Run one token, and note what each layer asks of its attention."""
        layers, floats = self._build.attention, self._build.floats
        layers.clear()

        def note(query: Tensor, key: Tensor, value: Tensor, options: Any) -> Tensor:
            heads, kv_heads = self._own_heads(query, key)
            given = {"slopes": options.get("slopes"), "sinks": options.get("s_aux")}
            own: Any = {
                n: floats(x[heads]).to(query.device) for n, x in given.items() if x is not None
            }
            spec = Attention(
                layer=len(layers),
                device=query.device,
                heads=query[0, heads].shape[0],
                kv_heads=key[0, kv_heads].shape[0],
                head_dim=max(query.shape[3], value.shape[3]),
                scale=float(options.get("scaling") or query.shape[3] ** -0.5),
                window=options.get("sliding_window") or 0,
                soft_cap=options.get("softcap") or 0.0,
                **own,
            )
            layers.append(spec)
            return value.new_zeros((1, query.shape[2], query.shape[1], value.shape[3]))

        self._use("specserve")
        try:
            self._call(zero := self._begin_alone(1), zero, note)
        except (AttributeError, TypeError) as error:
            raise ValueError(f"its forward pass needs more than it is given: {error}") from error
        if not layers:
            raise ValueError("it does not use transformers' attention interface")
        return layers

    def eager_logits(self, tokens: Tensor) -> Tensor:
        """Of one whole sequence, with transformers' own attention."""
        self._use("eager")
        self._begin_alone(len(tokens))
        logits: Tensor = self.source(input_ids=tokens[None], use_cache=False).logits
        return logits[0].to(tokens.device, torch.float32)

    def _use(self, attention: str) -> None:
        for config in self.configs:
            config._attn_implementation = attention

    def _begin(self, steps: Mapping[torch.device, Step], storage: Any, outputs: Tensor) -> None:
        build, self._wanted = self._build, outputs
        self._forwards = {
            device: Forward(
                build.ops, build.ranks, step, storage, build.dtype, self._memory[device]
            )
            for device, step in steps.items()
        }

    def _begin_alone(self, count: int) -> Tensor:
        """A pass that has no cache. Returns its positions."""
        rows = {d: torch.zeros((count, 5), dtype=torch.int64, device=d) for d in self._memory}
        positions = torch.arange(count, device=self._build.device)
        self._begin({d: Step(own, own, own, own) for d, own in rows.items()}, None, positions)
        return positions

    def _call(self, tokens: Tensor, positions: Tensor, attend: Any) -> Tensor:
        """All sequences go in as one, flattened: only attention needs to tell them apart."""
        self._attend = attend
        given = {"input_ids": tokens[None], "position_ids": positions[None], "use_cache": False}
        logits: Tensor = self._run(**given).logits
        return logits[0]

    def _pick_rows(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """transformers would index one GPU's states with another's indices."""
        return inputs[0].index_select(1, self._wanted.to(inputs[0].device))

    def _own_heads(self, query: Tensor, key: Tensor) -> tuple[slice, slice]:
        ranks = self._build.ranks
        heads = ranks.heads(query.shape[1], "attention")
        return span(heads, 1), span(ranks.heads(key.shape[1], "key", may_repeat=True), 1)

    def _convert(self) -> None:
        """Swap the large modules for ours, and run the rest in the activations' type."""
        source, first, beside = self.source, self._build, self._build.beside
        head, is_alone = source.get_output_embeddings(), first.ranks.count == 1
        for module in list(source.modules()):
            if isinstance(module, nn.Embedding):
                if hasattr(module, "quantised"):
                    raise ValueError(
                        "its embeddings are quantised, which its family does not support"
                    )
                beside(module).table(module)
                module.register_forward_hook(lambda _module, _inputs, out: out.to(first.dtype))
            elif not is_projection(module):
                for each in module.parameters(recurse=False):
                    device = each.device if is_alone else first.device
                    each.data = each.data.to(device, first.dtype, copy=True)
        for name in first.progress([n for n, m in source.named_modules() if is_experts(m)]):
            module = source.get_submodule(name)
            source.set_submodule(
                name, GroupedExperts(beside(module), module, lambda: self._forwards)
            )
        for name in first.progress([n for n, m in source.named_modules() if is_projection(m)]):
            module = source.get_submodule(name)
            dtype = torch.float32 if module is head else first.dtype
            source.set_submodule(name, Projection(beside(module), module, dtype))
        if not is_alone:
            source.to(first.device)


def _widen(x: Tensor, width: int) -> Tensor:
    """Values may be narrower than keys, or wider."""
    return x if x.shape[-1] == width else nn.functional.pad(x, (0, width - x.shape[-1]))


def _freeze_rope(source: Any) -> None:
    """Dynamic rope and longrope wait for the device to learn the highest position of a pass.

    They change their angles only past the context that is served, so they need not look.
    """
    for module in source.modules():
        if isinstance(kinds := getattr(module, "rope_type", None), dict):  # by kind of layer
            module.rope_type = dict.fromkeys(kinds, "default")
        elif kinds:
            module.rope_type = "default"
