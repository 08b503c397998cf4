"""The responses that come before the output: the prompt's text and its log probabilities."""

import math

import numpy as np

from orchestrator.fleet.served_model import ServedModel
from orchestrator.speculation.verdict import Verdict
from orchestrator.text.detokenizer import Detokenizer
from orchestrator.text.logprobs import LogprobWriter
from specserve import v1
from specserve.errors import Overflow
from specserve.protocol.logprobs import LOGPROBS


class Echo:
    def __init__(self, message: v1.GenerateRequest, prompt: list[int], model: ServedModel) -> None:
        self._model, self._prompt, self._text = model, prompt, ""
        self.count = message.prompt_logprobs if message.HasField("prompt_logprobs") else None
        is_whole = message.prompt and not (message.truncate_prompt_tokens or message.suffix)
        if message.echo:
            self._text = message.prompt if is_whole else model.tokenizer.decode(prompt, False)
        # The tokenizer may have put a token in front of the text.
        first = model.vocabulary.name(prompt[0]).decode(errors="replace")
        is_special = not model.vocabulary.text(prompt[0])
        self._shows_first = not (is_whole and is_special and not message.prompt.startswith(first))
        self._detokenizer = Detokenizer(model, (), is_constrained=False, shows_special=True)
        self._writer = LogprobWriter(model, self.count or 0)

    def start(self) -> v1.GenerateResponse:
        response = self._response()
        response.prompt = self._text
        if self.count is not None:
            self._writer.add(response.prompt_logprobs, self._prompt[0], math.nan)
            if self._shows_first:
                self._detokenizer.add(self._prompt[0])
        return response

    def add(self, verdict: Verdict) -> v1.GenerateResponse | Overflow:
        """Its proposal is the prompt's next tokens."""
        if verdict.overflows:
            return Overflow("the model's logits for this prompt are not finite")
        response, rows = self._response(), np.frombuffer(verdict.logprobs, LOGPROBS)
        for token, value, row in zip(verdict.proposal.tokens, rows["node"][1:], rows, strict=False):
            entry = self._writer.add(response.prompt_logprobs, token, value, row)
            entry.text_offset = self._detokenizer.offset(token)
            self._detokenizer.add(token)
        return response

    def _response(self) -> v1.GenerateResponse:
        model = self._model
        return v1.GenerateResponse(model=model.name, system_fingerprint=model.fingerprint)
