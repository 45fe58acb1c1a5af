"""CuPy's pool, in which a block that is freed is at once overwritten, in its own stream's order."""

import ctypes
from collections import defaultdict

import numpy as np

from ..machine import garbage
from . import tasks
from .streams import current_stream, own, require_safe

GPU_BYTES = 4 << 30
_ALIGNMENT = 512


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self._owner, self.device_id = ptr, size, owner, device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def memset_async(self, value, nbytes):
        fill(self.ptr, value, nbytes, current_stream().queue)


def bytes_at(address, nbytes):
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))


def fill(address, value, nbytes, queue):
    queue.enqueue(lambda: bytes_at(address, nbytes).fill(value))


class _PooledMemory(UnownedMemory):
    def __del__(self):
        self._owner()


class Pool:
    def __init__(self):
        self._gpus, self._blocks = tasks.gpus, []
        self._free = defaultdict(list)  # By stream and size: addresses, with the overwriting task.
        self._used = self._total = self._limit = 0

    def malloc(self, nbytes):
        size, queue = -(-nbytes // _ALIGNMENT) * _ALIGNMENT, current_stream().queue
        if not size:
            return MemoryPointer(UnownedMemory(0, 0, None, queue.device), 0)
        with self._gpus.lock:
            address = self._reuse(queue, size) or self._grow(size)
            self._used += size
        release = lambda: self._release(queue, address, size)  # noqa: E731
        return MemoryPointer(_PooledMemory(address, size, release, queue.device), 0)

    def _reuse(self, queue, size):
        if not self._free[queue, size]:
            return None
        address, overwrite = self._free[queue, size].pop()
        if overwrite in self._gpus.urgent:
            self._gpus.urgent.remove(overwrite)
        return address

    def _grow(self, size):
        require_safe("an allocation")
        if self._total + size > (self._limit or GPU_BYTES):
            raise MemoryError(f"out of memory allocating {size} bytes")
        self._blocks.append(block := garbage(size + _ALIGNMENT))
        self._total += size
        return block.ctypes.data + -block.ctypes.data % _ALIGNMENT

    def _release(self, queue, address, size):
        # As its next owner might. In a capture that would be a replay, so there it is left out.
        overwrite = tasks.Task(lambda: bytes_at(address, size).fill(0x7B), queue.last)
        if not queue.capture and self._gpus is tasks.gpus:
            overwrite.after += queue.implied(fails_captures=False)
            self._gpus.urgent.append(overwrite)
        self._free[queue, size].append((address, overwrite))
        self._used -= size

    def used_bytes(self):
        return self._used

    def total_bytes(self):
        return self._total

    def set_limit(self, size):
        self._limit = size

    def free_all_blocks(self):
        """Addresses stay valid, so that a stale one gives a wrong result and no crash."""
        self._free.clear()
        self._total = self._used


def free_bytes():
    return GPU_BYTES - tasks.gpus.pool.total_bytes() - tasks.gpus.nvshmem.nbytes


def allocator():
    return own("allocator") or tasks.gpus.pool.malloc
