from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

from cupy_ep.runtime.devices import why_no_gpu

_quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=25, **_quiet)
settings.register_profile("long", max_examples=1000, print_blob=True, **_quiet)
settings.load_profile("quick")

pytest.register_assert_rewrite("tests.compare")

needs_nvrtc = pytest.mark.skipif(
    find_spec("cupy") is None, reason="needs the [cu13] or [cu12] extra, which brings NVRTC"
)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """The whole suite takes every core, unless there is a GPU: some tests need that alone."""
    is_open = getattr(config.option, "numprocesses", 0) is None and not config.option.usepdb
    is_whole = not config.option.file_or_dir and not hasattr(config, "workerinput")
    if is_open and is_whole and why_no_gpu():
        config.option.numprocesses, config.option.dist = "auto", "worksteal"
    return (yield)


def pytest_collection_modifyitems(items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if on_gpu and (reason := why_no_gpu()):
        for item in on_gpu:
            item.add_marker(pytest.mark.skip(reason=reason))
