"""What a draft serves, and which targets it fits. It cannot change their text, only their speed."""

from weakref import WeakKeyDictionary

from orchestrator.fleet.served_model import ServedModel, ordinary_pieces, read_tokenizer
from specserve import v1


class DraftModel:
    def __init__(self, info: v1.ModelInfoResponse) -> None:
        self.name = info.model or "unnamed"
        self._pieces = ordinary_pieces(read_tokenizer(info)) if info.tokenizer.json else []
        self._misfits: WeakKeyDictionary[ServedModel, str] = WeakKeyDictionary()

    def misfit(self, target: ServedModel) -> str:
        """Why it cannot draft for `target`, or nothing. Either may have more tokens at the end."""
        if target not in self._misfits:
            pairs = enumerate(zip(self._pieces, target.pieces, strict=False))
            reasons = (
                f"draft {self.name} and target {target.name} have different tokenizers: "
                f"token {token} is {ours!r} in the draft and {theirs!r} in the target"
                for token, (ours, theirs) in pairs
                if ours != theirs and ours is not None and theirs is not None
            )
            self._misfits[target] = next(reasons, "")
        return self._misfits[target]
