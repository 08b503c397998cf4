"""Estimates of times that are measured again and again."""


def follow(estimate: float, seen: float) -> float:
    """A moving average, which one stall does not throw. It is 0 until something has been seen."""
    if not estimate or seen < estimate / 2:
        return seen
    return estimate + 0.2 * (min(seen, 2 * estimate + 0.1) - estimate)
