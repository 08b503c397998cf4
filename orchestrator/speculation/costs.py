"""Learns how long a target's pass takes, by its number of rows."""

from collections import deque

import numpy as np

MAX_ROWS = 2048
_ROWS = np.arange(MAX_ROWS + 1)
_FEW_ROWS = 4
_SAMPLES = 4  # kept for each size
_DOUBT = 0.1  # how much too high a single sample may be
_FORGET_AFTER = 600  # passes; a size that was unlucky then gets another try


class PassCosts:
    """A curve times a level. The level follows what slows all sizes, such as context length."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = {}
        self._seen_at: dict[int, int] = {}
        self.passes = 0
        self._level = 1.0
        self._likely = self._lowest = np.zeros(MAX_ROWS + 1)
        self._largest, self._is_stale = 0, False

    def observe(self, rows: int, ms: float) -> None:
        if not (0 < rows <= MAX_ROWS and ms > 0):
            return
        self.passes += 1
        is_new = rows not in self._samples
        if not is_new:
            surprise = ms / (self._level * sum(known := self._samples[rows]) / len(known))
            self._level *= min(max(surprise, 0.7), 1.4) ** 0.25
        self._samples.setdefault(rows, deque(maxlen=_SAMPLES)).append(ms / self._level)
        self._seen_at[rows] = self.passes
        self._is_stale |= (is_new and len(self._samples) < 64) or self.passes % 4 == 0

    @property
    def prefill_row_ms(self) -> float:
        """A row's share of the largest pass seen. A small one had room for more."""
        if self._is_stale:
            self._refit()
        return float(self.likely(np.array([self._largest]))[0]) / max(self._largest, 20)

    def has_seen(self, rows: int, within: int) -> bool:
        """A pass of about this size, among the last few."""
        sizes = range(min(rows, MAX_ROWS // 2) * 4 // 5, rows * 5 // 4 + 1)
        return any(
            self._seen_at.get(size, -within) > self.passes - within for size in (rows, *sizes)
        )

    def likely(self, rows: np.ndarray) -> np.ndarray:
        """On a line through the sizes seen, which is level below the smallest."""
        return self._read(rows, is_likely=True)

    def lowest(self, rows: np.ndarray) -> np.ndarray:
        """For exploring: a size that looked dear would never be tried, and so never put right."""
        return self._read(rows, is_likely=False)

    def at_most(self, rows: int, more: np.ndarray) -> np.ndarray:
        """What `more` rows add. Past the largest size seen, each may cost as much as the mean.

        But a pass of very few rows mostly waits for the weights.
        """
        base, seen = self.likely(np.array([rows]))[0], max(rows, self._largest)
        unseen = np.maximum(0, rows + more - seen) * (
            base / max(rows, _FEW_ROWS) if rows >= seen else 0
        )
        added: np.ndarray = np.maximum(self.likely(rows + more) - base, unseen)
        return added

    def _read(self, rows: np.ndarray, is_likely: bool) -> np.ndarray:
        if self._is_stale:
            self._refit()
        curve, within = self._likely if is_likely else self._lowest, np.minimum(rows, MAX_ROWS)
        estimates: np.ndarray = self._level * curve[within] * (rows / within)
        return estimates

    def _refit(self) -> None:
        for rows in [r for r, at in self._seen_at.items() if self.passes - at > _FORGET_AFTER]:
            del self._samples[rows], self._seen_at[rows]
        known = sorted(self._samples.items())
        self._largest, self._is_stale = known[-1][0], False
        sizes = np.array([rows for rows, _ in known])
        times = np.array([min(samples) for _, samples in known])
        doubts = np.array([_DOUBT / len(samples) ** 2 for _, samples in known])
        self._lowest = _bound_under(sizes, _rising(times * (1 - doubts)))
        self._likely = np.maximum(self._lowest, _line_through(sizes, _rising(times)))


def _rising(times: np.ndarray) -> np.ndarray:
    """Fewer rows never take longer."""
    return np.minimum.accumulate(times[::-1])[::-1]


def _line_through(sizes: np.ndarray, times: np.ndarray) -> np.ndarray:
    slope = (times[-1] - times[0]) / max(1, sizes[-1] - sizes[0])
    line: np.ndarray = np.interp(_ROWS, sizes, times) + slope * np.maximum(0, _ROWS - sizes[-1])
    return line


def _bound_under(sizes: np.ndarray, times: np.ndarray) -> np.ndarray:
    below = np.searchsorted(sizes, _ROWS, side="right") - 1
    above = np.searchsorted(sizes, _ROWS)
    no_faster_than_fewer = np.append(times, 0)[below]
    # Past the largest size seen, hope that as many rows again are free.
    per_row = np.append(times / sizes, times[-1] / sizes[-1] / 2)
    # Costs may rise in steps, so a size just above a known one may be on the same step.
    is_near = (above != below) & (np.append(sizes, -1)[below] * 1.2 + 1 >= _ROWS)
    bound = np.maximum(no_faster_than_fewer, per_row[above] * _ROWS * ~is_near)
    return np.maximum.accumulate(bound)  # a dip from rounding would be a negative price
