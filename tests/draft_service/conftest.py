import pytest

from orchestrator.speculation.stream import Stream


@pytest.fixture
def rounds(monkeypatch):
    """For each round of any request, its text so far and its draft tokens."""
    seen, advance = [], Stream.advance

    def note(stream, tokens):
        seen.append((list(stream.tokens), list(stream.proposal.tokens)))
        advance(stream, tokens)

    monkeypatch.setattr(Stream, "advance", note)
    return seen
