"""What the draft and target services have in common when they run a model."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch
from prometheus_client import CollectorRegistry

from specserve import v1
from specserve.engine.batcher import Batcher
from specserve.engine.cache.sequence import CachedSequence
from specserve.engine.cache.sizing import open_runner
from specserve.engine.checkpoint import Checkpoint
from specserve.engine.devices import open_device
from specserve.engine.loader import load
from specserve.engine.query import Program
from specserve.engine.settings import ModelSettings
from specserve.errors import SetupError
from specserve.protocol.decoding import Decoding
from specserve.rpc.logs import startup
from specserve.rpc.metrics import watch

T = TypeVar("T")


class ModelService:
    def __init__(
        self,
        settings: ModelSettings,
        found: Future[Checkpoint],
        as_draft: bool,
        registry: CollectorRegistry,
    ) -> None:
        self.ops = open_device(settings.device, settings.threads)
        self.loaded = load(settings, self.ops, as_draft, found)
        # From here on the kernels have the cores. torch's idle threads would spin on them.
        torch.set_num_threads(1)
        cache_bytes = None if settings.cache_gb is None else int(settings.cache_gb * 2**30)
        self.runner = open_runner(self.loaded, self.ops, cache_bytes)
        length = self.runner.context_length
        if length < (settings.max_model_len or 0):
            raise SetupError(f"the cache holds {length} tokens, which is under --max-model-len")
        self.runner.warm_up()
        self._dtype = str(self.loaded.dtype).removeprefix("torch.")
        summary = (self._dtype, self.ops.device, length, self.loaded.fingerprint)
        startup.info("loaded %s: %s on %s, context %d, version %s", settings.model, *summary)
        # A request can do without a draft, so it never queues for one's cache.
        self.batcher = Batcher(self.runner, settings.session_ttl, queues_for_cache=not as_draft)

        pool, batcher = self.runner.pool, self.batcher
        watch(registry, "sessions", "Open sessions", lambda: self.session_count)
        watch(registry, "calls_waiting", "Calls not yet answered", lambda: batcher.waiting)
        watch(registry, "cache_use", "Share of the cache in use", lambda: pool.used / pool.count)
        registry.register(batcher.busy_seconds)
        registry.register(batcher.rows)

    @property
    def session_count(self) -> int:
        return len(self.batcher.sessions.by_age)

    def close(self) -> None:
        self.batcher.stop()

    async def serve(
        self,
        context: v1.Context,
        decoding: Decoding,
        nodes: int,
        start: Callable[[CachedSequence], Program[T]],
    ) -> T:
        if decoding.constraint and not context.keep:  # here, it does not hold up a batch
            await asyncio.to_thread(self.loaded.grammars.compile, decoding.constraint)
        return await self.batcher.serve(context, nodes, start)

    async def Release(self, request: v1.ReleaseRequest, caller: bytes) -> v1.ReleaseResponse:
        await self.batcher.release(request.session_id)
        return v1.ReleaseResponse()

    async def Info(self, request: v1.ModelInfoRequest, caller: bytes) -> v1.ModelInfoResponse:
        loaded, pool = self.loaded, self.runner.pool
        return v1.ModelInfoResponse(
            model=loaded.name,
            fingerprint=loaded.fingerprint,
            vocab_size=loaded.vocab_size,
            context_length=self.runner.context_length,
            eos_token_ids=loaded.eos_tokens,
            tokenizer=loaded.tokenizer if request.include_tokenizer else None,
            device=str(self.ops.device),
            dtype=self._dtype,
            sessions=self.session_count,
            cache_tokens_used=pool.used * pool.page_size,
            cache_tokens=pool.count * pool.page_size,
            hardware_id=self.ops.hardware_id,
            default_sampling=loaded.default_sampling,
        )
