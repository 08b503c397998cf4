"""How speculation has lately fared at one load, and whether a request may bet on it now."""

_MEMORY = 0.98  # per round
_PRIOR_ROUNDS = 3.0
_EXPECTED_TOKENS = 128  # still to come, when weighing the cost of the draft reading a prompt
_BATCH_MARGIN = 1.1  # speculation puts a batch out of step, which no round's own times show
_EXPLORING = 0.01  # share of plain decoding's time that may be lost to trying speculation again


class Odds:
    """While speculation loses, requests try it singly, on a credit that plain rounds earn.

    While it wins, their number may double each round, as in TCP's slow start. So a burst does not
    have the draft read every prompt on a hope.
    """

    def __init__(self, load: int, hoped_speedup: float, draft_ms: float) -> None:
        # Decaying sums over speculative rounds. Time counts in plain rounds.
        self._tokens, self._time, self._rounds = 4 * hoped_speedup, 4.0, _PRIOR_ROUNDS
        self._draft_ms = draft_ms  # the latest wait for a proposal
        self._break_even = 1.0 if load == 1 else _BATCH_MARGIN
        self._openings = 1.0  # for requests whose text the draft has yet to read
        self._credit_ms = 0.0

    @property
    def speedup(self) -> float:
        return self._tokens / self._time

    def admit(self, token_ms: float, remaining: int, catch_up_ms: float, is_new: bool) -> bool:
        """`token_ms` is one request's share of a plain round. All wait for `catch_up_ms`."""
        if is_new and self._openings < 1:
            return False
        saved_ms = (1 - 1 / self.speedup) * token_ms * min(remaining, _EXPECTED_TOKENS)
        if not self._wins or saved_ms <= catch_up_ms:
            left_ms = self._credit_ms - catch_up_ms - self._draft_ms
            if left_ms <= 0:
                return False
            self._credit_ms = min(left_ms, 2 * token_ms)  # long savings must not buy a crowd
        self._openings -= is_new
        return True

    def add_plain(self, load: int, plain_ms: float) -> None:
        self._credit_ms += _EXPLORING * plain_ms / load
        if self._openings < 1:  # a round that was cancelled never gives its opening back
            self._openings += 1 / load
        if self._rounds > _PRIOR_ROUNDS:  # so that a few trials can outweigh an old loss
            self._fade(_MEMORY ** (1 / load))

    def add_speculation(
        self, load: int, plain_ms: float, tokens: int, draft_ms: float, verify_ms: float
    ) -> None:
        """`verify_ms` is as if each request had sent as many nodes as this one."""
        if not self._wins:
            self._credit_ms += (tokens * plain_ms - verify_ms) / load
        draft_ms = max(draft_ms, self._draft_ms * (1 - 1 / load))  # a batch waits for its slowest
        usual_ms = plain_ms * self._time / self._rounds
        self._draft_ms = min(draft_ms, 3 * usual_ms)  # one stall must not turn speculation off
        self._fade(_MEMORY)
        self._tokens += tokens
        self._time += (self._draft_ms + verify_ms) / plain_ms
        self._rounds += 1
        self._openings = self._openings + 1 if self._wins else 1

    @property
    def _wins(self) -> bool:
        return self.speedup > self._break_even

    def _fade(self, factor: float) -> None:
        self._tokens *= factor
        self._time *= factor
        self._rounds *= factor
