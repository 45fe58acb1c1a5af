import gc

import pytest

from cupy_ep.runtime.devices import current_gpu
from cupy_ep.runtime.libraries import cupy

from .support import ClusterRanks, small_config


@pytest.fixture(autouse=True)
def _return_memory():
    yield
    gc.collect()
    current_gpu().synchronize("a test")
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture
def ranks():
    with ClusterRanks(small_config(), 2) as two:
        yield two


@pytest.fixture
def alone():
    with ClusterRanks(small_config(), 1) as one:
        yield one.buffers[0]
