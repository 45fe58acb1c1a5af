"""Finds GPUs, loads kernels onto them and launches those."""

import ctypes
import tempfile
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any, Protocol

from ..errors import Error
from ..plan.gemm import Hardware
from ..plan.kernels import Kernel, Launch
from ..plan.structs import START
from . import captures
from .compiler import cached_cubin
from .libraries import checked, cupy, driver
from .streams import RelaxedCapture, current_on
from .tensor_maps import encode_tensor_map
from .timeline import timeline_of
from .waiting import Cancelling, wait_for_device

OLDEST_ARCHITECTURE = 80


class BoundLaunch(Protocol):
    def __call__(self, stream: int, start: int, early: bool = True) -> None:
        """An `early` kernel takes its SMs while the one before it still runs."""


# From the addresses of a call's arrays.
Launcher = Callable[[Sequence[int]], BoundLaunch]


def count_gpus() -> int:
    """Raises an Error that gives the reason when there is none."""
    runtime = cupy.cuda.runtime
    try:
        return runtime.getDeviceCount()
    except RuntimeError as error:
        raise Error(f"no usable NVIDIA GPU: {error}") from None


def why_no_gpu() -> str | None:
    try:
        count_gpus()
    except Error as error:
        return str(error)
    return None


class Gpu:
    def __init__(self, index: int) -> None:
        runtime = cupy.cuda.runtime
        properties = runtime.getDeviceProperties(index)
        self.index = index
        self.name: str = properties["name"].decode()
        self.sms: int = properties["multiProcessorCount"]
        self.pci_address: str = runtime.deviceGetPCIBusId(index)
        self.architecture: int = 10 * properties["major"] + properties["minor"]
        if self.architecture < OLDEST_ARCHITECTURE:
            raise Error(
                f"cupy_ep needs sm_{OLDEST_ARCHITECTURE} or newer, "
                f"and {self.name} is sm_{self.architecture}"
            )
        self.hardware = Hardware.of(self.architecture, self.sms)
        self.timeline, self.streams = timeline_of(index), current_on(index)
        self.runtime = runtime  # Quicker to reach here than through CuPy.
        self._functions: dict[Kernel, tuple[Any, Any]] = {}
        # Set by whoever runs NVSHMEM, for the kernels that are linked with it.
        self.admit: Callable[[Kernel], None] = lambda kernel: None

        # See ptx::await_previous_kernel. Graphs can hold such launches from CUDA 12.3 on.
        self._early = []
        if self.architecture >= 90 and runtime.driverGetVersion() >= 12030:
            early = driver.CUlaunchAttribute()
            early.id = (
                driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            early.value.programmaticStreamSerializationAllowed = 1
            self._early.append(early)

    def load(self, kernel: Kernel) -> Any:
        if kernel not in self._functions:
            with tempfile.NamedTemporaryFile(prefix=kernel.name, suffix=".cubin") as file:
                file.write(cached_cubin(kernel, self.architecture))
                file.flush()
                function = cupy.RawModule(path=file.name).get_function(kernel.name)
                if kernel.shared_bytes:
                    function.max_dynamic_shared_size_bytes = kernel.shared_bytes
                # Another thread's may be in use by now, and must stay loaded.
                loaded = function, driver.CUfunction(function.kernel.ptr)
                self._functions.setdefault(kernel, loaded)
        return self._functions[kernel][1]

    def module_of(self, kernel: Kernel) -> int:
        """The CUmodule, which stays loaded."""
        return int(checked(driver.cuFuncGetModule(self.load(kernel))))

    def launch(self, launch: Launch, stream: Any) -> None:
        """One that takes no array."""
        with RelaxedCapture():
            self.launcher(launch, ())(())(stream.ptr, 0)

    def launcher(self, launch: Launch, names: Sequence[str]) -> Launcher:
        """`names` says which array's address stands where."""
        # Through the driver, because RawKernel cannot pass launch attributes.
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.kernel.threads, 1, 1
        config.sharedMemBytes = launch.kernel.shared_bytes
        always = _cluster_attributes(launch.kernel.cluster_blocks)
        config.attrs, config.numAttrs = always + self._early, len(always + self._early)
        function, bind = self.load(launch.kernel), launch.binder(names, encode_tensor_map)
        if launch.kernel.links_nvshmem:
            self.admit(launch.kernel)
        # A kernel that takes no start gets it in a spare word.
        start_word = next((word for word, one in launch.slots if one == START), -2)
        launch_kernel, last_stream, was_early = driver.cuLaunchKernelEx, 0, True

        def launch_on(words: Any, table: int, stream: int, start: int, early: bool = True) -> None:
            nonlocal last_stream, was_early
            if stream != last_stream or early != was_early:
                config.hStream, config.numAttrs = stream, len(always) + early * len(self._early)
                last_stream, was_early = stream, early
            words[start_word] = start
            if (result := launch_kernel(config, function, table, 0))[0]:
                checked(result)

        def bound_to(addresses: Sequence[int]) -> BoundLaunch:
            # The driver takes a table of pointers to the arguments, which is the last spare word.
            words = bind(addresses)
            words[-1], count = words.buffer_info()
            return partial(launch_on, words, words[-1] + 8 * (count - 1))

        return bound_to

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """To or from the host, at once: on a stream that follows nothing and is never captured."""
        with self.current(), RelaxedCapture():
            runtime = cupy.cuda.runtime
            runtime.memcpyAsync(
                target, source, nbytes, runtime.memcpyDefault, self._copy_stream.ptr
            )
            self._copy_stream.synchronize()

    def uploaded(self, values: Any) -> Any:
        """A CuPy array with those of a contiguous NumPy array. At once, like `copy`."""
        with self.current(), RelaxedCapture():
            outer = cupy.cuda.get_current_stream()
            # Another stream's pool may hand out a block that its work still uses.
            self._copy_stream.use()
            try:
                array = cupy.empty(values.shape, values.dtype)
            finally:
                outer.use()
        self.copy(array.data.ptr, values.ctypes.data, values.nbytes)
        return array

    def fill_with_zeros(self, address: int, nbytes: int) -> None:
        """At once, like `copy`."""
        with self.current(), RelaxedCapture():
            cupy.cuda.runtime.memsetAsync(address, 0, nbytes, self._copy_stream.ptr)
            self._copy_stream.synchronize()

    def read_int(self, address: int) -> int:
        value = ctypes.c_int32()
        self.copy(ctypes.addressof(value), address, ctypes.sizeof(value))
        return value.value

    @cached_property
    def _copy_stream(self) -> Any:
        return cupy.cuda.Stream(non_blocking=True)

    def current(self) -> Any:
        """A context in which this is the current GPU."""
        return cupy.cuda.Device(self.index)

    def enter(self) -> None:
        """Makes this the calling thread's GPU, with the context that NVSHMEM expects to find."""
        cupy.cuda.runtime.setDevice(self.index)
        cupy.cuda.runtime.free(0)

    def require_no_capture(self, action: str) -> None:
        """`action` names what needs the host to wait."""
        if captures.is_capturing(self.index):
            raise Error(f"{action} waits for the GPU, so it cannot be part of a capture")
        # CUDA ends every capture on a GPU that is synchronized.
        if captures.open_captures():
            raise Error(
                f"{action} waits for the GPU, so it cannot be part of a capture, nor run while "
                "another stream or thread is capturing"
            )

    def synchronize(self, action: str, cancelling: Cancelling | None = None) -> None:
        self.require_no_capture(action)
        wait_for_device(self.index, cancelling)
        self.timeline.retire()
        captures.release_dead_graphs()


def _cluster_attributes(blocks: int) -> list[Any]:
    if blocks == 1:
        return []
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = attribute.value.clusterDim
    size.x, size.y, size.z = blocks, 1, 1
    return [attribute]


gpu_at = cache(Gpu)


def current_gpu() -> Gpu:
    try:
        index = cupy.cuda.runtime.getDevice()
    except RuntimeError:
        count_gpus()
        raise
    return gpu_at(index)


def gpu_in_use() -> int | None:
    """The one on which this thread has a context. Asking makes none."""
    if why_no_gpu() or not int(checked(driver.cuCtxGetCurrent())):
        return None
    return cupy.cuda.runtime.getDevice()


def choose_gpu(local_rank: int) -> Gpu:
    """Keeps the GPU that this thread already uses, else takes the local rank's."""
    index = gpu_in_use()
    gpu = gpu_at(local_rank % count_gpus() if index is None else index)
    gpu.enter()
    return gpu
