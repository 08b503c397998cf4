"""The kernels take another shape on each kind of processor. One with AVX2 can test them all."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from specserve.engine.kernels.cpu import machine

FEATURES = {
    "zen5": "+avx2,+avx512bw,+avx512vnni,+avx512bf16,+avx512vbmi",
    "zen3": "+avx2",
    "arm": "+dotprod",
    "any": "",
}
IS_OWN = {"zen5": machine.HAS_BYTE_LOOKUP, "zen3": not (machine.HAS_AVX512 or machine.HAS_VNNI)}
FILES = ("kernels", "quantised_kernels", "experts", "ranking", "models")
CHOSEN = "cpu or overflow or compact or many_heads or narrow or (any_history and odd)"


@pytest.mark.long
@pytest.mark.skipif(not machine.HAS_AVX2, reason="needs AVX2")
@pytest.mark.parametrize("name", [name for name in FEATURES if not IS_OWN.get(name)])
def test_the_kernels_of_other_processors(name, tmp_path):
    files = (Path(__file__).with_name(f"test_{each}.py") for each in FILES)
    command = [sys.executable, "-m", "pytest", "-ptests.support.emulation", "-k", CHOSEN, *files]
    # Numba would take them for this processor's own, so they need a cache of their own.
    environment = {"EMULATED_FEATURES": FEATURES[name], "NUMBA_CACHE_DIR": str(tmp_path)}
    environment["NUMBA_OPT"] = "1"  # compiles in half the time
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
