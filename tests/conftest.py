import functools
import gc
import os

# Tests share the cores, and torch's idle threads would spin on them.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

if not torch.cuda.is_available():  # must be set before anything imports Triton
    os.environ["TRITON_INTERPRET"] = "1"

import transformers

from specserve.engine.devices import open_device
from tests.support import tiny
from tests.support.cluster import Cluster

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def pytest_collection_finish():
    gc.freeze()  # the libraries would make full collections so rare that gigabytes piled up


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton would report what is frozen as leaked


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """model(family, ...) is the folder of a tiny model: see `tiny.save_model`."""

    @functools.cache
    def build(family="llama", **options):
        return tiny.save_model(tmp_path_factory.mktemp(family), family, **options)

    return build


@pytest.fixture(scope="session")
def ops():
    return open_device("auto", threads=2)


@pytest.fixture(scope="session")
def triton_ops():
    from specserve.engine.kernels.cuda.ops import CudaOps
    from tests.support.interpreter import speed_up

    speed_up()
    return open_device("cuda:0") if torch.cuda.is_available() else CudaOps([torch.device("cpu")])


@pytest.fixture(params=["cpu", pytest.param("triton", marks=pytest.mark.triton)])
def each_ops(request):
    return (
        open_device("cpu", 2) if request.param == "cpu" else request.getfixturevalue("triton_ops")
    )


@pytest.fixture
async def cluster(monkeypatch):
    # On shared cores, a draft that compiles a kernel would be taken for one that hangs.
    monkeypatch.setattr("orchestrator.fleet.placement.PROPOSE_SECONDS", 20)
    async with Cluster() as running:
        yield running
