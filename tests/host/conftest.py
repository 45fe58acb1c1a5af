"""A test in this folder runs on the simulator and on the GPU, unless it is marked for one."""

import sys
import zlib
from functools import partial

import pytest

import cupy_ep as ep
from cupy_ep.plan.gemm import Hardware
from cupy_ep.runtime.devices import current_gpu
from cupy_ep.runtime.libraries import cupy
from cupy_ep.runtime.processes import run_ranks
from tests.simulator.cuda import simulated_cuda
from tests.simulator.cuda import torch as simulated_torch
from tests.simulator.cuda.tasks import DEVICES
from tests.simulator.toolchain import needs_compiler

from .support import ClusterRanks, return_memory, small_config


def pytest_generate_tests(metafunc):
    devices = {"simulator": needs_compiler, "gpu": pytest.mark.gpu}
    chosen = [name for name in devices if metafunc.definition.get_closest_marker(name)] or devices
    choices = [pytest.param(name, marks=devices[name]) for name in chosen]
    metafunc.parametrize("device", choices, indirect=True)


@pytest.fixture(autouse=True)
def device(request):
    if request.param == "gpu":
        yield "gpu"
        return_memory()
    else:
        with simulated_cuda(seed=zlib.crc32(request.node.name.encode())):
            yield "simulator"


@pytest.fixture(params=["wgmma", "mma"])
def gemm_path(request, device, monkeypatch):
    """Hopper also runs the other GPUs' path, with the least shared memory of any."""
    gpu = current_gpu()
    if request.param == "mma":
        monkeypatch.setattr(gpu, "hardware", Hardware.of(89, gpu.sms))
    elif not gpu.hardware.has_wgmma:
        pytest.skip("needs sm_90")


@pytest.fixture
def torch(device, monkeypatch):
    if device == "simulator":
        monkeypatch.setitem(sys.modules, "torch", simulated_torch)
    return pytest.importorskip("torch")


def _simulated_rank(program, arguments, link):
    with simulated_cuda(seed=link.rank):
        cupy.cuda.runtime.setDevice(link.rank % DEVICES)
        return program(ep.init(link), *arguments)


@pytest.fixture
def spawn(device):
    if device == "gpu":
        return ep.spawn
    return lambda program, size, *rest: run_ranks(partial(_simulated_rank, program, rest), size, {})


@pytest.fixture
def ranks():
    with ClusterRanks(small_config(), 2) as two:
        yield two


@pytest.fixture
def alone():
    with ClusterRanks(small_config(), 1) as one:
        yield one.buffers[0]
