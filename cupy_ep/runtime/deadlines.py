"""Bounds calls that wait for other processes and that nothing can interrupt."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from .libraries import cupy
from .streams import RelaxedCapture

PATIENCE = "CUPY_EP_BOOTSTRAP_TIMEOUT"
DEFAULT_PATIENCE_SECONDS = 300

# A signal may be delivered to another thread, and is then handled only between two waits.
_STEP_SECONDS = 0.25


def patience() -> float:
    """The seconds for a collective step that has no Config, or that can be slow."""
    setting = os.environ.get(PATIENCE, str(DEFAULT_PATIENCE_SECONDS))
    if not setting.isdecimal() or int(setting) == 0:
        raise ValueError(f"{PATIENCE} must be a positive number of seconds, got {setting!r}")
    return int(setting)


class Background:
    """A step on a thread that does not keep the process from ending, with `device` as its GPU."""

    def __init__(self, step: Callable[[], Any], device: int | None = None) -> None:
        self._result: Any = None
        self.error: BaseException | None = None
        self._is_done = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(step, device), daemon=True)
        self._thread.start()

    def _run(self, step: Callable[[], Any], device: int | None) -> None:
        try:
            if device is not None:
                cupy.cuda.runtime.setDevice(device)
            with contextlib.nullcontext() if device is None else RelaxedCapture():
                self._result = step()
        except BaseException as error:
            self.error = error
        self._is_done.set()

    def ends_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._is_done.wait(min(max(deadline - time.monotonic(), 0), _STEP_SECONDS)):
            if time.monotonic() >= deadline:
                return False
        # A thread that is still in a C++ destructor when Python ends aborts the process.
        self._thread.join()
        return True

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self._result


@contextlib.contextmanager
def file_lock(path: str | os.PathLike[str], seconds: float) -> Iterator[None]:
    """Keeps other processes out. After `seconds`, or with no such lock, it goes on regardless."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            deadline = time.monotonic() + seconds
            while not _try_lock(descriptor) and time.monotonic() < deadline:
                time.sleep(0.02)
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
