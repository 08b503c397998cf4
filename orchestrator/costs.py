"""Learns how long a target's pass takes, by its number of rows."""

import statistics
from collections import deque

import numpy as np

MAX_ROWS = 1024
_ROWS = np.arange(MAX_ROWS + 1)
_SAMPLES = 4  # kept for each size
_DOUBT = 0.1  # how much too high a single sample may be
_FORGET_AFTER = 600  # passes; a size that was unlucky then gets another try


class PassCosts:
    """A curve times a level. The level follows what slows all sizes, such as context length."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = {}
        self._seen_at: dict[int, int] = {}
        self._passes = 0
        self._level = 1.0
        self._curve = np.zeros(MAX_ROWS + 1)

    def observe(self, rows: int, ms: float) -> None:
        if not (0 < rows <= MAX_ROWS and ms > 0):
            return
        self._passes += 1
        is_new = rows not in self._samples
        if not is_new:
            surprise = ms / (self._level * statistics.geometric_mean(self._samples[rows]))
            self._level *= min(max(surprise, 0.7), 1.4) ** 0.25
        self._samples.setdefault(rows, deque(maxlen=_SAMPLES)).append(ms / self._level)
        self._seen_at[rows] = self._passes
        if is_new or self._passes % 4 == 0:
            self._refit()

    def passes_since(self, rows: int) -> float:
        """Passes since one of this size was seen."""
        return self._passes - self._seen_at[rows] if rows in self._seen_at else np.inf

    def estimate(self, rows: np.ndarray) -> np.ndarray:
        within = np.minimum(rows, MAX_ROWS)
        estimates: np.ndarray = self._level * self._curve[within] * (rows / within)
        return estimates

    def _refit(self) -> None:
        """A size not yet seen gets the lowest cost that it could have, so that it gets tried."""
        for rows in [r for r, at in self._seen_at.items() if self._passes - at > _FORGET_AFTER]:
            del self._samples[rows], self._seen_at[rows]
        sizes = np.array(sorted(self._samples))
        times = np.array([_hopeful(self._samples[rows]) for rows in sizes.tolist()])
        times = np.minimum.accumulate(times[::-1])[::-1]  # fewer rows never take longer

        below = np.searchsorted(sizes, _ROWS, side="right") - 1
        above = np.searchsorted(sizes, _ROWS)
        no_faster_than_fewer = np.append(times, 0)[below]
        # Past the largest size seen, hope that as many rows again are free.
        per_row = np.append(times / sizes, times[-1] / sizes[-1] / 2)
        # Costs may rise in steps, so a size just above a known one may be on the same step.
        is_near = (above != below) & (np.append(sizes, -1)[below] * 1.2 + 1 >= _ROWS)
        self._curve = np.maximum(no_faster_than_fewer, per_row[above] * _ROWS * ~is_near)


def _hopeful(samples: deque[float]) -> float:
    """Too low an estimate gets used and put right. One too high would never be tried again."""
    return min(samples) * (1 - _DOUBT / len(samples) ** 2)
