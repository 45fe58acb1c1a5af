"""NVSHMEM's settings, chosen for the ranks' machines. docs/nodes.md lists them."""

import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .devices import Gpu, count_gpus
from .libraries import cupy

INTERFACE = "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"
TRANSPORT = "NVSHMEM_REMOTE_TRANSPORT"
IBGDA = "NVSHMEM_IB_ENABLE_IBGDA"
NO_IDLE_PROXY = "NVSHMEM_DISABLE_LOCAL_ONLY_PROXY"
GRANULARITY = "NVSHMEM_CUMEM_GRANULARITY"

_DEVICE_CLASSES = Path("/sys/class")


class Place(NamedTuple):
    """Where a rank runs. GPUs are known by their PCI addresses."""

    host: str
    gpu: str
    peers: Sequence[str]  # The GPUs that it sees and has peer access to, with its own.
    nic: str | None

    @classmethod
    def of(cls, gpu: Gpu) -> "Place":
        runtime = cupy.cuda.runtime
        peers = [
            runtime.deviceGetPCIBusId(index)
            for index in range(count_gpus())
            if index == gpu.index or runtime.deviceCanAccessPeer(gpu.index, index)
        ]
        return cls(socket.gethostname(), gpu.pci_address, peers, find_nic())

    def shares_gpu_with(self, other: "Place") -> bool:
        return (self.host, self.gpu) == (other.host, other.gpu)


def find_nic() -> str | None:
    """The kind of this host's RDMA adapters."""
    drivers = {path.resolve().name for path in _DEVICE_CLASSES.glob("infiniband/*/device/driver")}
    # Before mlx5, which such hosts may have only to manage their NVSwitches.
    if "efa" in drivers:
        return "efa"
    if any(_DEVICE_CLASSES.glob("cxi/*")):
        return "cxi"
    return "mlx5" if "mlx5_core" in drivers else None


def choose_settings(places: Sequence[Place], users: Mapping[str, str]) -> dict[str, str]:
    """Those that the `users` environment lacks."""
    # NVSHMEM's own collectives take 2.4 GiB, and a failed multicast bind tears its heap down.
    ours = {"NVSHMEM_DISABLE_NVLS": "1", "NVSHMEM_DISABLE_NCCL": "1", "NVSHMEM_MAX_TEAMS": "7"}

    is_one_host = len({place.host for place in places}) == 1
    if interface := "lo" if is_one_host else users.get("NCCL_SOCKET_IFNAME"):
        ours[INTERFACE] = interface

    nic = places[0].nic if len({place.nic for place in places}) == 1 else None
    if is_one_host and all(other.gpu in place.peers for place in places for other in places):
        ours[TRANSPORT] = "none"
    elif nic in ("efa", "cxi"):
        ours[TRANSPORT] = "libfabric"

    transport = (ours | dict(users)).get(TRANSPORT, "ibrc").lower()
    if transport == "none" and not is_on(users, IBGDA):
        # The proxy thread would spin on a core for nothing. Small steps cost a network more keys.
        ours |= {NO_IDLE_PROXY: "1", GRANULARITY: "128M"}
    elif (transport, nic) == ("ibrc", "mlx5"):
        ours[IBGDA] = "1"
    elif transport == "libfabric" and nic == "efa":
        ours["NVSHMEM_LIBFABRIC_PROVIDER"] = "efa"
    elif transport == "libfabric" and nic == "cxi":
        ours |= {"NVSHMEM_LIBFABRIC_PROVIDER": "cxi", "NVSHMEM_DISABLE_CUDA_VMM": "1"}
    return {name: value for name, value in ours.items() if name not in users}


def is_on(settings: Mapping[str, str], name: str) -> bool:
    """As NVSHMEM reads a switch."""
    return not settings.get(name, "0").lower().startswith(("0", "n", "f"))


def bytes_in(settings: Mapping[str, str], name: str, default: int) -> int:
    """As NVSHMEM reads a size, such as 1.5G."""
    if (match := re.match(r"\s*(\d+\.?\d*)([kmgt]?)", settings.get(name, "").lower())) is None:
        return default
    return int(float(match[1]) * 1024 ** ("", "k", "m", "g", "t").index(match[2]))


def loaded_transports() -> list[str]:
    """Those that have started, since NVSHMEM unloads one that fails to."""
    maps = Path("/proc/self/maps").read_text(errors="replace")
    return sorted(set(re.findall(r"/nvshmem_transport_(\w+)\.so", maps)))
