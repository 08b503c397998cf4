"""The product of a run of staged rows with a dense panel, in each format."""

from typing import Any

from specserve.engine.kernels.cpu import compact, tile
from specserve.engine.kernels.cpu.intrinsics import inline, kernel
from specserve.engine.kernels.cpu.machine import (
    CACHE_LINE,
    COMPACTS_FEW_ROWS,
    HAS_BF16_DOT,
    HAS_BYTE_LOOKUP,
    PANEL,
    STREAM_LEAD,
    STREAMS,
)
from specserve.engine.kernels.cpu.tile import BLOCK_STEPS

STAGED_ROW = BLOCK_STEPS * 4 + CACHE_LINE  # bytes; the gap keeps rows in different cache sets
SCRATCH_BYTES = BLOCK_STEPS * PANEL * 2  # after the sums
_TURN_STEPS = 16  # with more at a time, memory no longer serves the panels side by side


def _product(form: tile.Float32) -> Any:
    multiply, step_bytes = tile.tile_product(form), form.step_bytes
    header_bytes, run = form.header_bytes, form.run
    # Where a run's weights would crowd out a whole tile's sums, it is decoded once for all tiles.
    in_tiles = tile.tile_product(tile.BFloat16()) if run > 1 else multiply

    @inline
    def locate(a: Any, panel: int, step: int) -> tuple[int, int]:
        """The header of its block, and its weights."""
        block, within = step // BLOCK_STEPS, step % BLOCK_STEPS
        header = a.panels + (panel * a.steps + step - within) // run * step_bytes
        header += (panel * ((a.steps + BLOCK_STEPS - 1) // BLOCK_STEPS) + block) * header_bytes
        return header, header + header_bytes + within // run * step_bytes

    @kernel
    def side_by_side(a: Any, panel: int, gap: int, first: int, count: int, sums: int) -> None:
        """STREAMS panels take turns. The rows fit one tile."""
        for done in range(0, a.steps, _TURN_STEPS):
            steps, block = min(_TURN_STEPS, a.steps - done) // run, done // BLOCK_STEPS
            x = a.staged + (block * a.rows + first) * STAGED_ROW + done % BLOCK_STEPS * 4
            for stream in range(STREAMS):
                header, weights = locate(a, panel + stream * gap, done)
                out, ahead = sums + stream * count * PANEL * 4, weights + STREAM_LEAD
                multiply(
                    count, steps, x, STAGED_ROW, weights, out, PANEL * 4, ahead, step_bytes, header
                )

    @kernel
    def product(a: Any, panel: int, gap: int, first: int, count: int, sums: int) -> None:
        if STREAMS > 1 and gap:
            side_by_side(a, panel, gap, first, count, sums)
            return
        size = tile.tile_size(count)
        tiles = (count + size - 1) // size
        share = (step_bytes // run + tiles - 1) // tiles  # each tile prefetches its part of a block
        lead = 4096 + 640 * count if tiles == 1 else BLOCK_STEPS // run * step_bytes  # measured
        for block, done in enumerate(range(0, a.steps, BLOCK_STEPS)):
            steps, (header, weights) = min(BLOCK_STEPS, a.steps - done), locate(a, panel, done)
            ahead = weights + lead
            if run > 1:
                compact.expand(steps // run, weights, header, sums + count * PANEL * 4)
                weights = sums + count * PANEL * 4
            for row in range(0, count, size):
                x = a.staged + (block * a.rows + first + row) * STAGED_ROW
                out, rows = sums + row * PANEL * 4, min(size, count - row)
                in_tiles(rows, steps, x, STAGED_ROW, weights, out, PANEL * 4, ahead, share, header)
                ahead += steps * share

    return product


float32 = _product(tile.Float32())
float16 = _product(tile.Float16())
bfloat16 = _product(tile.BFloat16Pairs() if HAS_BF16_DOT else tile.BFloat16())
compacted = _product(compact.Compact()) if HAS_BYTE_LOOKUP or COMPACTS_FEW_ROWS else bfloat16
