"""What a model's generation_config.json says about sampling and stopping."""

import logging
from pathlib import Path
from typing import Any

from specserve import v1
from specserve.engine.checkpoint.files import CONFIG, read_json
from specserve.errors import InvalidRequest
from specserve.protocol.decoding import MAX_BIAS, read_decoding

log = logging.getLogger(__name__)
_FILE = "generation_config.json"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Settings of transformers that we lack, with the values that ask for nothing.
_LACKING: tuple[tuple[str, Any], ...] = (
    *(("num_beams", 1), ("no_repeat_ngram_size", 0), ("typical_p", 1), ("epsilon_cutoff", 0)),
    *(("eta_cutoff", 0), ("bad_words_ids", []), ("stop_strings", [])),
    *(("begin_suppress_tokens", []), ("sequence_bias", [])),
)


def default_sampling(folder: Path, width: int) -> v1.Sampling:
    stated = read_json(folder / _FILE)
    values = {name: stated[name] for name in _SAMPLING if stated.get(name) is not None}
    if stated.get("do_sample") is False:
        values["temperature"] = 0
    if lacking := [name for name, off in _LACKING if stated.get(name) not in (None, off)]:
        log.warning("%s sets %s, which specserve does not apply", _FILE, ", ".join(lacking))
    try:
        if "top_k" in values:
            values["top_k"] = int(values["top_k"])
        suppressed = (token for token in stated.get("suppress_tokens") or () if 0 <= token < width)
        sampling = v1.Sampling(**values, logit_bias=dict.fromkeys(suppressed, -MAX_BIAS))
        read_decoding(v1.Decoding(sampling=sampling), width)
    except (InvalidRequest, TypeError, ValueError) as error:
        raise ValueError(f"{_FILE} is not valid: {error}") from None
    return sampling


def end_tokens(folder: Path, tokenizer: Any) -> set[int]:
    """config.json's count where the generation config is silent, or where they cannot be text."""
    config, declared = read_json(folder / CONFIG), _ends(read_json(folder / _FILE))
    older = _ends(config) | _ends(config.get("text_config") or {})
    if declared:
        older &= {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    return declared | older | _ends({"eos_token_id": tokenizer.eos_token_id})


def _ends(config: dict[str, Any]) -> set[int]:
    stated = config.get("eos_token_id")
    return {
        token for token in (stated if isinstance(stated, list) else [stated]) if token is not None
    }
