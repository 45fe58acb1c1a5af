"""Finds NVSHMEM's device library, and links a kernel against it with nvJitLink. Needs no GPU.

The headers and the archive have to be of the host library that is loaded, which may be another
package's and not the one that was installed with cupy_ep.
"""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ..errors import Error
from .libraries import core, nvjitlink, nvshmem_host, nvshmem_version, pathfinder

_REMEDY = "several nodes need it, so install cupy_ep with the [cu13] or [cu12] extra"


@cache
def options_for_headers() -> list[str]:
    """What NVRTC needs for a file that includes NVSHMEM's headers."""
    # A function may use no more registers than its caller, which has up to 512 threads.
    options = ["-maxrregcount=128", f"-I{headers()}"]
    for package in ("cudart", "cccl"):
        if (folder := pathfinder.find_nvidia_header_directory(package)) is None:
            raise Error(f"cannot find the headers of {package}: {_REMEDY}")
        options.append(f"-I{folder}")
    return options


def loaded_version() -> str:
    return ".".join(map(str, nvshmem_version()))


def headers() -> Path:
    beside = _host_library().parents[1] / "include"
    installed = pathfinder.find_nvidia_header_directory("nvshmem")
    found = {_version_of(Path(folder)): Path(folder) for folder in (installed, beside) if folder}
    if (loaded := loaded_version()) in found:
        return found[loaded]
    others = ", ".join(f"{version} in {folder}" for version, folder in found.items() if version)
    raise Error(
        f"NVSHMEM {loaded} is loaded, from {_host_library()}, but the headers are "
        f"{others or 'missing'}: install that release whole, or keep it from being loaded"
    )


def _version_of(folder: Path) -> str:
    text = "".join(path.read_text() for path in folder.glob("*/nvshmem_version.h"))
    return ".".join(re.findall(r"VENDOR_(?:MAJOR|MINOR|PATCH)_VERSION (\d+)", text)[:3])


def _host_library() -> Path:
    return Path(nvshmem_host()._name).resolve()


@cache
def device_library() -> Path:
    library = _host_library().with_name("libnvshmem_device.a")
    if not library.is_file():
        raise Error(f"cannot find {library}, of NVSHMEM {loaded_version()}: {_REMEDY}")
    return library


def release() -> tuple[object, ...]:
    """Changes when a link would give another result."""
    library = device_library().stat()
    return str(device_library()), library.st_size, library.st_mtime_ns, nvjitlink.version()


def target_for(architecture: int) -> int:
    """The archive has code for the first GPU of each generation, which runs on the later ones."""
    return architecture // 10 * 10


def link(name: str, cubins: Sequence[bytes], architecture: int) -> bytes:
    parts = (
        *map(core.ObjectCode.from_cubin, cubins),
        core.ObjectCode.from_library(str(device_library())),
    )
    try:
        linker = core.Linker(*parts, options=core.LinkerOptions(arch=f"sm_{architecture}"))
        return bytes(linker.link("cubin").code)
    except nvjitlink.nvJitLinkError as error:
        cause = f"{device_library()} may have no code"
        if "max regcount" in str(error):
            cause = "its puts need too many registers in builds for CUDA 12, so use [cu13]"
        raise Error(
            f"cannot link {name} with NVSHMEM {loaded_version()} for sm_{architecture}, for which "
            f"{cause}: {error}"
        ) from error
