"""The shape of the kernels on this processor."""

from numba.core import codegen, config

# NUMBA_CPU_FEATURES gives the kernels the shape of another processor.
_FEATURES = (
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
).split(",")

HAS_AVX512 = "+avx512bw" in _FEATURES
HAS_AVX2 = "+avx2" in _FEATURES
HAS_VNNI = ("+avx512vnni" if HAS_AVX512 else "+avxvnni") in _FEATURES
HAS_SIGNED_DOT = "+dotprod" in _FEATURES  # ARM's
HAS_BF16_DOT = HAS_AVX512 and "+avx512bf16" in _FEATURES
HAS_BYTE_LOOKUP = HAS_BF16_DOT and "+avx512vbmi" in _FEATURES

# A tile of TILE_ROWS x PANEL float32 sums fills three quarters of the vector registers:
# 24 of 32 with AVX-512 and NEON, 12 of 16 with AVX2.
PANEL = 32 if HAS_AVX512 else 16
TILE_ROWS = 12 if HAS_AVX512 else 6
CACHE_LINE = 64
# Panels that a thread reads side by side. On Zen 3, four runs of memory come a fifth faster.
STREAMS = 4 if HAS_AVX2 and not HAS_AVX512 else 1
STREAM_LEAD = 1536  # bytes that prefetching keeps ahead in each; measured
# With AVX2, decoding compact weights costs more than it saves from 3 rows on.
COMPACTS_FEW_ROWS = HAS_AVX2 and not HAS_AVX512
