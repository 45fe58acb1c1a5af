"""Bounds calls that wait for other processes and that nothing can interrupt."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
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


def in_background(step: Callable[[], Any], device: int | None = None) -> Future[Any]:
    """On a thread that does not keep the process from ending, with `device` as its GPU."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            with contextlib.ExitStack() as stack:
                if device is not None:
                    cupy.cuda.runtime.setDevice(device)
                    stack.enter_context(RelaxedCapture())
                outcome.set_result(step())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def ends_within(outcome: Future[Any], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not outcome.done() and (left := deadline - time.monotonic()) > 0:
        wait([outcome], min(left, _STEP_SECONDS))
    return outcome.done()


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
