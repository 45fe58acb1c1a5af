import pytest

from tests.host.support import return_memory


@pytest.fixture(autouse=True)
def _return_memory():
    yield
    return_memory()
