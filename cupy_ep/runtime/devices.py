"""Finds GPUs, loads kernels onto them and launches those."""

import ctypes
import tempfile
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from ..errors import Error
from ..plan.kernels import Kernel, Launch
from . import lifetimes
from .compiler import cached_cubin
from .libraries import checked, cupy, driver

OLDEST_ARCHITECTURE = 80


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
        self._functions: dict[Kernel, tuple[Any, Any]] = {}

        # See ptx::await_previous_kernel. Graphs can hold such launches from CUDA 12.3 on.
        self._attributes = []
        if self.architecture >= 90 and runtime.driverGetVersion() >= 12030:
            early = driver.CUlaunchAttribute()
            early.id = (
                driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            early.value.programmaticStreamSerializationAllowed = 1
            self._attributes.append(early)

    def load(self, kernel: Kernel) -> Any:
        """Loading can wait for running kernels, so it is done before a call's first launch."""
        if kernel not in self._functions:
            with tempfile.NamedTemporaryFile(prefix=kernel.name, suffix=".cubin") as file:
                file.write(cached_cubin(kernel, self.architecture))
                file.flush()
                function = cupy.RawModule(path=file.name).get_function(kernel.name)
                if kernel.shared_bytes:
                    function.max_dynamic_shared_size_bytes = kernel.shared_bytes
                self._functions[kernel] = function, driver.CUfunction(function.kernel.ptr)
        return self._functions[kernel][1]

    def module_of(self, kernel: Kernel) -> int:
        """The CUmodule, which stays loaded."""
        return int(checked(driver.cuFuncGetModule(self.load(kernel))))

    def launch(self, launch: Launch, stream: Any, *, early: bool = True) -> None:
        """An `early` kernel takes its SMs while the one before it still runs."""
        self.prepare(launch, early=early)(stream)

    def prepare(self, launch: Launch, *, early: bool = True) -> Callable[[Any], None]:
        """A function that launches on a stream, with the parameters as they are then."""
        # Through the driver, because RawKernel cannot pass launch attributes.
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.kernel.threads, 1, 1
        config.sharedMemBytes = launch.kernel.shared_bytes
        if early:
            config.attrs, config.numAttrs = self._attributes, len(self._attributes)
        function, arguments = self.load(launch.kernel), ctypes.pointer(launch.params)
        aimed_at = 0

        def launch_on(stream: Any) -> None:
            nonlocal aimed_at
            if stream.ptr != aimed_at:
                config.hStream = aimed_at = stream.ptr
            checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(arguments), 0))

        return launch_on

    @cached_property
    def kilohertz(self) -> int:
        clock = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE
        return checked(driver.cuDeviceGetAttribute(clock, self.index))

    @cached_property
    def idle_stream(self) -> Any:
        """No kernel runs on it, and it is never captured."""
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
        if cupy.cuda.get_current_stream().is_capturing():
            raise Error(f"{action} waits for the GPU, so it cannot be part of a capture")

    def synchronize(self, action: str) -> None:
        self.require_no_capture(action)
        self.current().synchronize()
        lifetimes.release_finished_calls()
        lifetimes.release_dead_graphs()


gpu_at = cache(Gpu)


def current_gpu() -> Gpu:
    try:
        index = cupy.cuda.runtime.getDevice()
    except RuntimeError:
        count_gpus()
        raise
    return gpu_at(index)


def choose_gpu(local_rank: int) -> Gpu:
    """Keeps the GPU that this thread already uses, else takes the local rank's."""
    has_one = int(checked(driver.cuCtxGetCurrent()))
    gpu = current_gpu() if has_one else gpu_at(local_rank % count_gpus())
    gpu.enter()
    return gpu
