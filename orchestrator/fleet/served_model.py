"""One version of a model, as the orchestrator learns it from the first target that has it."""

import jinja2
import tokenizers

from orchestrator.text.chat import ChatTemplate
from orchestrator.text.escaping import Escaper
from orchestrator.text.tool_list import ToolLists
from specserve import v1
from specserve.errors import SetupError
from specserve.grammar import Grammars
from specserve.grammar.calls.formats import find_format
from specserve.vocabulary import Vocabulary


class ServedModel:
    def __init__(self, info: v1.ModelInfoResponse) -> None:
        for field in ("model", "fingerprint", "vocab_size", "context_length"):
            if not getattr(info, field):
                raise SetupError(f"its Info leaves out {field}")
        self.name, self.fingerprint = info.model, info.fingerprint
        self.vocab_size = info.vocab_size
        self.hidden_size, self.layer_count = info.hidden_size, info.layer_count
        self.context_length = info.context_length  # of its roomiest replica: see `Catalog`
        self.eos_tokens = list(info.eos_token_ids)
        self.default_sampling = v1.Sampling.FromString(info.default_sampling.SerializeToString())
        self.tokenizer = read_tokenizer(info)
        self.pieces = ordinary_pieces(self.tokenizer)
        self.vocabulary = Vocabulary(self.tokenizer)
        self.grammars = Grammars(self.vocabulary, self.vocab_size, self.eos_tokens)
        self.escaper = Escaper(self.tokenizer, self.vocabulary.added.values())
        self.tool_lists = ToolLists(self.escaper)
        self.call_format = find_format(info.tokenizer.chat_template)
        try:
            self.chat = ChatTemplate(info.tokenizer.chat_template, info.tokenizer.special_tokens)
        except jinja2.TemplateError as error:
            raise SetupError(f"the chat template of {self.name} is not valid: {error}") from None

    def __str__(self) -> str:
        return f"{self.name} (version {self.fingerprint})"


def read_tokenizer(info: v1.ModelInfoResponse) -> tokenizers.Tokenizer:
    try:
        tokenizer = tokenizers.Tokenizer.from_str(info.tokenizer.json)
    except Exception as error:  # the library has no class of its own
        raise SetupError(f"tokenizer.json in its Info cannot be read: {error}") from None
    tokenizer.no_truncation()  # a saved tokenizer may carry the settings of a training run
    tokenizer.no_padding()
    return tokenizer


def ordinary_pieces(tokenizer: tokenizers.Tokenizer) -> list[str | None]:
    """By id, with None for an added token: models of one family often name those differently."""
    added = tokenizer.get_added_tokens_decoder()
    ids = range(tokenizer.get_vocab_size())
    return [None if token in added else tokenizer.id_to_token(token) for token in ids]
