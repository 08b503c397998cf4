"""Loads a model and its tokenizer with transformers. No code from a checkpoint is run."""

import functools
import json
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM

from specserve import v1
from specserve.engine.checkpoint import Checkpoint, find
from specserve.engine.checkpoint.files import CONFIG, read_json
from specserve.engine.kernels.ops import Ops
from specserve.engine.loader import assembly, fingerprint, formats, generation, placement
from specserve.engine.loader.context import context_length
from specserve.engine.loader.tokenizer import export, read_tokenizer
from specserve.engine.models import Model, general, llama
from specserve.engine.resources import available_cores
from specserve.engine.settings import QUANTIZATIONS, ModelSettings
from specserve.errors import SetupError, one_line
from specserve.grammar import Grammars
from specserve.rpc.logs import startup
from specserve.vocabulary import Vocabulary


@dataclass(frozen=True)
class LoadedModel:
    name: str
    model: Model
    is_draft: bool
    dtype: torch.dtype
    fingerprint: str
    vocab_size: int  # of the output layer
    usable_vocab_size: int  # tokens that may be drawn
    context_length: int
    eos_tokens: list[int]
    default_sampling: v1.Sampling
    tokenizer: v1.Tokenizer
    grammars: Grammars


def load(
    settings: ModelSettings,
    ops: Ops,
    as_draft: bool = False,
    found: Future[Checkpoint] | None = None,
) -> LoadedModel:
    """A draft may be quantised, and never draws the padding of its output layer."""
    name = settings.model
    with _explained(name), fingerprint.Hasher(available_cores()) as hasher, ExitStack() as files:
        checkpoint = (found or find(settings)).result()
        startup.info("loading %s", name)
        checkpoint, tensors = files.enter_context(formats.opened(checkpoint))
        config = _read_config(checkpoint)
        stated = config.dtype or torch.float32
        dtype = stated if settings.dtype == "auto" else getattr(torch, settings.dtype)
        bits = QUANTIZATIONS.get(settings.quantization or "", ops.draft_bits if as_draft else None)
        layout = placement.device_map(name, config, dtype, ops, tensors, bits)
        hasher.start(checkpoint.weights)

        text_config, base = config.get_text_config(), checkpoint.base
        width, length = text_config.vocab_size, context_length(text_config, settings.max_model_len)
        tokenizer = read_tokenizer(checkpoint.tokenizer_folder)
        exported = export(tokenizer, checkpoint.tokenizer_folder, settings.chat_template)
        ends = sorted(
            token for token in generation.end_tokens(base, tokenizer) if 0 <= token < width
        )
        defaults = v1.Sampling() if as_draft else generation.default_sampling(base)

        if tensors is None:
            source = _read_weights(checkpoint, dtype, {"": "cpu"} if bits else layout)
        else:
            source = assembly.assemble(config, tensors, dtype)
        if bits:
            assembly.quantise_all(source, bits)
        if bits or tensors is not None:
            assembly.place(source, layout, ops.device, dtype)
        progress = functools.partial(tqdm, desc=f"Preparing {name}", leave=False, disable=None)
        if llama.is_supported(config):
            model: Model = llama.Llama(source, ops, length, progress)
        else:
            model = general.General(source, ops, progress)

        version = hasher.finish(
            dtype=str(dtype),
            configs=[fingerprint.essence(read_json(file)) for file in checkpoint.configs],
            tokenizer=json.loads(exported.json),
            template=[exported.chat_template, dict(exported.special_tokens)],
            end_tokens=ends,
            sampling=defaults.SerializeToString().hex(),
            **({"quantization": settings.quantization} if settings.quantization else {}),
        )
    return LoadedModel(
        name=settings.served_model_name or name,
        model=model,
        is_draft=as_draft,
        dtype=dtype,
        fingerprint=version,
        vocab_size=width,
        usable_vocab_size=min(width, len(tokenizer)) if as_draft else width,
        context_length=length,
        eos_tokens=ends,
        default_sampling=defaults,
        tokenizer=exported,
        grammars=Grammars(Vocabulary(tokenizer.backend_tokenizer), width, ends),
    )


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # transformers, the hub and safetensors share no base class
        raise SetupError(f"cannot load {name}: {one_line(error)}") from error


def _read_config(checkpoint: Checkpoint) -> Any:
    if not read_json(checkpoint.base / CONFIG):
        raise FileNotFoundError(f"it has no {CONFIG}")
    config = AutoConfig.from_pretrained(checkpoint.base, trust_remote_code=False)
    if config.model_type not in general.FAMILY:
        supported = ", ".join(sorted(general.FAMILY))
        raise ValueError(f"it is a {config.model_type} model; supported are {supported}")
    vars(config).pop("quantization_config", None)  # `formats` has dealt with it
    text_config = config.get_text_config()
    is_causal = getattr(text_config, "is_causal", True)
    if getattr(text_config, "use_bidirectional_attention", False) or not is_causal:
        raise ValueError("it attends in both directions, so it cannot generate from a cache")
    return config


def _read_weights(checkpoint: Checkpoint, dtype: torch.dtype, layout: dict[str, Any]) -> Any:
    with checkpoint.base_alone() as folder:
        source, report = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            device_map=layout,
            weights_only=True,
            trust_remote_code=False,
            # Either could fetch code from the Hub: the first by default, the second by config.json.
            use_kernels=False,
            attn_implementation="eager",
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with noise
        raise ValueError(f"it lacks {len(missing)} weights, such as {missing[0]}")
    if checkpoint.adapter:
        from specserve.engine.loader.adapter import apply_adapter  # peft is slow to import

        source = apply_adapter(source, checkpoint.adapter)
    return source.requires_grad_(False)
