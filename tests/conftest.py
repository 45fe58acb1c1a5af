import fcntl
import os
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

from cupy_ep.runtime.devices import why_no_gpu
from cupy_ep.runtime.settings import NO_IDLE_PROXY
from tests.simulator.toolchain import workshop

_quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=25, **_quiet)
settings.register_profile("long", max_examples=1000, print_blob=True, **_quiet)
settings.load_profile("quick")

pytest.register_assert_rewrite("tests.compare")

needs_nvrtc = pytest.mark.skipif(
    find_spec("cupy") is None, reason="needs the [cu13] or [cu12] extra, which brings NVRTC"
)


# Many a GPU test starts up to eight processes.
_MOST_GPU_WORKERS = 10


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """The whole suite, or all that `-m` selects, runs on every core."""
    option = config.option
    workshop()  # Before any worker starts.
    if hasattr(config, "workerinput"):
        option.loadgroup = True  # A worker sees the command line, and not what is chosen below.
    elif getattr(option, "numprocesses", 0) is None and not (option.usepdb or option.file_or_dir):
        workers = min(_MOST_GPU_WORKERS, len(os.sched_getaffinity(0)))
        option.numprocesses, option.dist = (
            ("auto", "worksteal") if why_no_gpu() else (workers, "loadgroup")
        )
    return (yield)


def pytest_collection_modifyitems(items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if on_gpu and (reason := why_no_gpu()):
        for item in on_gpu:
            item.add_marker(pytest.mark.skip(reason=reason))
    for late in ("starts_jax", "whole_gpu"):
        items.sort(key=lambda item: item.get_closest_marker(late) is not None)


@pytest.fixture(autouse=True)
def _turn_on_the_gpu(request):
    """Tests share the GPU, except with one that is marked `whole_gpu`."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    with open(__file__) as lock, pytest.MonkeyPatch.context() as patch:
        is_alone = request.node.get_closest_marker("whole_gpu")
        fcntl.flock(lock, fcntl.LOCK_EX if is_alone else fcntl.LOCK_SH)
        # The processes that tests start side by side have few cores to spin on.
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv(NO_IDLE_PROXY, "1")
        yield
