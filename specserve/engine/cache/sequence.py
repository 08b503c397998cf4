"""Maps one session's tokens and guesses to slots of the cache. It holds no tensors."""

import hashlib
from array import array
from collections.abc import Callable

from specserve.engine.cache.pages import PagePool
from specserve.engine.sessions import TokenSequence
from specserve.protocol.tree import Tree


class CachedSequence(TokenSequence):
    """Slot i holds token i, and the nodes of `tree` follow. The first `computed` slots are cached.

    Rolling back is lowering `computed`: the slots are simply written again.
    """

    def __init__(
        self, pool: PagePool, move: Callable[[list[int], list[int]], None], scope: bytes
    ) -> None:
        super().__init__()
        self.tree = Tree()
        self.computed = 0
        self.reused = 0  # tokens that came from the prefix cache
        self.pages: list[int] = []
        self._pool, self._move = pool, move
        self._scope = hashlib.sha256(scope).digest()
        self._digests: list[bytes] = []  # of the leading pages, which may be shared: never written

    @property
    def pending(self) -> int:
        """Slots still to compute."""
        return len(self.tokens) + len(self.tree) - self.computed

    def truncate(self, length: int) -> None:
        super().truncate(length)
        self.tree = Tree()
        self._rewind(length)

    def extend(self, tokens: list[int]) -> None:
        """Add tokens. Those that were guessed are already computed, and only move into place."""
        start = len(self.tokens)
        guessed = [start + node for node in self.tree.follow(tokens[:-1])]
        guessed = [slot for slot in guessed if slot < self.computed]
        if moves := [(old, new) for new, old in enumerate(guessed, start) if old != new]:
            sources, destinations = zip(*moves, strict=True)
            self._move([*map(self._address, sources)], [*map(self._address, destinations)])
        self.computed = min(self.computed, start) + len(guessed)
        self.tree = Tree()
        super().extend(tokens)
        self._rewind(max(0, len(self.tokens) - 1))  # the last token's logits are about to be needed

    def release(self) -> None:
        self._pool.give_back(self.pages)
        self.pages, self._digests, self.computed, self.reused = [], [], 0, 0

    def pages_lacking(self, nodes: int) -> int:
        """Further pages needed for the tokens and a tree of `nodes`."""
        return -(-(len(self.tokens) + nodes) // self._pool.page_size) - len(self.pages)

    def reserve(self, nodes: int) -> None:
        self.pages += [self._pool.take() for _ in range(self.pages_lacking(nodes))]

    def reuse_prefix(self) -> None:
        """Take over what any session has computed for the same leading tokens."""
        size = self._pool.page_size
        while (index := len(self._digests)) < (len(self.tokens) - 1) // size:
            digest = self._next_digest()
            page = self._pool.share(digest) if self.computed < (index + 1) * size else None
            if page is None:
                break
            self._pool.give_back(self.pages[index : index + 1])
            self.pages[index : index + 1] = [page]
            self._digests.append(digest)
            self._skip_to((index + 1) * size)

        # Part of a page, such as a short system prompt, cannot be shared, but it can be copied.
        start = index * size
        if self.computed == start and index < len(self.pages):
            wanted = self.tokens[start : min(start + size, len(self.tokens) - 1)]
            page, count = self._pool.partial_match(self._last_digest, wanted)
            if count:
                sources = [*range(page * size, page * size + count)]
                self._move(sources, [*map(self._address, range(start, start + count))])
                self._skip_to(start + count)

    def publish(self) -> None:
        """Offer the pages that are full of computed tokens to other sessions."""
        full = min(self.computed, len(self.tokens) - 1) // self._pool.page_size
        for page in self.pages[len(self._digests) : full]:
            digest = self._next_digest()
            self._pool.publish(page, self._next_page(), digest, self._last_digest)
            self._digests.append(digest)

    def describe(self, slot: int) -> tuple[int, int, int, int, int]:
        """The slot as a row of a `Step`."""
        length = len(self.tokens)
        if slot < length:
            return self.tokens[slot], slot, self._address(slot), slot + 1, 0
        node = slot - length
        position, lineage = length - 1 + self.tree.depth(node), self.tree.lineages[node]
        return self.tree.tokens[node], position, self._address(slot), length, lineage

    def _address(self, slot: int) -> int:
        index, offset = divmod(slot, self._pool.page_size)
        return self.pages[index] * self._pool.page_size + offset

    @property
    def _last_digest(self) -> bytes:
        return self._digests[-1] if self._digests else self._scope

    def _next_page(self) -> list[int]:
        start = len(self._digests) * self._pool.page_size
        return self.tokens[start : start + self._pool.page_size]

    def _next_digest(self) -> bytes:
        return hashlib.sha256(self._last_digest + array("I", self._next_page()).tobytes()).digest()

    def _skip_to(self, length: int) -> None:
        self.reused += length - self.computed
        self.computed = length

    def _rewind(self, length: int) -> None:
        self.computed = min(self.computed, length)
        index = self.computed // self._pool.page_size
        if index < len(self._digests):  # others may be reading that page: compute a new one
            self._pool.give_back(self.pages[index:])
            del self.pages[index:], self._digests[index:]
            self.computed = index * self._pool.page_size
        self.reused = min(self.reused, self.computed)
