"""Compiles kernels with NVRTC, which needs no GPU, and caches them on disk.

RawModule could compile the source itself, but only with a GPU present, and it always adds
-ftz=true, which would flush subnormals in sums. So RawModule is given the finished cubin.
"""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from ..errors import Error
from ..plan.kernels import NVSHMEM_CALLS, Kernel
from . import linker
from .deadlines import file_lock
from .libraries import checked, nvrtc

_DIGEST_BYTES = hashlib.sha256().digest_size
# For another process's compile, after which that process may be stopped or stuck.
_PATIENCE_SECONDS = 30


class Build(NamedTuple):
    cubin: bytes
    log: str  # With ptxas's report of registers and spills.


def _target(kernel: Kernel, architecture: int) -> str:
    if kernel.links_nvshmem:
        return f"sm_{linker.target_for(architecture)}"
    # Hopper has instructions, such as wgmma, that no later GPU has.
    return "sm_90a" if architecture == 90 else f"sm_{architecture}"


def _options(kernel: Kernel, architecture: int) -> list[str]:
    options = [
        f"-arch={_target(kernel, architecture)}",
        "-std=c++17",
        "-default-device",
        "-lineinfo",
        "--ptxas-options=-v",
    ]
    if kernel is NVSHMEM_CALLS:
        options += linker.options_for_headers()
    return options + ["-DOVER_NVSHMEM", "-rdc=true"] * kernel.links_nvshmem


def build(kernel: Kernel, architecture: int) -> Build:
    (name, source), *headers = [(k.encode(), v.encode()) for k, v in kernel.files.items()]
    names, texts = map(list, zip(*headers, strict=True))
    program = checked(nvrtc.nvrtcCreateProgram(source, name, len(headers), texts, names))
    try:
        options = [option.encode() for option in _options(kernel, architecture)]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.rstrip(b"\0").decode(errors="replace")
        if failed:
            raise Error(f"NVRTC cannot compile {kernel.name} for sm_{architecture}:\n{report}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        if kernel.links_nvshmem and kernel is not NVSHMEM_CALLS:
            cubins = bytes(cubin), cached_cubin(NVSHMEM_CALLS, architecture)
            return Build(linker.link(kernel.name, cubins, linker.target_for(architecture)), report)
        return Build(bytes(cubin), report)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_key(kernel: Kernel, architecture: int) -> str:
    tools = (
        checked(nvrtc.nvrtcVersion()),
        kernel.links_nvshmem and (linker.release(), NVSHMEM_CALLS.files),
    )
    facts = kernel.files, _options(kernel, architecture), tools
    return f"{kernel.name}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"


def cache_directory() -> Path:
    if chosen := os.environ.get("CUPY_EP_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "cupy_ep"


def cached_cubin(kernel: Kernel, architecture: int) -> bytes:
    """A cache that is damaged or read-only costs a compile, never a failure."""
    path = cache_directory() / cache_key(kernel, architecture)
    if cubin := _read_entry(path):
        return cubin
    with contextlib.ExitStack() as stack:
        # All ranks want the same kernel at once. One compiles it, and the others sleep.
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            stack.enter_context(file_lock(path, _PATIENCE_SECONDS))
        if not (cubin := _read_entry(path)):
            cubin = build(kernel, architecture).cubin
            with contextlib.suppress(OSError), path.open("r+b") as entry:
                entry.write(hashlib.sha256(cubin).digest() + cubin)
                entry.truncate()
    return cubin


def _read_entry(path: Path) -> bytes | None:
    """None also for one that is only half written."""
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        digest, cubin = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if hashlib.sha256(cubin).digest() == digest:
            return cubin
    return None
