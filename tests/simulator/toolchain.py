"""Compiles the scheduler, and kernels against the shim, with the host's C++ compiler."""

import atexit
import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pytest

from cupy_ep.plan.kernels import NVSHMEM_CALLS, Kernel, read_sources
from cupy_ep.runtime.deadlines import file_lock

HOST = Path(__file__).parent / "host"
COMPILER = shutil.which(os.environ.get("CXX", "g++"))
needs_compiler = pytest.mark.skipif(
    COMPILER is None, reason="the simulator needs a C++ compiler: g++ 12 or newer, or $CXX"
)

# The process that test_sanitizers.py starts has this set, and the sanitizer's library loaded.
SANITIZE = "CUPY_EP_TEST_SANITIZE"
_WORKSHOP = "CUPY_EP_TEST_WORKSHOP"
_COMMON = ["-std=c++20", "-shared", "-fPIC", "-fcf-protection=none", "-fno-strict-aliasing"]
_KERNEL = ["-Og", "-pipe", "-ffp-contract=off", "-fvisibility=hidden", "-fno-gnu-unique"]
# AddressSanitizer cannot follow the fibers' stacks; UBSan checks the indices of arrays on them.
_SANITIZERS = [
    "-O0",  # Compiling takes longer than running.
    "-g1",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover",
    "--param=asan-stack=0",
]


class Edit(NamedTuple):
    """Plants a fault: `old` must stand exactly once in `file`."""

    file: str
    old: str
    new: str


class KernelOfTests(Kernel):
    """One whose file is in this folder. It may include any of the product's headers."""

    @cached_property
    def files(self):
        own = {f"{self.name}.cu": (HOST.parent / f"{self.name}.cu").read_text()}
        headers = {name: text for name, text in read_sources().items() if name.endswith(".cuh")}
        return self.with_constants(own | headers)


def workshop():
    """The folder of compiled libraries, shared with the processes that this one starts."""
    if _WORKSHOP not in os.environ:
        os.environ[_WORKSHOP] = tempfile.mkdtemp(prefix="cupy-ep-simulator-")
        atexit.register(shutil.rmtree, os.environ[_WORKSHOP], ignore_errors=True)
    return Path(os.environ[_WORKSHOP])


def _library(files, main, flags):
    """The path of one built from `files`, by this process or another."""
    folder = workshop() / hashlib.sha256(repr((files, main, flags)).encode()).hexdigest()
    folder.mkdir(exist_ok=True)
    with file_lock(folder, 600):
        if not (folder / "library.so").exists():
            for name, text in files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_text(text)
            result = subprocess.run(
                [COMPILER, *_COMMON, *flags, "-I.", f"-I{HOST}", main, "-o", "library.so"],
                cwd=folder,
                env=os.environ | {"LD_PRELOAD": ""},  # The compiler needs no sanitizer.
                capture_output=True,
                text=True,
                check=False,
            )
            assert result.returncode == 0, result.stderr
    return str(folder / "library.so")


@cache
def scheduler():
    library = ctypes.CDLL(_library({}, HOST / "machine.cpp", ["-O2"]), ctypes.RTLD_GLOBAL)
    library.new_machine.restype = ctypes.c_void_p
    library.run_machine.restype = ctypes.c_char_p
    library.is_busy.restype = ctypes.c_bool
    return library


def load_kernels(kernels, edits=()):
    scheduler()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(kernels, pool.map(lambda k: _load(k, edits), kernels), strict=True))


@cache
def _load(kernel, edits):
    return load_files(kernel.name, kernel.files, edits, kernel.links_nvshmem)


def load_files(kernel_name, files, edits=(), links_nvshmem=False):
    """A kernel as a library. The product's own files go in, all but those with PTX."""
    mains = [next(iter(files))]
    if links_nvshmem:
        files, mains = NVSHMEM_CALLS.files | files, [*mains, next(iter(NVSHMEM_CALLS.files))]
    with_ptx = [name for name in files if name.startswith("arch/") and name != "arch/types.cuh"]
    files = files | dict.fromkeys(with_ptx, '#include "arch.h"\n')
    for edit, name in product(edits, files):
        if Path(name).name == edit.file:
            assert files[name].count(edit.old) == 1, f"{edit} no longer fits the source"
            files[name] = files[name].replace(edit.old, edit.new)
    files["main.cpp"] = "".join(f'#include "{name}"\n' for name in ("cuda.h", *mains, "entry.h"))

    flags = [*_KERNEL, f"-DKERNEL={kernel_name}"]
    flags += ["-DOVER_NVSHMEM"] if links_nvshmem else []
    flags += _SANITIZERS if SANITIZE in os.environ else []
    library = ctypes.CDLL(_library(files, "main.cpp", flags))
    library.shared_start.restype = ctypes.c_void_p
    return library
