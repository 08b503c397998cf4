"""What the orchestrator learns from the first target, and holds every other replica to."""

import jinja2
import tokenizers

from orchestrator.chat import ChatTemplate
from orchestrator.shield import Shield
from specserve import v1
from specserve.errors import SetupError
from specserve.grammar import Vocabulary


class ServedModel:
    def __init__(self, info: v1.ModelInfoResponse) -> None:
        self.name, self.fingerprint = info.model, info.fingerprint
        self._config = dict(info.config)
        self.vocab_size, self.context_length = info.vocab_size, info.context_length
        self.eos_tokens = list(info.eos_token_ids)
        self.tokenizer = tokenizers.Tokenizer.from_str(info.tokenizer.json)
        self.tokenizer.no_truncation()  # a saved tokenizer may carry the settings of a training run
        self.tokenizer.no_padding()
        self._ids: dict[str, int] = self.tokenizer.get_vocab()
        added = self.tokenizer.get_added_tokens_decoder()
        specials = {token: entry for token, entry in added.items() if entry.special}
        self.special_tokens = frozenset(specials)
        self.shield = Shield(self.tokenizer, specials.values())
        width = max(self.vocab_size, len(self._ids))
        self.vocabulary = Vocabulary(info.tokenizer.json, width, self.eos_tokens)
        try:
            self.chat = ChatTemplate(info.tokenizer.chat_template, info.tokenizer.special_tokens)
        except jinja2.TemplateError as error:
            raise SetupError(f"the chat template of {self.name} is not valid: {error}") from None

    def check_target(self, info: v1.ModelInfoResponse) -> None:
        if info.fingerprint != self.fingerprint:
            raise SetupError(
                f"target {info.model} ({info.dtype}, {info.fingerprint}) has other weights than "
                f"{self.name} ({self.fingerprint}); restart the orchestrator to change models"
            )
        for key, value in self._config.items():
            if info.config.get(key, value) != value:
                raise SetupError(
                    f"target {info.model} has {key} {info.config[key]}, where {self.name} has "
                    f"{value}; restart the orchestrator to change models"
                )

    def check_draft(self, info: v1.ModelInfoResponse) -> None:
        """Ids must mean the same to both models. Their output layers may differ in width."""
        if not info.HasField("tokenizer"):
            return
        theirs = tokenizers.Tokenizer.from_str(info.tokenizer.json).get_vocab()
        if differing := self._ids.items() ^ theirs.items():
            token, _ = min(differing, key=lambda entry: entry[::-1])
            raise SetupError(
                f"draft {info.model} and target {self.name} have different tokenizers: "
                f"{token!r} is {theirs.get(token, 'missing')} in the draft and "
                f"{self._ids.get(token, 'missing')} in the target"
            )
