"""Imports run one way: cli, then services, then specserve."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SERVICES = {"orchestrator", "draft_service", "target_service"}
OURS = {"specserve", "specserve_cli", "tests", "benchmarks", *SERVICES}


def imported_packages(package):
    for file in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.split(".")[0]


@pytest.mark.parametrize("package", sorted(OURS - {"tests", "benchmarks"}))
def test_imports_run_one_way(package):
    allowed = {package, "specserve"} | (SERVICES if package == "specserve_cli" else set())
    assert set(imported_packages(package)) & OURS == allowed


@pytest.mark.parametrize(
    "module", ["specserve.client", "orchestrator.main", "specserve_cli.main", "draft_service.main"]
)
def test_what_runs_no_model_loads_no_model_library(module):
    heavy = {"torch", "transformers", "numba", "psutil"}
    code = f"import sys, {module}; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
