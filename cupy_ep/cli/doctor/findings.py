"""What one rank finds out about its software, its GPU and its peers."""

from collections.abc import Callable
from typing import NamedTuple

from ...errors import Error
from ...group import Group
from ...plan.builds import QUIET
from ...plan.nodes import largest_node_size
from ...runtime import compiler, linker
from ...runtime.devices import OLDEST_ARCHITECTURE, count_gpus, gpu_at, why_no_gpu
from ...runtime.libraries import checked, cupy, driver, nvjitlink, nvrtc
from ...runtime.settings import IBGDA, TRANSPORT, Place, loaded_transports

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
    mapped = group._open_heap().mapped
    return [
        of_mapping(group.rank, mapped, group._places),
        of_network(not all(mapped[group.rank]), group._places[group.rank].nic, loaded_transports()),
        _of_sharing(group),
    ]


def of_mapping(rank: int, mapped: list[list[bool]], places: list[Place]) -> Finding:
    peers, size = (
        [peer for peer, is_on in enumerate(mapped[rank]) if is_on],
        largest_node_size(mapped),
    )
    finding = Finding("mapped ranks", f"{', '.join(map(str, peers))}, in nodes of {size}")
    on_host = [peer for peer, place in enumerate(places) if place.host == places[rank].host]
    if not set(on_host) <= set(peers):
        remedy = (
            "ranks on this host meet over the network. Let every task see all GPUs (under Slurm, "
            "--gpus-per-node and not --gpus-per-task), and check nvidia-smi topo -p2p r"
        )
    elif len(peers) > size:
        remedy = "place consecutive ranks on each host, and equally many on all but the last"
    else:
        return finding
    return finding._replace(verdict=WARNING, remedy=remedy)


def of_network(is_needed: bool, nic: str | None, transports: list[str]) -> Finding:
    if not is_needed:
        return Finding("network", "not needed, since all ranks are mapped")
    finding = Finding("network", f"{' and '.join(transports)}, on {nic or 'unknown'} adapters")
    if "ibgda" in transports:
        return finding
    fact = f"{finding.fact}: a proxy thread makes the puts, and needs a core for each rank"
    if nic != "mlx5":
        return finding._replace(fact=f"{fact}. IBGDA is for mlx5 adapters only")
    remedy = (
        f"for IBGDA, leave {IBGDA} and {TRANSPORT} unset, and load nvidia-peermem or use a "
        "driver with DMA-BUF. NVSHMEM_DEBUG=INFO says why it did not start"
    )
    return Finding("network", fact, WARNING, remedy)


def _of_sharing(group: Group) -> Finding:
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
    return sharing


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
    return f"{linker.loaded_version()}, with its headers in {linker.headers()}"


def _link() -> str:
    gpus = [] if why_no_gpu() else [*map(gpu_at, range(count_gpus()))]
    architectures = sorted({gpu.architecture for gpu in gpus}) or [OLDEST_ARCHITECTURE]
    for architecture in architectures:
        compiler.cached_cubin(QUIET, architecture)
    targets = ", ".join(f"sm_{architecture}" for architecture in architectures)
    return f"NVRTC, nvJitLink and NVSHMEM build a kernel for {targets}" + ", for want of a GPU" * (
        not gpus
    )
