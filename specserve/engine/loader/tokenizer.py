"""Reads a model's tokenizer and chat template, for the orchestrator to use."""

import os
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from specserve import v1
from specserve.engine.checkpoint.files import read_json


def read_tokenizer(folder: Path) -> Any:
    """tokenizer.json decides. A class that the config names would rebuild it by its own rules."""
    if not (folder / "tokenizer.json").exists():
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    else:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        if tokenizer.eos_token is None:  # as with GPT-2, only the class knows such names
            named = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            for role, token in named.special_tokens_map.items():
                if isinstance(token, str) and token in tokenizer.get_added_vocab():
                    setattr(tokenizer, role, token)
    is_blank = len(tokenizer) <= len(tokenizer.all_special_ids)  # made up for want of its files
    if is_blank or not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError("it has no tokenizer that the tokenizers library can read")
    return tokenizer


def export(tokenizer: Any, folder: Path, template: str | None) -> v1.Tokenizer:
    """`template` is the value of --chat-template."""
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()  # a saved tokenizer may carry the settings of a training run
    backend.no_padding()
    specials = {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
    source = _given_template(template) if template else _own_template(tokenizer, folder)
    return v1.Tokenizer(
        json=backend.to_str(),
        chat_template=source.removeprefix("\ufeff"),
        special_tokens=specials,
    )


def _given_template(template: str) -> str:
    """A file, or as in vLLM the template itself."""
    if not os.path.exists(template) and ("{{" in template or "{%" in template):
        return template
    return Path(template).read_text(encoding="utf-8")


def _own_template(tokenizer: Any, folder: Path) -> str:
    # Multimodal checkpoints keep it with their processor.
    own = tokenizer.chat_template or read_json(folder / "chat_template.json").get("chat_template")
    return str(own.get("default", "") if isinstance(own, dict) else own or "")
