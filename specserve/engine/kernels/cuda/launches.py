"""The ops that are Triton kernels: their grids and constants."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from specserve.engine.kernels.cuda import attention, experts, recurrence, rowwise, sampling, sizes
from specserve.engine.kernels.cuda.cache import CudaCache
from specserve.engine.kernels.ops import Filters, Ranking
from specserve.engine.kernels.specs import Activation, Attention, Groups, Recurrence
from specserve.engine.kernels.step import Step

_HEAVY_TOKENS = 16384  # of a row, that top-k and top-p can set aside to search
_COLUMNS = 1024  # of a row, that one program takes


class Launches:
    page_size = 64
    block_rows = 16

    def __init__(self, max_rows: int) -> None:
        self.max_rows = max_rows
        self._scratches: dict[tuple[str, torch.device, int], Tensor] = {}

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, out: Tensor, add: bool = False
    ) -> None:
        rows, width = x.shape
        fixed = {"ADD": add, "WIDTH": width, "PADDED": next_power_of_2(width)}
        warps = 8 if width > 256 else 1
        self.launch(rowwise.rms_norm, (rows,), x, weight, out, eps, **fixed, num_warps=warps)

    def gated(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        rows, width = out.shape
        fixed = {name.upper(): value for name, value in activation._asdict().items()}
        given = (gate, up, out, gate.stride(0), up.stride(0))
        grid = (rows, cdiv(width, _COLUMNS))
        self.launch(rowwise.gated, grid, *given, **fixed, WIDTH=width, BLOCK=_COLUMNS)

    def choose(
        self,
        scores: Tensor,
        normalises: bool,
        scales: Tensor | None,
        chosen: Tensor,
        weights: Tensor,
    ) -> None:
        rows, count = scores.shape
        fixed = {"EXPERTS": count, "PADDED": next_power_of_2(count), "CHOICES": chosen.shape[1]}
        given = (scores, scales, chosen, weights)
        self.launch(experts.choose, (rows,), *given, **fixed, NORMALISES=normalises, num_warps=1)

    def group(self, chosen: Tensor, step: Step, out: Groups) -> None:
        fixed = {"EXPERTS": len(out.starts) - 1, "CHOICES": chosen.shape[1], "BLOCK": 512}
        given = (chosen, step.rows, *out, chosen.numel())
        self.launch(experts.group, (len(out.starts),), *given, **fixed)

    def mix(
        self, x: Tensor, places: Tensor | None, weights: Tensor, out: Tensor, add: bool
    ) -> None:
        rows, width = out.shape
        fixed = {"ADD": add, "CHOICES": weights.shape[1], "WIDTH": width, "BLOCK": _COLUMNS}
        self.launch(experts.mix, (rows, cdiv(width, _COLUMNS)), x, places, weights, out, **fixed)

    def recur(
        self, x: Tensor, spec: Recurrence, states: Tensor, log: Tensor, step: Step, out: Tensor
    ) -> None:
        self.launch(
            recurrence.recur,
            (len(step.blocks), spec.heads),
            *(x, spec.taps, spec.decays, step.walks, step.pages, states, log, out),
            *(x.stride(0), states.stride(0), log.stride(1), log.stride(0)),
            KEY_HEADS=spec.key_heads,
            HEADS=spec.heads,
            KEY=spec.key_dim,
            VALUE=spec.value_dim,
            PADDED_KEY=next_power_of_2(spec.key_dim),
            PADDED_VALUE=next_power_of_2(spec.value_dim),
            num_warps=8,
        )

    def attention(
        self, qkv: Tensor, spec: Attention, cache: CudaCache, step: Step, out: Tensor
    ) -> None:
        rows, (keys, values) = len(qkv), cache.layers[spec.layer]
        padded = max(16, next_power_of_2(spec.head_dim))
        fixed = {"HEADS": spec.heads, "DIM": spec.head_dim, "PADDED": padded}
        self.launch(
            rowwise.rotate_and_store,
            (rows, spec.heads + spec.kv_heads * (not spec.is_shared)),
            *(qkv, step.rows, spec.rotary, spec.head_norms, keys, values, spec.eps, qkv.stride(0)),
            **fixed,
            KV_HEADS=spec.kv_heads,
            ROTATED=spec.head_dim if spec.rotary is None else spec.rotary.shape[1],
            NORMS=0 if spec.head_norms is None else len(spec.head_norms),
            num_warps=1,
        )
        if not spec.heads:
            return

        splits, parts = sizes.splits(rows), sizes.most_parts(self.max_rows) * spec.heads
        sums = self._scratch("sums", qkv, parts * spec.head_dim)
        stats = self._scratch("stats", qkv, parts * 2)
        block_queries = self.block_rows * spec.heads // spec.kv_heads
        queries, run = sizes.tiles(block_queries, padded, qkv.itemsize)
        self.launch(
            attention.attend,
            (len(step.blocks), cdiv(block_queries, queries) * spec.kv_heads, splits),
            *(qkv, keys, values, step.rows, step.blocks, step.pages),
            *(spec.slopes, sums, stats, spec.scale, qkv.stride(0)),
            **fixed,
            KV_HEADS=spec.kv_heads,
            WINDOW=spec.window,
            SOFT_CAP=spec.soft_cap,
            SKIPS_BLANKS=spec.skips_blanks,
            LOOKS_AHEAD=spec.looks_ahead,
            PAGE=self.page_size,
            KEYS=run,
            QUERIES=queries,
            SPLITS=splits,
            num_stages=2,
        )
        partial = (sums, stats, step.rows, spec.sinks, out)
        self.launch(attention.combine, (rows, spec.heads), *partial, **fixed, SPLITS=splits)

    def mask(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        width = logits.shape[1]
        arguments = (logits, rows, bits, logits.stride(0), width, bits.shape[1])
        self.launch(rowwise.mask, (len(rows), cdiv(width, 2048)), *arguments, BLOCK=2048)

    def rank(self, logits: Tensor, filters: Filters, out: Ranking) -> None:
        (rows, width), count, chunk = logits.shape, out.tokens.shape[1], 2048
        chunks, settings, stride = cdiv(width, chunk), filters.settings, logits.stride(0)
        room = min(next_power_of_2(width), _HEAVY_TOKENS)
        heavy = self._scratch("heavy", logits, self.max_rows * room)
        best = self._scratch("best", logits, self.max_rows * chunks * count, torch.int64)
        totals = self._scratch("totals", logits, self.max_rows * chunks)
        self.launch(
            sampling.find_floors,
            (rows,),
            *(logits, settings, out.normalisers, heavy, stride, width),
            ROOM=room,
            BLOCK=min(room, 8192),
            num_warps=16,
        )
        self.launch(
            sampling.rank_chunks,
            (rows, chunks),
            *(logits, settings, filters.keys, out.normalisers, best, totals, stride, width),
            COUNT=count,
            CHUNK=chunk,
        )
        self.launch(
            sampling.merge_chunks,
            (rows,),
            *(logits, settings, best, totals, *out, stride, chunks),
            COUNT=count,
            PADDED=next_power_of_2(chunks * count),
        )

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device
            kernel[grid](*arguments, **constants, enable_fp_fusion=True)  # its default changes

    def _scratch(
        self, name: str, beside: Tensor, size: int, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Never freed, since graphs hold its address."""
        if (key := (name, beside.device, size)) not in self._scratches:
            self._scratches[key] = beside.new_empty(size, dtype=dtype)
        return self._scratches[key]
