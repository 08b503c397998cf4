"""Turns the logits of a pass into answers. It queues work on the device, and waits only once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from specserve.engine.cache.sequence import CachedSequence
from specserve.engine.kernels.ops import Ops, Ranking
from specserve.engine.query import Answer, Query, Residual
from specserve.engine.sampling.adjustments import Adjustments, needs_adjusting, to_device
from specserve.engine.sampling.ranker import Ranker, Settings
from specserve.grammar import Grammars
from specserve.protocol import limits, noise
from specserve.protocol.noise import Stream


@dataclass
class Draw:
    """A query's answer while it is being worked out."""

    sequence: CachedSequence
    query: Query
    rankings: list[tuple[Ranking, slice]] = field(default_factory=list)  # its rows, step by step
    residuals: tuple[Tensor, ...] = ()  # p of each guess, corrections
    logprobs: tuple[Tensor, ...] = ()  # tokens, values
    error: Exception | None = None

    @property
    def nodes(self) -> range:
        """The nodes that the next step samples after. -1 is the sequence's last token."""
        end = len(self.sequence.tree)
        return range(end - (1 if self.rankings else self.query.rows), end)


class Sampler:
    def __init__(self, ops: Ops, grammars: Grammars, logits: Tensor) -> None:
        self._ops, self._grammars, self._logits = ops, grammars, logits
        self._ranker = Ranker(ops, logits)

    def sample(self, draws: Sequence[Draw]) -> None:
        """The logits hold the rows of each draw in turn."""
        logits = self._logits
        settings: list[Settings] = []
        keys: list[int] = []
        shares, raw = [], {}
        for index, draw in enumerate(draws):
            decoding, nodes = draw.query.decoding, draw.nodes
            rows = slice(len(keys), len(keys) + len(nodes))
            shares.append(rows)
            keys += self._keys(draw)
            filters = (decoding.temperature, decoding.top_k, decoding.top_p, decoding.min_p)
            settings += [filters] * len(nodes)
            if draw.query.logprobs is not None:
                raw[index] = logits[rows].log_softmax(dim=-1)
            if needs_adjusting(decoding, len(draw.sequence.tokens)):
                self._adjust(logits[rows], draw)

        ranking = self._ranker.rank(settings, keys, max(draw.query.candidates for draw in draws))
        if any(draw.query.further_steps or draw.query.guesses for draw in draws):
            ranking = Ranking(*map(torch.clone, ranking))  # the ranker will run again
        for draw, rows in zip(draws, shares, strict=True):
            draw.rankings.append((ranking, rows))
        if chains := [draw for draw in draws if draw.query.guesses]:
            self._sample_residuals(chains, keys)
        for index, logprobs in raw.items():
            self._pick_logprobs(logprobs, draws[index])

    def collect(self, draws: Sequence[Draw]) -> list[Answer]:
        wanted = [tensor for draw in draws for tensor in (*draw.residuals, *draw.logprobs)]
        wanted += [t for draw in draws for ranking, _ in draw.rankings for t in ranking[:3]]
        tensors = {id(tensor): tensor for tensor in wanted}
        host = dict(zip(tensors, self._ops.download([*tensors.values()])(), strict=True))

        answers = []
        for draw in draws:
            answer, count = Answer(), draw.query.candidates
            for ranking, rows in draw.rankings:
                answer.tokens += host[id(ranking.tokens)][rows, :count].tolist()
                answer.scores += host[id(ranking.scores)][rows, :count].tolist()
                answer.probabilities += host[id(ranking.probabilities)][rows, :count].tolist()
            if draw.residuals:
                columns = (host[id(tensor)].tolist() for tensor in draw.residuals)
                answer.residuals = [*map(Residual, *columns)]
            if draw.logprobs:
                tokens, values = (host[id(tensor)].tolist() for tensor in draw.logprobs)
                answer.logprobs = [*map(dict, map(zip, tokens, values))]
            answers.append(answer)
        return answers

    def _keys(self, draw: Draw) -> list[int]:
        decoding, stream, tree = draw.query.decoding, draw.query.stream, draw.sequence.tree
        if not decoding.temperature:
            return [0] * len(draw.nodes)
        start = len(draw.sequence.tokens)
        if stream == Stream.DRAFT:  # fresh noise each round: discarded guesses have used theirs
            start *= limits.MAX_TREE_NODES + 1
        return [noise.key(decoding.seed, start + tree.depth(node), stream) for node in draw.nodes]

    def _adjust(self, logits: Tensor, draw: Draw) -> None:
        sequence = draw.sequence
        arguments = (self._ops, self._grammars, draw.query.decoding, logits.shape[1])
        try:
            adjustments = sequence.derived(Adjustments, *arguments)
            for row, node in zip(logits, draw.nodes, strict=True):
                adjustments.apply(row, sequence.tokens, sequence.tree.path(node))
        except Exception as error:  # such as a grammar too complex: only this call fails
            draw.error = error

    def _sample_residuals(self, draws: Sequence[Draw], keys: list[int]) -> None:
        """The p/q rules' correction at each guess of a chain: a sample of max(0, p - q)."""
        guessed_p = [self._subtract_guesses(draw) for draw in draws]
        drawn = self._ranker.rank([(1, 0, 1, 0)] * len(keys), keys, 1)
        for draw, p in zip(draws, guessed_p, strict=True):
            ranking, rows = draw.rankings[0]
            rows = slice(rows.start, rows.stop - 1)
            # Nothing is left only where p = q, so that a rejection can come only from rounding.
            is_left = drawn.scores[rows, 0] > -torch.inf
            corrections = torch.where(is_left, drawn.tokens[rows, 0], ranking.tokens[rows, 0])
            draw.residuals = (p, corrections)

    def _subtract_guesses(self, draw: Draw) -> Tensor:
        """Turn the logits before each guess into log max(0, p - q). Return p of the guesses."""
        (ranking, rows), guesses = draw.rankings[0], draw.query.guesses
        rows = slice(rows.start, rows.stop - 1)
        log_p, temperature = self._logits[rows], draw.query.decoding.temperature
        if temperature:
            floor, peak, total = ranking.normalisers[rows].unsqueeze(-1).unbind(1)
            log_p.masked_fill_(log_p < floor, -torch.inf)
            log_p.sub_(peak).div_(temperature).sub_(total.log())
        else:
            log_p.fill_(-torch.inf).scatter_(1, ranking.tokens[rows, :1], 0.0)

        # Repeating a distribution's entries to a common length changes nothing below.
        support = [np.resize(q.tokens, limits.MAX_SUPPORT) for q in guesses]
        q_values = [np.resize(q.probabilities, limits.MAX_SUPPORT) for q in guesses]
        tokens = to_device(self._ops, np.array(support, np.int64))
        q = to_device(self._ops, np.array(q_values, np.float32))
        guessed = to_device(self._ops, np.array(draw.sequence.tree.tokens, np.int64))
        p_of_guesses = log_p.gather(1, guessed[:, None]).exp()[:, 0]
        log_p.scatter_(1, tokens, (log_p.gather(1, tokens).exp() - q).clamp(min=0).log())
        return p_of_guesses

    def _pick_logprobs(self, logprobs: Tensor, draw: Draw) -> None:
        """Keep the likeliest tokens of each row, and every token that a rule could emit there."""
        ranking, rows = draw.rankings[0]
        picks = ranking.tokens[rows, :1]
        count = min(draw.query.logprobs or 0, logprobs.shape[1])
        others = to_device(self._ops, np.array(draw.sequence.tree.tokens, np.int64))
        if draw.residuals:
            others = torch.cat([others, draw.residuals[1]])
        columns = [logprobs.topk(count).indices, picks, others.expand(len(picks), -1)]
        tokens = torch.cat(columns, dim=1)
        draw.logprobs = (tokens, logprobs.gather(1, tokens))
