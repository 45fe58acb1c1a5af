"""Environment variables that other libraries read."""

import atexit
import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from importlib.util import find_spec


@contextlib.contextmanager
def changed_environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """None removes a variable."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(before)


def give_cupy_a_cache() -> None:
    """CuPy cannot be imported if it cannot make its kernel cache, as under a read-only home."""
    if "CUPY_CACHE_DIR" in os.environ or not find_spec("cupy"):
        return
    if _can_make(os.path.expanduser("~/.cupy/kernel_cache")):
        return
    ours = os.environ.get("CUPY_EP_CACHE_DIR")
    if not (ours and _can_make(folder := os.path.join(ours, "cupy"))):
        folder = tempfile.mkdtemp(prefix="cupy-cache-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ["CUPY_CACHE_DIR"] = folder


def _can_make(folder: str) -> bool:
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    return os.path.isdir(folder)
