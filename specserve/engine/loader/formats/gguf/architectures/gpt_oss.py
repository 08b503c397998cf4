"""gpt-oss."""

from types import MappingProxyType
from typing import Any

from specserve.engine.loader.formats.gguf.architectures.common import Architecture


class GptOss(Architecture):
    model_type, overflows_float16 = "gpt_oss", True
    names = MappingProxyType(
        {**Architecture.names, "ffn_gate_inp": "mlp.router"}
        | {"post_attention_norm": "post_attention_layernorm"}
        | {"attn_sinks.weight": "self_attn.sinks"}
    )

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"sliding_window": self.stated("attention.sliding_window")}

    def rope(self, rotated_share: float) -> dict[str, Any]:
        return {"truncate": False} | super().rope(rotated_share)
