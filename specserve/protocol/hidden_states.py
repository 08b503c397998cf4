"""A target's hidden states for the last tokens of a text, on their way to a head."""

from specserve.protocol.limits import MAX_STATE_TOKENS, MAX_TREE_NODES


class StateLog:
    """Each row is as in `v1.HiddenStates`: the state that the token at its place was drawn from."""

    def __init__(self, layers: tuple[int, ...], hidden_size: int) -> None:
        self.layers, self.row_bytes = layers, 2 * len(layers) * hidden_size
        self.start, self._rows = 0, bytearray()

    @property
    def end(self) -> int:
        return self.start + len(self._rows) // self.row_bytes

    def add(self, start: int, rows: bytes, most_bytes: float = float("inf")) -> None:
        """They replace all later ones, and after a gap the earlier ones too."""
        if not self.start <= start <= self.end:
            self.start = start
        self._rows[(start - self.start) * self.row_bytes :] = rows
        most = max(MAX_TREE_NODES + 1, int(min(most_bytes / self.row_bytes, MAX_STATE_TOKENS + 1)))
        self.drop_before(self.end - most)

    def read(self, start: int, end: int, most_bytes: float = float("inf")) -> tuple[int, bytes]:
        """Where the known rows of that range begin, and the first of them."""
        first = min(max(start, self.start), end)
        count = int(min(end - first, most_bytes / self.row_bytes))
        offset = max(0, first - self.start) * self.row_bytes
        return first, bytes(memoryview(self._rows)[offset : offset + count * self.row_bytes])

    def drop_before(self, position: int) -> None:
        if (count := min(position, self.end) - self.start) > 0:
            del self._rows[: count * self.row_bytes]
            self.start += count
