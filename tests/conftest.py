import functools

import pytest
import transformers

from specserve.engine.devices import open_device
from tests import tiny
from tests.cluster import Cluster

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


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


@pytest.fixture
async def cluster():
    async with Cluster() as running:
        yield running
