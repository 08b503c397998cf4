"""Learns how long a target's pass takes, by its number of rows."""

from collections import deque

import numpy as np

MAX_ROWS = 2048
_ROWS = np.arange(MAX_ROWS + 1)
_FEW_ROWS = 4  # a pass of no more mostly waits for the weights
_SAMPLES = 4  # kept for each size
_DOUBT = 0.1  # how much too high a single sample may be
_FORGET_AFTER = 600  # passes; a size that was unlucky then gets another try


class PassCosts:
    """A curve times a level. The level follows what slows all sizes, such as context length."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = {}
        self._seen_at: dict[int, int] = {}
        self.passes, self._level = 0, 1.0
        self._curves: tuple[np.ndarray, np.ndarray] | None = None

    def observe(self, rows: int, ms: float) -> None:
        if not (0 < rows <= MAX_ROWS and ms > 0):
            return
        self.passes += 1
        self._seen_at[rows] = self.passes
        if known := self._samples.setdefault(rows, deque(maxlen=_SAMPLES)):
            surprise = ms / (self._level * sum(known) / len(known))
            self._level *= min(max(surprise, 0.7), 1.4) ** 0.25
        if self.passes % 4 == 0 or (not known and len(self._samples) < 64):
            self._curves = None
        known.append(ms / self._level)

    def has_seen(self, rows: int, within: int) -> bool:
        """A pass of about this size, among the last few."""
        sizes = range(min(rows, MAX_ROWS // 2) * 4 // 5, rows * 5 // 4 + 1)
        return any(self._seen_at.get(s, -within) > self.passes - within for s in (rows, *sizes))

    def ms(self, rows: np.ndarray | int, at_best: bool = False) -> np.ndarray:
        """`at_best` is for exploring: a size that looked dear would never be tried."""
        likely, lowest = self._curves = self._curves or self._fit()
        curve, within = lowest if at_best else likely, np.minimum(rows, MAX_ROWS)
        return np.asarray(self._level * curve[within] * (rows / within))

    @property
    def prefill_row_ms(self) -> float:
        """A row's share of the largest pass seen. A small one had room for more."""
        return float(self.ms(largest := max(self._samples))) / max(largest, 2 * _FEW_ROWS)

    def at_most(self, rows: int, more: np.ndarray) -> np.ndarray:
        """What `more` rows add. Past the largest size seen, each may cost as much as the mean."""
        base = self.ms(rows)
        unseen_row_ms = base / max(rows, _FEW_ROWS) if rows >= max(self._samples) else 0
        return np.asarray(np.maximum(self.ms(rows + more) - base, more * unseen_row_ms))

    def _fit(self) -> tuple[np.ndarray, np.ndarray]:
        """The likely curve, which is level below the smallest size seen, and the lowest."""
        for rows in [r for r, at in self._seen_at.items() if self.passes - at > _FORGET_AFTER]:
            del self._samples[rows], self._seen_at[rows]
        known = [(r, min(ms), _DOUBT / len(ms) ** 2) for r, ms in sorted(self._samples.items())]
        sizes, times, doubts = np.array(known).T
        lowest = _bound_under(sizes, _rising(times * (1 - doubts)))
        return np.maximum(lowest, _line_through(sizes, _rising(times))), lowest


def _rising(times: np.ndarray) -> np.ndarray:
    """Fewer rows never take longer."""
    return np.minimum.accumulate(times[::-1])[::-1]


def _line_through(sizes: np.ndarray, times: np.ndarray) -> np.ndarray:
    slope = (times[-1] - times[0]) / max(1, sizes[-1] - sizes[0])
    line: np.ndarray = np.interp(_ROWS, sizes, times) + slope * np.maximum(0, _ROWS - sizes[-1])
    return line


def _bound_under(sizes: np.ndarray, times: np.ndarray) -> np.ndarray:
    below, above = np.searchsorted(sizes, _ROWS, side="right") - 1, np.searchsorted(sizes, _ROWS)
    no_faster_than_fewer = np.append(times, 0)[below]
    # Past the largest size seen, hope that as many rows again are free.
    per_row = np.append(times / sizes, times[-1] / sizes[-1] / 2)
    # Costs may rise in steps, so a size just above a known one may be on the same step.
    is_near = (above != below) & (np.append(sizes, -1)[below] * 1.2 + 1 >= _ROWS)
    bound = np.maximum(no_faster_than_fewer, per_row[above] * _ROWS * ~is_near)
    return np.maximum.accumulate(bound)  # a dip from rounding would be a negative price
