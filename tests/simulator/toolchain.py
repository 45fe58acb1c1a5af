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

from cupy_ep.plan.kernels import Kernel, read_sources

HOST = Path(__file__).parent / "host"
COMPILER = shutil.which(os.environ.get("CXX", "g++"))
needs_compiler = pytest.mark.skipif(
    COMPILER is None, reason="the simulator needs a C++ compiler: g++ 12 or newer, or $CXX"
)

# The process that test_sanitizers.py starts has this set, and the sanitizer's library loaded.
SANITIZE = "CUPY_EP_TEST_SANITIZE"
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
        return own | headers | {"constants.h": self.constants_header}


@cache
def _workshop():
    folder = Path(tempfile.mkdtemp(prefix="cupy-ep-simulator-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _compile(source, library, flags):
    command = [COMPILER, *_COMMON, *flags, str(source), "-o", str(library)]
    # The compiler itself need not run under the sanitizer.
    environment = os.environ | {"LD_PRELOAD": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@cache
def scheduler():
    path = _workshop() / "machine.so"
    _compile(HOST / "machine.cpp", path, ["-O2"])
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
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
    """A kernel as a library. The product's own files go in, all but ptx.cuh."""
    files = files | {"common/ptx.cuh": (HOST / "ptx.cuh").read_text()}
    for edit, name in product(edits, files):
        if Path(name).name == edit.file:
            assert files[name].count(edit.old) == 1, f"{edit} no longer fits the source"
            files[name] = files[name].replace(edit.old, edit.new)
    files["main.cpp"] = f'#include "cuda.h"\n#include "{next(iter(files))}"\n#include "entry.h"\n'

    folder = _workshop() / hashlib.sha256(repr((files, links_nvshmem)).encode()).hexdigest()
    if not folder.exists():
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        flags = [*_KERNEL, f"-I{folder}", f"-I{HOST}", f"-DKERNEL={kernel_name}"]
        flags += ["-DOVER_NVSHMEM"] if links_nvshmem else []
        flags += _SANITIZERS if SANITIZE in os.environ else []
        _compile(folder / "main.cpp", folder / "kernel.so", flags)
    library = ctypes.CDLL(str(folder / "kernel.so"))
    library.shared_start.restype = ctypes.c_void_p
    return library
