"""A proposer for vLLM that asks a specserve draft service. docs/drafts.md shows how to use it."""

import itertools
import logging
import os
import queue
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from specserve import v1

log = logging.getLogger("vllm.specserve")  # under vLLM's logger, which has the handler
_WAIT_SECONDS = 2.0  # for a draft that hangs
_RETRY_SECONDS = 0.5  # between attempts to connect
_ROW_PRICE = 0.25  # tokens that one more verified row is taken to cost
_MOST_GAMMA, _MOST_NODES, _MOST_TOKENS = 32, 4096, 2**21  # that the service takes in a batch


@dataclass(eq=False)
class _Session:
    number: int
    tokens: np.ndarray  # that the draft has
    is_refused: bool = False  # as when it has outgrown the draft's context


class _Connection:
    """A stream of batches, whose sessions end with it. No request waits for it to open."""

    def __init__(self, stub: Any, metadata: list[tuple[str, str]]) -> None:
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._responses: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._call = stub.ProposeBatch(iter(self._requests.get, None), metadata=metadata)
        self._requests.put(v1.ProposeBatchRequest())
        self.is_open, self.error, self.sessions = False, "", list[_Session]()
        self.started = time.monotonic()
        threading.Thread(target=self._read, daemon=True).start()

    def ask(self, request: v1.ProposeBatchRequest) -> Any:
        """None if it has failed."""
        self._requests.put(request)
        with suppress(queue.Empty):
            return self._responses.get(timeout=_WAIT_SECONDS)
        self.error, self.is_open = "it does not answer", False
        self._call.cancel()
        return None

    def _read(self) -> None:
        try:
            next(self._call, None)
            self.is_open = True
            for response in self._call:
                self._responses.put(response)
        except grpc.RpcError as error:
            self.error = self.error or error.details()
        self.error, self.is_open = self.error or "it hung up", False
        self._requests.put(None)
        self._responses.put(None)


class RemoteDraft:
    def __init__(self, vllm_config: Any) -> None:
        self._gamma = min(vllm_config.speculative_config.num_speculative_tokens, _MOST_GAMMA)
        self._context_length = vllm_config.model_config.max_model_len
        self._vocab_size = vllm_config.model_config.get_vocab_size()
        self._address = os.environ.get("SPECSERVE_DRAFT_ADDRESS", "localhost:50051")
        token = os.environ.get("SPECSERVE_SERVICE_TOKEN")
        self._metadata = [("authorization", f"Bearer {token}")] if token else []
        options = [("grpc.max_reconnect_backoff_ms", 500), ("grpc.enable_http_proxy", 0)]
        if ca := os.environ.get("SPECSERVE_SERVICE_TLS_CA"):
            credentials = grpc.ssl_channel_credentials(Path(ca).read_bytes())
            channel = grpc.secure_channel(self._address, credentials, options)
        else:
            channel = grpc.insecure_channel(self._address, options)
        self._stub, self._numbers = v1.BatchDraftStub(channel), itertools.count()
        self._connection, self._reported = _Connection(self._stub, self._metadata), ""
        self._returned = 0.0  # when the last call did

    def load_model(self, *_: Any) -> None:
        """vLLM's CPU runner calls this on every proposer."""

    def propose(
        self, sampled: list[list[int]], lengths: np.ndarray, tokens: np.ndarray, **_: Any
    ) -> list[list[int]]:
        """For each row of vLLM's batch, a chain. A row that has sampled nothing is in prefill."""
        chains: list[list[int]] = [[] for _ in sampled]
        if self._is_connected():
            texts = {row: tokens[row, : lengths[row]] for row, new in enumerate(sampled) if new}
            request, rows = self._request(texts)
            if response := self._connection.ask(request):
                for row, chain in zip(rows, self._chains(response), strict=True):
                    chains[row] = chain[: self._gamma]
        self._returned = time.monotonic()
        return chains

    def _is_connected(self) -> bool:
        if (error := self._connection.error) and error != self._reported:
            log.warning("decoding plainly, as the draft at %s failed: %s", self._address, error)
            self._reported = error
        if error and time.monotonic() > self._connection.started + _RETRY_SECONDS:
            self._connection = _Connection(self._stub, self._metadata)
        self._reported = "" if self._connection.is_open else self._reported
        return self._connection.is_open

    def _request(self, texts: dict[int, np.ndarray]) -> tuple[v1.ProposeBatchRequest, list[int]]:
        """vLLM names no request and moves them between rows, so they are known by their tokens."""
        request, rows, unclaimed = v1.ProposeBatchRequest(), list[int](), self._connection.sessions
        batch, refused, self._connection.sessions = request.batch, [], []
        for row, text in texts.items():
            if session := next((s for s in unclaimed if _begins(text, s.tokens)), None):
                unclaimed.remove(session)
                if session.is_refused:
                    refused.append(session)
                    continue
            elif len(batch.tokens) + len(text) > _MOST_TOKENS:
                continue
            else:  # vLLM does not say whose it is, so it shares nothing with any other
                session = _Session(next(self._numbers), text[:0])
                opening = batch.openings.add(entry=len(rows), cache_scope=secrets.token_bytes(16))
                opening.vocab_size, opening.is_planned = self._vocab_size, True
                opening.decoding.sampling.temperature = 0  # vLLM counts each token as certain
                opening.decoding.prompt_length = self._context_length
            batch.sessions.append(session.number)
            batch.keeps.append(keep := len(session.tokens))
            batch.counts.append(len(text) - keep)
            batch.tokens.extend(text[keep:].tolist())
            request.gammas.append(max(0, min(self._gamma, self._context_length - len(text) - 1)))
            self._connection.sessions.append(_Session(session.number, text.copy()))
            rows.append(row)
        self._connection.sessions += refused  # last, so that an entry's index finds its session
        batch.releases.extend(session.number for session in unclaimed)

        step_ms = max(1.0, (time.monotonic() - self._returned) * 1000)
        nodes = range(1, min(self._gamma * len(rows), _MOST_NODES) + 1)
        request.prices.nodes.extend(_ROW_PRICE * count for count in nodes)
        request.prices.millisecond, request.budget_ms = 2 * len(rows) / step_ms, _WAIT_SECONDS * 250
        return request, rows

    def _chains(self, response: Any) -> Iterator[list[int]]:
        """Each tree begins with its likeliest path."""
        for failure in response.outcome.failures:
            session = self._connection.sessions[failure.entry]
            session.is_refused = failure.code == grpc.StatusCode.INVALID_ARGUMENT.value[0]
            if not session.is_refused:  # it opens again, since no text begins with that
                session.tokens = session.tokens[:0]
        tokens, parents, start = response.proposals.tokens[:], response.proposals.parents[:], 0
        for size in response.proposals.sizes:
            depth = next((at for at in range(size) if parents[start + at] != at - 1), size)
            yield tokens[start : start + depth]
            start += size


def _begins(text: np.ndarray, start: np.ndarray) -> bool:
    size = len(start)
    return 0 < size <= len(text) and text[size - 1] == start[-1] and (text[:size] == start).all()
