"""The families that load from GGUF, by the name in `general.architecture`."""

from types import MappingProxyType

from specserve.engine.loader.formats.gguf.architectures import common, gemma4, gpt_oss, llama, qwen

ARCHITECTURES: MappingProxyType[str, type[common.Architecture]] = MappingProxyType(
    {"llama": llama.Llama, "gpt-oss": gpt_oss.GptOss, "gemma4": gemma4.Gemma4}
    | {"qwen2": qwen.Qwen2, "qwen3": qwen.Qwen3, "qwen3moe": qwen.Qwen3Moe}
    | {"qwen35": qwen.Qwen35, "qwen35moe": qwen.Qwen35Moe}
)
