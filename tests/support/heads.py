"""Random heads in the published layouts, and what each should draft, in plain torch."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional

from tests.support import tiny

THETA, EPS = 500.0, 1e-5


class RandomHead:
    """`layout` is "speculators", or "authors" for that of the paper's code and of SpecForge."""

    def __init__(self, folder, target, kind, layout="authors", depth=1, dtype=None, **options):
        self.target, self.kind, self.depth, self.options = target, kind, depth, options
        self.folder, self.shape = str(folder), json.loads(Path(target, "config.json").read_text())
        self.layers = [2, (count := self.shape["num_hidden_layers"]) // 2, count - 3]
        if kind == "dflash":
            self.layers = [1 + index * (count - 3) // max(1, depth - 1) for index in range(depth)]
        torch.manual_seed(7)
        self.weights = {name: _random(*size).to(dtype) for name, size in self._sizes(layout)}
        if kind == "eagle3":  # every other token
            self.weights["d2t"] = torch.arange(len(self.weights["lm_head.weight"]))
        first = "midlayer." if (kind, layout) == ("eagle3", "authors") else "layers.0."
        Path(folder).mkdir(exist_ok=True)
        named = {name.replace("layers.0.", first): value for name, value in self.weights.items()}
        save_file(named, f"{folder}/model.safetensors")
        Path(folder, "config.json").write_text(json.dumps(self._config(layout)))

    def logits(self, tokens, drafted, blank=()):
        """After the text and after each draft token. `blank` tokens came with no state."""
        states = tiny.reference(self.target)(torch.tensor([tokens[:-1]]), output_hidden_states=True)
        states = torch.cat([states.hidden_states[at][0] for at in self.layers], 1)
        known = torch.tensor([at not in blank for at in range(1, len(tokens))])
        draft = self._eagle3 if self.kind == "eagle3" else self._dflash
        return draft(tokens, drafted, states.bfloat16().float(), known)

    def _eagle3(self, tokens, drafted, states, known):
        w, options, rows = self.weights, self.options, []
        if options.get("norm_before_fc"):
            states = self._norm(states, "input_norm")
        if options.get("fc_norm"):
            parts = enumerate(states.chunk(3, 1))
            states = torch.cat([self._norm(part, f"fc_norm.{at}") for at, part in parts], 1)
        states = states @ w["fc.weight"].T
        for count in range(len(drafted) + 1):
            embedded = self._table()[tokens[1:] + drafted[:count]]
            normed = self._norm(states, "layers.0.hidden_norm")
            x = torch.cat([self._norm(embedded, "layers.0.input_layernorm"), normed], 1)
            hidden = normed if options.get("norm_before_residual") else states
            sees = functional.pad(known, (0, count), value=True) & _causal(len(x), len(x))
            for index in range(self.depth):
                x = self._norm(hidden, f"layers.{index}.input_layernorm") if index else x
                hidden = self._layer(index, hidden, x, x, sees)
            last = self._norm(hidden[-1:], "norm")
            states = torch.cat([states, last if options.get("norm_output") else hidden[-1:]])
            rows.append(row := torch.full((self.shape["vocab_size"],), -torch.inf))
            row[torch.arange(len(w["d2t"])) + w["d2t"]] = w["lm_head.weight"] @ last[0]
        return torch.stack(rows)

    def _dflash(self, tokens, drafted, states, known):
        size, window = self.options.get("block_size", 6), self.options.get("sliding_window")
        context = self._norm(states @ self.weights["fc.weight"].T, "hidden_norm")
        hidden, total = self._table()[[tokens[-1], *[3] * (size - 1)]], len(context) + size
        for index in range(self.depth):
            sees = functional.pad(known, (0, size), value=True).expand(size, -1)
            if window and not index:
                sees = sees & _causal(size, total) & ~_causal(size, total, -window)
            x = self._norm(hidden, f"layers.{index}.input_layernorm")
            hidden = self._layer(index, hidden, x, torch.cat([context, x]), sees)
        logits = tiny.reference(self.target).lm_head(self._norm(hidden, "norm"))
        return logits[0 if self.options.get("sample_from_anchor") else 1 :][: len(drafted) + 1]

    def _layer(self, index, hidden, queries, keys, sees):
        def project(x, name):
            return x @ self.weights[f"layers.{index}.{name}_proj.weight"].T

        def heads(x, name):
            x = project(x, f"self_attn.{name}").unflatten(1, (-1, dim)).transpose(0, 1)
            if name == "v":
                return x
            x = (
                self._norm(x, f"layers.{index}.self_attn.{name}_norm")
                if self.kind == "dflash"
                else x
            )
            angles = torch.arange(len(keys))[-x.shape[1] :, None] / THETA ** (
                torch.arange(0, dim, 2) / dim
            )
            turned = torch.complex(*x.chunk(2, 2)) * torch.polar(torch.ones_like(angles), angles)
            return torch.cat([turned.real, turned.imag], 2)

        dim = self.shape["head_dim"]
        given = (heads(queries, "q"), heads(keys, "k"), heads(keys, "v"), sees)
        mixed = functional.scaled_dot_product_attention(*given, enable_gqa=True)
        hidden = hidden + project(mixed.transpose(0, 1).flatten(1), "self_attn.o")
        x = self._norm(hidden, f"layers.{index}.post_attention_layernorm")
        gated = functional.silu(project(x, "mlp.gate")) * project(x, "mlp.up")
        return hidden + project(gated, "mlp.down")

    def _norm(self, x, name):
        return functional.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], EPS)

    def _table(self):
        own = self.weights.get("embed_tokens.weight")
        return tiny.reference(self.target).model.embed_tokens.weight if own is None else own

    def _sizes(self, layout):
        shape, is_eagle = self.shape, self.kind == "eagle3"
        width, inner, dim = shape["hidden_size"], shape["intermediate_size"], shape["head_dim"]
        queries, keys = shape["num_attention_heads"] * dim, shape["num_key_value_heads"] * dim
        sizes = {"fc": (width, len(self.layers) * width), "norm": (width,)}
        sizes["layers.0.hidden_norm" if is_eagle else "hidden_norm"] = (width,)
        if is_eagle:
            sizes["lm_head"] = (min(32000, shape["vocab_size"] // 2), width)
        if is_eagle and layout == "speculators":
            sizes["embed_tokens"] = (shape["vocab_size"], width)
        if self.options.get("norm_before_fc"):
            sizes["input_norm"] = (3 * width,)
        sizes |= {f"fc_norm.{at}": (width,) for at in range(3) if self.options.get("fc_norm")}
        for index in range(self.depth):
            inputs = 2 * width if is_eagle and not index else width
            own = {"q_proj": (queries, inputs), "o_proj": (width, queries)}
            own |= {f"{name}_proj": (keys, inputs) for name in "kv"}
            own |= {f"{name}_norm": (dim,) for name in "qk" if not is_eagle}
            own = {f"self_attn.{name}": size for name, size in own.items()}
            own |= {f"mlp.{name}_proj": (inner, width) for name in ("gate", "up")}
            own |= {"mlp.down_proj": (width, inner)}
            own |= {f"{name}_layernorm": (width,) for name in ("input", "post_attention")}
            sizes |= {f"layers.{index}.{name}": size for name, size in own.items()}
        return [(f"{name}.weight", size) for name, size in sizes.items()]

    def _config(self, layout):
        names = ("hidden_size", "intermediate_size", "vocab_size", "head_dim")
        names += ("num_attention_heads", "num_key_value_heads")
        layer = {name: self.shape[name] for name in names}
        layer |= {"num_hidden_layers": self.depth, "rope_theta": THETA, "rms_norm_eps": EPS}
        layer["model_type"] = "llama" if self.kind == "eagle3" else "qwen3"
        if window := self.options.get("sliding_window"):
            kinds = ["sliding_attention", *["full_attention"] * (self.depth - 1)]
            layer |= {"use_sliding_window": True, "sliding_window": window, "layer_types": kinds}
        block = {"block_size": 6} | self.options
        if layout == "speculators":
            own = {"speculators_model_type": self.kind, "transformer_layer_config": layer}
            own["speculators_config"] = {"verifier": {"name_or_path": self.target}}
            prefix = "eagle_" * (self.kind == "eagle3")
            return (
                own
                | block
                | {f"{prefix}aux_hidden_state_layer_ids": self.layers, "mask_token_id": 3}
            )
        if self.kind == "eagle3":
            return layer | {"draft_vocab_size": len(self.weights["d2t"])}
        own = {"mask_token_id": 3, "target_layer_ids": [at - 1 for at in self.layers]}
        return (
            layer
            | block
            | {"dflash_config": own, "num_target_layers": self.shape["num_hidden_layers"]}
        )


def _random(*size):
    return torch.randn(size) * (1.3 / size[1] ** 0.5) if size[1:] else 1 + 0.2 * torch.randn(size)


def _causal(queries, keys, shift=0):
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries + shift)
