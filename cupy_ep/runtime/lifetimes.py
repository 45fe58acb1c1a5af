"""Keeps memory alive for as long as enqueued work, or a captured graph, can still touch it."""

import ctypes
import threading
from collections import deque
from functools import cache
from typing import Any

from .libraries import checked, driver

_BATCH = 8

_lock = threading.RLock()
_until_event: deque[tuple[Any, list[Any], Any]] = deque()  # With the stream, if it is a batch.
_by_capture: dict[int, "_GraphTenant"] = {}


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc


class _GraphTenant:
    """Objects that live as long as a graph, whoever captures it.

    CUDA calls a user object's destructor once the graph, its executables and their launches are
    all gone. It does so on a thread of its own, where running Python could deadlock, so the
    destructor is plain sem_post and the semaphore is polled.
    """

    _SEMAPHORE_BYTES = 64

    def __init__(self, graph: Any) -> None:
        self.objects: list[Any] = []
        libc = _libc()
        # Not Python's memory: the destructor may run after the interpreter has gone.
        self._semaphore = ctypes.c_void_p(libc.malloc(self._SEMAPHORE_BYTES))
        libc.sem_init(self._semaphore, 0, 0)
        post = driver.CUhostFn(ctypes.cast(libc.sem_post, ctypes.c_void_p).value)
        no_sync = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        move = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
        tenant = checked(driver.cuUserObjectCreate(self._semaphore.value, post, 1, no_sync))
        checked(driver.cuGraphRetainUserObject(graph, tenant, 1, move))

    def release_if_graph_is_gone(self) -> bool:
        if _libc().sem_trywait(self._semaphore) != 0:
            return False
        _libc().free(self._semaphore)
        return True


def kept_with_graph(capture: int, graph: Any) -> list[Any]:
    """A list whose items live as long as the graph that is being captured."""
    with _lock:
        if capture not in _by_capture:
            release_dead_graphs()
            _by_capture[capture] = _GraphTenant(graph)
        return _by_capture[capture].objects


def keep_until(event: Any, objects: list[Any]) -> None:
    with _lock:
        release_finished_calls()
        _until_event.append((event, objects, None))


def keep_in_a_batch(stream: Any, event: Any, owner: Any) -> None:
    """Asking CUDA about an event takes microseconds, so a stream's calls share the latest one."""
    with _lock:
        _, owners, theirs = _until_event[-1] if _until_event else (None, [], None)
        if theirs is stream and len(owners) < _BATCH:
            owners.append(owner)
            _until_event[-1] = event, owners, stream
        else:
            release_finished_calls()
            _until_event.append((event, [owner], stream))


def release_finished_calls() -> None:
    with _lock:
        while _until_event and _until_event[0][0].done:
            _until_event.popleft()


def release_dead_graphs() -> None:
    with _lock:
        for capture in [
            c for c, tenant in _by_capture.items() if tenant.release_if_graph_is_gone()
        ]:
            del _by_capture[capture]
