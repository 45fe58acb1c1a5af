"""The host's waits for the GPU. Ctrl-C ends them, which it cannot do to CUDA's own."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from .libraries import cupy
from .streams import RelaxedCapture, new_event

_SPIN_SECONDS = 2e-3
_NAP_SECONDS = 1e-4
# After an interrupt: ample for kernels to notice that their waits are cancelled.
_DRAIN_SECONDS = 0.25

# A context in which no kernel waits for a peer.
Cancelling = Callable[[], contextlib.AbstractContextManager[Any]]


def poll_until(is_done: Callable[[], bool]) -> None:
    patient_from = time.monotonic() + _SPIN_SECONDS
    while not is_done():
        if time.monotonic() > patient_from:
            time.sleep(_NAP_SECONDS)


def wait_for_stream(stream: Any) -> None:
    event = new_event(stream)
    with RelaxedCapture():
        poll_until(lambda: event.done)


def wait_for_device(device: int, cancelling: Cancelling | None = None) -> None:
    """For all streams, since the replay of another framework's graph can be on any."""
    main = threading.main_thread()
    # Signals go to the main thread alone, and once that has ended no other thread may start.
    if threading.current_thread() is not main or not main.is_alive():
        cupy.cuda.Device(device).synchronize()
        return

    idle: Future[None] = Future()

    def synchronize() -> None:
        try:
            cupy.cuda.runtime.setDevice(device)
            idle.set_result(cupy.cuda.runtime.deviceSynchronize())
        except Exception as error:
            idle.set_exception(error)

    try:
        threading.Thread(target=synchronize, daemon=True).start()
        # In steps, since the signal itself may be delivered to another thread.
        while not wait([idle], _DRAIN_SECONDS).done:
            pass
    except BaseException:
        if cancelling is not None:
            with cancelling():
                wait([idle], _DRAIN_SECONDS)
        raise
    idle.result()
