"""Finds NVSHMEM's device library, and links a kernel against it with nvJitLink. Needs no GPU."""

from functools import cache
from pathlib import Path

from ..errors import Error
from .libraries import nvjitlink, pathfinder

_REMEDY = "several nodes need it, so install cupy_ep with the [cu13] or [cu12] extra"


@cache
def compiler_options() -> list[str]:
    """What NVRTC needs for a kernel that calls NVSHMEM."""
    options = ["-DOVER_NVSHMEM", "-rdc=true", "-default-device"]
    for package in ("nvshmem", "cudart", "cccl"):
        if (folder := pathfinder.find_nvidia_header_directory(package)) is None:
            raise Error(f"cannot find the headers of {package}: {_REMEDY}")
        options.append(f"-I{folder}")
    return options


@cache
def device_library() -> Path:
    """It has to be the same release as the host library, so it is the one beside that."""
    host = Path(pathfinder.load_nvidia_dynamic_lib("nvshmem_host").abs_path)
    library = host.resolve().with_name("libnvshmem_device.a")
    if not library.is_file():
        raise Error(f"cannot find {library}: {_REMEDY}")
    return library


def release() -> tuple[object, ...]:
    """Changes when a link would give another result."""
    library = device_library().stat()
    return str(device_library()), library.st_size, library.st_mtime_ns, nvjitlink.version()


def link(name: str, cubin: bytes, architecture: int) -> bytes:
    handle = nvjitlink.create(1, [f"-arch=sm_{architecture}"])
    try:
        nvjitlink.add_data(handle, nvjitlink.InputType.CUBIN, cubin, len(cubin), name)
        nvjitlink.add_file(handle, nvjitlink.InputType.LIBRARY, str(device_library()))
        nvjitlink.complete(handle)
        linked = bytearray(nvjitlink.get_linked_cubin_size(handle))
        nvjitlink.get_linked_cubin(handle, linked)
        return bytes(linked)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(handle))
        nvjitlink.get_error_log(handle, log)
        report = log.rstrip(b"\0").decode(errors="replace")
        raise Error(f"cannot link {name} with NVSHMEM for sm_{architecture}:\n{report}") from error
    finally:
        nvjitlink.destroy(handle)
