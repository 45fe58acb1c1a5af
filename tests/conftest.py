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


def pytest_collection_modifyitems(items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if on_gpu and (reason := why_no_gpu()):
        for item in on_gpu:
            item.add_marker(pytest.mark.skip(reason=reason))
