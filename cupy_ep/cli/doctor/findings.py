"""What one rank finds out about its software, its GPU and its peers."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...errors import Error
from ...group import Group
from ...plan.constants import linked_kernels
from ...plan.nodes import Nodes, largest_node_size
from ...runtime import compiler
from ...runtime.devices import OLDEST_ARCHITECTURE, count_gpus, gpu_at
from ...runtime.libraries import checked, cupy, driver, nvjitlink, nvrtc, nvshmem, pathfinder

OK, WARNING, FAILED = "ok", "warning", "FAILED"
_REINSTALL = "install cupy_ep[cu13], or cupy_ep[cu12] for a CUDA 12 driver, in a fresh environment"


class Finding(NamedTuple):
    subject: str
    fact: str
    verdict: str = OK
    remedy: str = ""


def of_software() -> list[Finding]:
    checks: list[tuple[str, Callable[[], str], str]] = [
        ("driver", _driver, "install NVIDIA's driver; in a container, pass it the GPUs"),
        ("GPU", _gpus, "check nvidia-smi and CUDA_VISIBLE_DEVICES; an A100 or newer is needed"),
        ("NVRTC", _nvrtc, _REINSTALL),
        ("nvJitLink", _nvjitlink, _REINSTALL),
        ("NVSHMEM", _nvshmem, f"{_REINSTALL}, with no other NVSHMEM on LD_LIBRARY_PATH"),
        ("device link", _link, _REINSTALL),
    ]
    findings = []
    for subject, check, remedy in checks:
        try:
            findings.append(Finding(subject, check()))
        except Exception as error:  # A library that is missing or broken can raise anything.
            findings.append(Finding(subject, str(error), FAILED, remedy))
    return findings


def of_group(group: Group) -> list[Finding]:
    """Collective."""
    mapped = group._open_heap().mapped
    peers = ", ".join(str(peer) for peer, is_mapped in enumerate(mapped[group.rank]) if is_mapped)
    size = largest_node_size(mapped)
    mapping = Finding("mapped ranks", f"{peers}, in nodes of {size}")
    if sum(mapped[group.rank]) > size:
        remedy = "place consecutive ranks on each host, and equally many on all but the last"
        mapping = mapping._replace(verdict=WARNING, remedy=remedy)

    has_mps = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MPS_ENABLED
    is_on = checked(driver.cuDeviceGetAttribute(has_mps, group._gpu.index))
    sharing = Finding(
        "MPS", f"{'on' if is_on else 'off'}, with {group._sharers} rank(s) on the GPU"
    )
    if group._sharers > 1 and not is_on:
        remedy = (
            "give each rank a GPU, or start nvidia-cuda-mps-control -d: turns cost milliseconds"
        )
        sharing = sharing._replace(verdict=WARNING, remedy=remedy)
    return [mapping, sharing]


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _driver_version() -> tuple[int, int]:
    major, minor = divmod(cupy.cuda.runtime.driverGetVersion(), 1000)
    return major, minor // 10


def _driver() -> str:
    if not any(version := _driver_version()):
        raise Error("there is none")
    return f"for CUDA {_dotted(version)}"


def _gpus() -> str:
    gpus = [gpu_at(index) for index in range(count_gpus())]
    names = dict.fromkeys(f"{gpu.name} (sm_{gpu.architecture})" for gpu in gpus)
    return f"{len(gpus)} x {', '.join(names)}"


def _nvrtc() -> str:
    version, (newest, _) = checked(nvrtc.nvrtcVersion()), _driver_version()
    if 0 < newest < version[0]:
        raise Error(f"{_dotted(version)} is too new for a CUDA {newest} driver")
    return _dotted(version)


def _nvjitlink() -> str:
    version, compiles = tuple(nvjitlink.version()), checked(nvrtc.nvrtcVersion())
    if version < compiles:
        raise Error(f"{_dotted(version)} is older than NVRTC {_dotted(compiles)}")
    return _dotted(version)


def _nvshmem() -> str:
    pathfinder.load_nvidia_dynamic_lib("nvshmem_host")
    parts = [ctypes.c_int() for _ in range(3)]
    nvshmem.vendor_get_version_info(*map(ctypes.addressof, parts))
    loaded = _dotted(tuple(part.value for part in parts))
    if (folder := pathfinder.find_nvidia_header_directory("nvshmem")) is None:
        raise Error(f"{loaded}, without its headers")
    text = "".join(path.read_text() for path in Path(folder).rglob("nvshmem_version.h"))
    headers = ".".join(re.findall(r"VENDOR_(?:MAJOR|MINOR|PATCH)_VERSION (\d+)", text))
    if headers != loaded:
        raise Error(f"the library is {loaded}, but the headers are {headers}")
    return loaded


def _link() -> str:
    compiler.cached_cubin(linked_kernels(Nodes(2, 1))[0], OLDEST_ARCHITECTURE)
    return "NVRTC, nvJitLink and NVSHMEM build a kernel together"
