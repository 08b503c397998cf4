"""Loads a model and its tokenizer with transformers. No code from a checkpoint is run."""

import json
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from specserve import v1
from specserve.engine.checkpoint import Checkpoint, find
from specserve.engine.checkpoint.files import read_json
from specserve.engine.kernels.ops import Ops
from specserve.engine.loader import fingerprint, formats, generation
from specserve.engine.loader.tokenizer import export, read_tokenizer
from specserve.engine.loader.weights import Weights
from specserve.engine.models import Model
from specserve.engine.parallel.ranks import ALONE, Ranks
from specserve.engine.resources import available_cores
from specserve.engine.settings import ModelSettings
from specserve.errors import SetupError, one_line
from specserve.grammar import Grammars
from specserve.rpc.logs import startup
from specserve.vocabulary import Vocabulary


@dataclass(frozen=True)
class LoadedModel:
    name: str
    model: Model
    fingerprint: str
    usable_vocab_size: int  # tokens that may be drawn
    eos_tokens: list[int]
    default_sampling: v1.Sampling
    tokenizer: v1.Tokenizer
    grammars: Grammars


def load(
    settings: ModelSettings,
    ops: Ops,
    as_draft: bool = False,
    found: Future[Checkpoint] | None = None,
    ranks: Ranks = ALONE,
) -> LoadedModel:
    """A draft may be quantised, and never draws the padding of its output layer."""
    name = settings.model
    with explained(name), fingerprint.Hasher(available_cores()) as hasher, ExitStack() as files:
        checkpoint = (found or find(settings)).result()
        startup.info("loading %s", name)
        opened = files.enter_context(formats.opened(checkpoint))
        checkpoint, weights = opened[0], Weights(settings, ops, opened, as_draft, ranks)
        hasher.start(checkpoint.weights)

        width = weights.vocab_size
        exported, size, ends, grammars = read_text_side(checkpoint, width, settings.chat_template)
        defaults = (
            v1.Sampling() if as_draft else generation.default_sampling(checkpoint.base, width)
        )

        model = weights.read()
        version = hasher.finish(
            dtype=str(model.dtype),
            configs=[fingerprint.essence(read_json(file)) for file in checkpoint.configs],
            tokenizer=json.loads(exported.json),
            template=[exported.chat_template, dict(exported.special_tokens)],
            end_tokens=ends,
            sampling=defaults.SerializeToString(deterministic=True).hex(),
            **({"quantization": settings.quantization} if settings.quantization else {}),
        )
    return LoadedModel(
        name=settings.served_model_name or name,
        model=model,
        fingerprint=version,
        usable_vocab_size=size if as_draft else width,
        eos_tokens=ends,
        default_sampling=defaults,
        tokenizer=exported,
        grammars=grammars,
    )


def read_text_side(
    checkpoint: Checkpoint, width: int, chat_template: str | None = None
) -> tuple[v1.Tokenizer, int, list[int], Grammars]:
    """The tokenizer, how many of the `width` logits it has tokens for, the ends, and grammars."""
    tokenizer = read_tokenizer(checkpoint.tokenizer_folder)
    exported = export(tokenizer, checkpoint.tokenizer_folder, chat_template)
    ends = sorted(t for t in generation.end_tokens(checkpoint.base, tokenizer) if 0 <= t < width)
    grammars = Grammars(Vocabulary(tokenizer.backend_tokenizer), width, ends)
    return exported, min(width, len(tokenizer)), ends, grammars


def load_share(settings: ModelSettings, ops: Ops, checkpoint: Checkpoint, ranks: Ranks) -> Model:
    """For a rank after the first, which needs only weights."""
    with explained(settings.model), formats.opened(checkpoint) as opened:
        return Weights(settings, ops, opened, False, ranks).read()


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # transformers, the hub and safetensors share no base class
        raise SetupError(f"cannot load {name}: {one_line(error)}") from error
