"""Learns what a step of the draft model costs: a fixed time, and a time for each row."""


class StepCosts:
    def __init__(self, cheap_rows: int) -> None:
        """At first, `cheap_rows` are taken to cost as much as the fixed part."""
        self._cheap_rows = cheap_rows
        self._fixed_ms = self.row_ms = self.latest_ms = 0.0

    def ms(self, rows: int) -> float:
        return self._fixed_ms + self.row_ms * rows

    def observe(self, rows: int, ms: float) -> None:
        if not self.row_ms or ms < self.ms(rows) / 2:  # the first steps also touch memory
            self.row_ms = ms / (self._cheap_rows + rows)
            self._fixed_ms = self.row_ms * self._cheap_rows
        else:  # each part takes the blame for its share, though not for a stall
            expected = self.ms(rows)
            error = 0.2 * (min(ms / expected, 2) - 1) / expected
            self._fixed_ms *= 1 + error * self._fixed_ms
            self.row_ms *= 1 + error * self.row_ms * rows
        self.latest_ms = self.ms(rows)
