"""Bounds a call that waits for other ranks and that nothing can interrupt."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator


def attempt(step: Callable[[], object], seconds: float) -> str | None:
    """What went wrong, if anything. A step that is late is left to run on a thread of its own."""
    outcome: list[str | None] = [f"no answer within {seconds:g} s"]

    def run() -> None:
        try:
            step()
            outcome.append(None)
        except Exception as error:
            outcome.append(str(error))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(min(seconds, threading.TIMEOUT_MAX))
    return outcome[-1]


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
