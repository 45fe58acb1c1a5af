"""NVSHMEM's host side as release 3.4.5 behaves, between processes whose GPUs are simulated.

Each rank's heap is a sparse file that all map. There is no network, so no puts.
"""

import ctypes
import mmap
import os
import re
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from . import memory, tasks

MIB = 1 << 20
# Names the rank whose start fails after the sockets are connected.
FAILING_RANK = "CUPY_EP_TEST_FAILING_RANK"

_NOT_INITIALIZED, _IS_BOOTSTRAPPED, _IS_INITIALIZED = range(3)


def _size(text):
    number, unit = re.fullmatch(r"(\d+)(\D?)", text).groups()
    return int(number) << {"": 0, "M": 20, "G": 30}[unit]


def _end_the_process(reason):
    print(f"NVSHMEM: {reason}", flush=True)
    os._exit(255)


class Nvshmem:
    """`settings` has the environment of each start. Only the first one's counts."""

    def __init__(self):
        self.status, self.nbytes, self.settings = _NOT_INITIALIZED, 0, []
        self._id = np.zeros(128, np.uint8)

    def _listen(self, pointer):
        folder = tempfile.mkdtemp(prefix="heaps-", dir=os.environ["CUPY_EP_CACHE_DIR"]).encode()
        self._id[:] = np.frombuffer(folder.ljust(128), np.uint8)

    def _take_place(self, rank, size, *pointers):
        self._rank, self._size = rank, size

    def _start(self, flags=0, attributes=0):
        self.status = _IS_BOOTSTRAPPED
        self.settings.append(dict(os.environ))
        if os.environ.get(FAILING_RANK) == str(self._rank):
            return
        folder = Path(self._id.tobytes().strip().decode())
        with open(folder / f"new-{self._rank}", "wb") as own:
            own.truncate(2 * memory.GPU_BYTES)
        Path(own.name).rename(folder / str(self._rank))
        self._maps = []
        for rank in range(self._size):
            while not (folder / str(rank)).exists():
                time.sleep(0.01)
            with open(folder / str(rank), "r+b") as file:
                self._maps.append(mmap.mmap(file.fileno(), 0))
        self._bases = [ctypes.addressof(ctypes.c_char.from_buffer(one)) for one in self._maps]
        self._base, self._used, self._chunk_ends = self._bases[self._rank], {}, []

        options = self.settings[0]
        self._granularity = _size(options.get("NVSHMEM_CUMEM_GRANULARITY", "512M"))
        self._is_fixed = "NVSHMEM_DISABLE_CUDA_VMM" in options
        self._has_proxy = "NVSHMEM_DISABLE_LOCAL_ONLY_PROXY" not in options
        for_teams = 10 * MIB * int(options.get("NVSHMEM_MAX_TEAMS", 256))
        if self._is_fixed:
            self._grow(for_teams + _size(options.get("NVSHMEM_SYMMETRIC_SIZE", "1G")))
        self.status = _IS_INITIALIZED
        self.malloc(for_teams)

    def _grow(self, nbytes):
        nbytes += -nbytes % self._granularity
        if nbytes > memory.free_bytes():
            _end_the_process("the heap cannot grow")
        self.nbytes += nbytes
        self._chunk_ends.append(self.nbytes)

    def malloc(self, nbytes):
        if self.status != _IS_INITIALIZED:
            _end_the_process("called before its start")
        first, nbytes = 0, nbytes + -nbytes % 512
        for offset in (*sorted(self._used), self.nbytes):
            if offset - first >= nbytes:
                self._used[first] = nbytes
                return self._base + first
            first = offset + self._used.get(offset, 0)
        if self._is_fixed:
            return 0
        self._grow(nbytes)
        return self.malloc(nbytes)

    def free(self, address):
        self._spoil(address - self._base, self._used.pop(address - self._base))

    def _spoil(self, offset, nbytes):
        ctypes.memset(self._base + offset, 0x7B, min(nbytes, MIB))

    def _finalize(self):
        for offset, nbytes in self._used.items():
            self._spoil(offset, nbytes)
        self.status, self.nbytes = _NOT_INITIALIZED, 0

    def _abandon(self, code):
        if not self._has_proxy:
            os.abort()
        print("abandoned", flush=True)

    def mapping_at(self, address):
        end = next(end for end in self._chunk_ends if address - self._base < end)
        start = max((other for other in self._chunk_ends if other < end), default=0)
        return 0, self._base + start, end - start

    def retain(self, address):
        return self._is_fixed, None

    def bindings(self):
        return SimpleNamespace(
            Flags=SimpleNamespace(INIT_WITH_UNIQUEID=0),
            InitAttr=lambda: SimpleNamespace(ptr=0),
            Init_status=SimpleNamespace(
                STATUS_NOT_INITIALIZED=_NOT_INITIALIZED, STATUS_IS_INITIALIZED=_IS_INITIALIZED
            ),
            get_uniqueid=self._listen,
            hostlib_init_attr=self._start,
            init_status=lambda: self.status,
            my_pe=lambda: self._rank,
            n_pes=lambda: self._size,
            ptr=lambda address, rank: address - self._base + self._bases[rank],
            set_attr_uniqueid_args=self._take_place,
            uniqueid=lambda: SimpleNamespace(_data=self._id, ptr=0),
        )


def _tell_version(*parts):
    for part, number in zip(parts, (3, 4, 5), strict=True):
        part[0] = number


def host_library(path):
    return SimpleNamespace(
        nvshmemx_vendor_get_version_info=_tell_version,
        nvshmem_free=lambda address: tasks.gpus.nvshmem.free(address),
        nvshmem_global_exit=lambda code: tasks.gpus.nvshmem._abandon(code),
        nvshmem_malloc=lambda nbytes: tasks.gpus.nvshmem.malloc(nbytes),
        nvshmemx_hostlib_finalize=lambda: tasks.gpus.nvshmem._finalize(),
    )
