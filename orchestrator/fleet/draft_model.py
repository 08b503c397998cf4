"""What a draft serves, and which targets it fits. It cannot change their text, only their speed."""

from dataclasses import dataclass
from enum import IntEnum
from weakref import WeakKeyDictionary

from orchestrator.fleet.served_model import ServedModel, ordinary_pieces, read_tokenizer
from specserve import v1


class Kind(IntEnum):
    """What a draft is to a target. The higher is preferred: each also does what lookup does."""

    UNFIT, LOOKUP, TRANSLATOR, MODEL, HEAD = range(5)


@dataclass
class Fit:
    kind: Kind
    refusal: str = ""
    difference: str = ""  # between the tokenizers, until the draft has been asked to translate
    tokenizer_id: bytes = b""


class DraftModel:
    def __init__(self, info: v1.ModelInfoResponse) -> None:
        self.name = info.model or "unnamed"
        self._pieces = ordinary_pieces(read_tokenizer(info)) if info.tokenizer.json else []
        self._shape = (info.layer_count, info.hidden_size) if info.hidden_layers else None
        self._fits: WeakKeyDictionary[ServedModel, Fit] = WeakKeyDictionary()

    def fit(self, target: ServedModel) -> Fit:
        if target not in self._fits:
            self._fits[target] = self._compare(target)
        return self._fits[target]

    def forget_targets(self) -> None:
        """For when the draft has, or a target has changed."""
        self._fits.clear()

    def _compare(self, target: ServedModel) -> Fit:
        """Either may have more tokens at the end."""
        differences = (
            f"draft {self.name} and target {target.name} have different tokenizers: "
            f"token {token} is {ours!r} in the draft and {theirs!r} in the target"
            for token, (ours, theirs) in enumerate(zip(self._pieces, target.pieces, strict=False))
            if ours != theirs and ours is not None and theirs is not None
        )
        difference, shape = next(differences, ""), (target.layer_count, target.hidden_size)
        if self._shape is None:
            kind = Kind.LOOKUP if self.name == "lookup" else Kind.MODEL
            return Fit(Kind.UNFIT if difference else kind, difference=difference)
        if not target.hidden_size:
            return Fit(Kind.UNFIT, f"target {target.name} cannot give a head its hidden states")
        if shape != self._shape:
            ours, theirs = ("{} layers of width {}".format(*each) for each in (self._shape, shape))
            difference = f"head {self.name} is for {ours}, and target {target.name} has {theirs}"
        return Fit(Kind.UNFIT if difference else Kind.HEAD, difference)
