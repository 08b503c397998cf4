"""Finds what a stream of text must hold back, in case a marker is on its way."""


def start_of_overlap(text: str, marker: str) -> int:
    """Where the longest end of `text` begins that more text could turn into `marker`."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
