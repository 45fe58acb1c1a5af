"""The frameworks are real here. A test runs on the simulator and the GPU, unless it is marked."""

import os
from functools import partial

import pytest

import cupy_ep as ep
from cupy_ep.runtime.processes import run_ranks
from tests.host.conftest import pytest_generate_tests  # noqa: F401
from tests.host.support import return_memory
from tests.simulator.cuda.frameworks import simulated_frameworks

from .layers import config

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(autouse=True)
def device(request):
    """As PyTorch names it."""
    if request.param == "gpu":
        yield "cuda"
        return_memory()
    else:
        with simulated_frameworks():
            yield "cpu"


@pytest.fixture
def alone():
    with ep.LocalCluster(config(), 1) as cluster:
        yield cluster.buffers[0]


def _simulated_rank(program, arguments, link):
    with simulated_frameworks(seed=link.rank):
        return program(ep.init(link), *arguments)


@pytest.fixture
def spawn(device):
    if device == "cuda":
        return ep.spawn
    return lambda program, size, *rest: run_ranks(partial(_simulated_rank, program, rest), size, {})
