"""Ranks with a heap and a stream each, run to their ends under one seed."""

import ctypes
import os
import re

import numpy as np

from cupy_ep.plan.plans import Description

from . import toolchain


class SimulationError(AssertionError):
    pass


class _Operation(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("rank", "blocks", "cluster_blocks", "threads")),
        ("shared_bytes", ctypes.c_int),
        ("dynamic_shared_bytes", ctypes.c_int),
        ("shared", ctypes.c_void_p),
        ("entry", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("source", ctypes.c_void_p),
        ("target", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
    )


class Stall(ctypes.Structure):
    """See threads.h."""

    _fields_ = (
        ("rank", ctypes.c_int),
        ("after_turns", ctypes.c_int),
        ("until_ns", ctypes.c_uint64),
    )


def address(array):
    return 0 if array is None else array.ctypes.data


def describe(array):
    if array is None:
        return None
    strides = None if array.flags.c_contiguous else array.strides
    return Description(array.shape, array.dtype.name, array.itemsize, strides)


def bound(make_plan, arrays, *facts):
    """The plan for these NumPy `arrays`, with their addresses in its launches."""
    arrays = {name: array for name, array in arrays.items() if array is not None}
    plan = make_plan({name: describe(array) for name, array in arrays.items()}, *facts)
    scratch = {name: garbage(*one.new[:2]) for name, one in plan.operands.items() if one.new}
    arrays |= scratch
    for launch in plan.launches:
        launch.params.scratch = scratch  # Which has to live as long as the launch.
        words = launch.binder([*arrays], encode=None)([*map(address, arrays.values())])
        ctypes.memmove(ctypes.byref(launch.params), words.tobytes(), ctypes.sizeof(launch.params))
    return plan


def garbage(shape, dtype="uint8"):
    """Memory as a GPU hands it out. As floats it is NaN, as integers far out of range."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0xFF if array.dtype.kind in "fV" else 0x7B
    return array


class Scheduler:
    """The Machine of machine.cpp. `heaps` has each rank's address and size."""

    def __init__(self, seed, heaps, clock_runs=False, stall=None):
        self._library, self._in_use = toolchain.scheduler(), [heaps]
        options = ctypes.c_bool(clock_runs), ctypes.byref(stall or Stall(-1))
        self._machine = ctypes.c_void_p(
            self._library.new_machine(ctypes.c_uint64(seed), heaps.ctypes, len(heaps), *options)
        )

    def run(self, operations, *, must_end):
        """Adds them to their ranks' streams, and runs until nothing can. Returns any failure."""
        self._in_use.append(array := (_Operation * len(operations))(*operations))
        return self._library.run_machine(self._machine, array, len(array), must_end).decode()

    def set_clock(self, nanoseconds):
        self._library.set_clock(self._machine, ctypes.c_uint64(nanoseconds))

    def is_busy(self, rank):
        return self._library.is_busy(self._machine, rank)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._library.delete_machine(self._machine)


class Machine:
    def __init__(self, num_ranks, heap_bytes, edits=()):
        self.heaps = [garbage(heap_bytes) for _ in range(num_ranks)]
        self._edits = tuple(edits)
        self._launches = []  # Each as (rank, Launch), or as (rank, (target, source)) for a copy.

    def launch(self, rank, *launches):
        self._launches += [(rank, launch) for launch in launches]

    def copy(self, rank, target, source):
        """In the rank's stream, as a kernel of the application would."""
        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        self._launches.append((rank, (target, np.ascontiguousarray(source))))

    def snapshot(self, rank, array):
        """What `array` holds at this point of the rank's stream; filled in by `run`."""
        later = np.empty_like(array)
        self.copy(rank, later, array)
        return later

    def run(self, seed, *, clock_runs=False, stall=None, name_flag=lambda offset: f"byte {offset}"):
        """With `clock_runs`, a wait that nothing can end times out and is no deadlock."""
        entries, self._launches = self._launches, []
        kernels = {entry.kernel for _, entry in entries if hasattr(entry, "kernel")}
        libraries = toolchain.load_kernels(kernels, self._edits)
        operations = [_operation(rank, entry, libraries) for rank, entry in entries]
        heaps = np.array([(address(heap), heap.nbytes) for heap in self.heaps], np.uint64)
        if toolchain.SANITIZE in os.environ:
            print(f"seed {seed}", flush=True)  # A sanitizer ends the process on the spot.
        with Scheduler(seed, heaps, clock_runs, stall) as scheduler:
            report = scheduler.run(operations, must_end=True)
        if report:

            def named(match):
                offsets = [int(match[1]) - address(heap) for heap in self.heaps]
                return name_flag(min(offset for offset in offsets if offset >= 0))

            text = re.sub(r"the flag at (\d+)", named, report)
            raise SimulationError(f"seed {seed}: {text}")


def _operation(rank, entry, libraries):
    if not hasattr(entry, "kernel"):
        target, source = entry
        return _Operation(rank, source=address(source), target=address(target), bytes=source.nbytes)
    library, kernel = libraries[entry.kernel], entry.kernel
    assert library.params_bytes() == ctypes.sizeof(entry.params), "the host misread Params"
    grid = entry.blocks, kernel.cluster_blocks, kernel.threads, kernel.shared_bytes
    return kernel_operation(rank, kernel.name, library, *grid, entry.params)


def kernel_operation(rank, name, library, blocks, cluster, threads, dynamic_shared_bytes, params):
    return _Operation(
        rank,
        blocks,
        cluster,
        threads,
        library.shared_bytes(),
        dynamic_shared_bytes,
        library.shared_start(),
        ctypes.cast(library.kernel_entry, ctypes.c_void_p),
        name.encode(),
        ctypes.addressof(params),
    )
