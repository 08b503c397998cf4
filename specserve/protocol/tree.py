"""A tree of guesses at what follows a sequence."""

from collections.abc import Sequence

ROOT = -1  # the sequence's last token


class Tree:
    """Nodes are numbered as they are added, so a parent comes before its children."""

    def __init__(self, tokens: Sequence[int] = (), parents: Sequence[int] = ()) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.lineages: list[int] = []  # bit i is set for node i if it is this one or an ancestor
        for token, parent in zip(tokens, parents, strict=True):
            self.add(token, parent)

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, token: int, parent: int) -> int:
        node = len(self.tokens)
        self.tokens.append(token)
        self.parents.append(parent)
        self.lineages.append((0 if parent == ROOT else self.lineages[parent]) | 1 << node)
        return node

    def depth(self, node: int) -> int:
        return 0 if node == ROOT else self.lineages[node].bit_count()

    def children(self, node: int) -> list[int]:
        return [child for child, parent in enumerate(self.parents) if parent == node]

    def path(self, node: int) -> list[int]:
        """The tokens from the root down to `node`."""
        return [] if node == ROOT else [*self.path(self.parents[node]), self.tokens[node]]

    def follow(self, tokens: Sequence[int]) -> list[int]:
        """The nodes that spell the longest possible start of `tokens`."""
        nodes: list[int] = []
        current = ROOT
        for node, (token, parent) in enumerate(zip(self.tokens, self.parents, strict=True)):
            if len(nodes) < len(tokens) and parent == current and token == tokens[len(nodes)]:
                nodes.append(current := node)
        return nodes
