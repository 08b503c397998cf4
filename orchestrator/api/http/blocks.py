"""An output as a row of blocks, as Responses and Messages have it: thinking, text, and calls."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from orchestrator.api.http.dialect import Json
from specserve import v1

Kind = Literal["thinking", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    id: str = ""  # of a call
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class BlockReply:
    """A dialect gives the events for each step in a block's life, and the whole reply."""

    def __init__(self, first: v1.GenerateResponse) -> None:
        self.blocks: list[Block] = []
        self.last = first

    def opened(self, block: Block) -> Iterable[bytes]:
        raise NotImplementedError

    def grown(self, block: Block, piece: str) -> bytes:
        raise NotImplementedError

    def closed(self, block: Block) -> Iterable[bytes]:
        raise NotImplementedError

    def summary(self) -> Json:
        raise NotImplementedError

    def whole(self, responses: Sequence[v1.GenerateResponse]) -> Json:
        (self.last,) = responses
        for index, (kind, text, call_id, name) in enumerate(_pieces(self.last)):
            self.blocks.append(Block(kind, index, call_id, name, [text]))
        return self.summary()

    def add(self, index: int, part: v1.GenerateResponse) -> Iterator[bytes]:
        blocks = self.blocks
        for kind, piece, call_id, name in _pieces(part):
            if call_id or not blocks or blocks[-1].kind != kind:
                yield from self.closed(blocks[-1]) if blocks else ()
                blocks.append(Block(kind, len(blocks), call_id, name))
                yield from self.opened(blocks[-1])
            if piece:
                blocks[-1].pieces.append(piece)
                yield self.grown(blocks[-1], piece)
        if part.finish_reason:
            self.last = part
            yield from self.closed(blocks[-1]) if blocks else ()


def _pieces(part: v1.GenerateResponse) -> Iterator[tuple[Kind, str, str, str]]:
    if thinking := part.reasoning_content:
        yield "thinking", thinking, "", ""
    if text := part.text:
        yield "text", text, "", ""
    for call in part.tool_calls:
        yield "call", call.arguments, call.id, call.name
