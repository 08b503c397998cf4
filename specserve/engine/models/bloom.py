"""Bloom's attention cannot be replaced through transformers, so its blocks are driven from here."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.models.bloom.modeling_bloom import build_alibi_tensor


class Bloom:
    """Called like the transformers models in `general`."""

    def __init__(self, source: Any) -> None:
        self._body, self._head = source.transformer, source.lm_head
        # ALiBi's bias on the second of two tokens is the head's slope.
        bias = build_alibi_tensor(torch.ones(1, 2), source.config.n_head, torch.float32)
        self._slopes = bias[:, 0, 1].contiguous()

    def __call__(self, input_ids: Tensor, **_: Any) -> Any:
        body = self._body
        hidden = body.word_embeddings_layernorm(body.word_embeddings(input_ids))
        for block in body.h:
            attention = block.self_attention
            skip_from_norm = block.apply_residual_connection_post_layernorm
            hidden = hidden.to(block.input_layernorm.weight.device)
            normed = block.input_layernorm(hidden)
            qkv = attention.query_key_value(normed).unflatten(-1, (attention.num_heads, 3, -1))
            mixed = attention.attend_in_engine(
                *qkv.transpose(1, 2).unbind(3), {"slopes": self._slopes}
            )
            hidden = attention.dense(mixed.flatten(2)) + (normed if skip_from_norm else hidden)
            normed = block.post_attention_layernorm(hidden)
            hidden = block.mlp(normed, normed if skip_from_norm else hidden)
        return SimpleNamespace(logits=self._head(body.ln_f(hidden.to(body.ln_f.weight.device))))
