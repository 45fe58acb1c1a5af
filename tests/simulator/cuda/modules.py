"""The parts of CuPy, the driver, NVRTC and NVSHMEM that cupy_ep and its tests call."""

import contextlib
import ctypes
import itertools
import json
import weakref
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np

from .. import toolchain
from . import arrays, memory, nvshmem, streams, tasks
from .streams import Queue, Stream, own

_PROPERTIES = {"name": b"the simulator", "multiProcessorCount": 7, "major": 9, "minor": 0}
_OK = 0
_EARLY, _CLUSTER = range(2)  # Launch attributes.

_capture_numbers = itertools.count(1)


def make():
    """By the names under which they are imported."""
    tasks.gpus.pool, tasks.gpus.nvshmem = memory.Pool(), nvshmem.Nvshmem()
    _set_device(0)
    for device in range(tasks.DEVICES):
        Queue(device, is_non_blocking=False)
    return {
        "cupy": _cupy(),
        "cupy.cuda.nvtx": _module(RangePush=lambda name: None, RangePop=lambda: None),
        "cuda.bindings.driver": _driver(),
        "cuda.bindings.nvrtc": _nvrtc(),
        "cuda.pathfinder": _module(load_nvidia_dynamic_lib=lambda _: SimpleNamespace(abs_path="")),
        "nvshmem.bindings": tasks.gpus.nvshmem.bindings(),
    }


def _module(**members):
    module = ModuleType("simulated")
    vars(module).update(members)
    return module


# ---- CuPy


def _set_device(index):
    tasks.gpus.thread.device, tasks.gpus.thread.has_context = index, True


class _Device(contextlib.AbstractContextManager):
    def __init__(self, index=None):
        self.id = own("device", 0) if index is None else index

    def __enter__(self):
        self._outer = own("device", 0)
        _set_device(self.id)

    def __exit__(self, *exception):
        _set_device(self._outer)

    synchronize = staticmethod(streams.synchronize)


def _pinned(nbytes):
    block = np.empty(nbytes, np.uint8)
    return SimpleNamespace(ptr=block.ctypes.data, block=block)


def _copy(target, source, nbytes, kind, stream):
    Queue.at(stream).enqueue(partial(ctypes.memmove, target, source, nbytes))


class _RawModule:
    def __init__(self, path):
        streams.require_safe("loading a module")
        self._files = json.loads(Path(path).read_text())

    def get_function(self, name):
        return SimpleNamespace(
            kernel=SimpleNamespace(ptr=(name, toolchain.load_files(name, self._files)))
        )


def _cupy():
    runtime = SimpleNamespace(
        getDeviceCount=lambda: tasks.DEVICES,
        getDevice=lambda: own("device", 0),
        setDevice=_set_device,
        getDeviceProperties=lambda index: _PROPERTIES,
        deviceGetPCIBusId=str,
        driverGetVersion=lambda: 13000,
        deviceSynchronize=streams.synchronize,
        memGetInfo=lambda: (memory.free_bytes(), memory.GPU_BYTES),
        cudaDevAttrClockRate=0,
        deviceGetAttribute=lambda attribute, device: 1_000_000,
        deviceCanAccessPeer=lambda device, peer: True,
        free=lambda address: None,
        memset=lambda *what: memory.fill(*what, Queue.at(0)),
        pointerGetAttributes=lambda address: SimpleNamespace(device=own("device", 0)),
        memcpyDefault=None,
        memcpyAsync=_copy,
        memsetAsync=lambda *what: memory.fill(*what[:3], Queue.at(what[3])),
        streamCaptureModeGlobal=streams.GLOBAL,
    )
    cuda = SimpleNamespace(
        runtime=runtime,
        Device=_Device,
        Event=streams.Event,
        Stream=Stream,
        ExternalStream=streams.ExternalStream,
        MemoryPointer=memory.MemoryPointer,
        UnownedMemory=memory.UnownedMemory,
        alloc_pinned_memory=_pinned,
        get_allocator=memory.allocator,
        using_allocator=partial(streams.setting, "allocator"),
        get_current_stream=streams.current_stream,
    )
    functions = ("zeros", "ones", "full", "arange", "zeros_like")
    return _module(
        cuda=cuda,
        ndarray=arrays.ndarray,
        empty=arrays.ndarray,
        empty_like=lambda like: arrays.ndarray(like.shape, like.dtype),
        asarray=arrays.asarray,
        from_dlpack=arrays.from_dlpack,
        RawModule=_RawModule,
        get_default_memory_pool=lambda: tasks.gpus.pool,
        **{name: partial(arrays.compute, getattr(np, name)) for name in functions},
    )


# ---- The driver


class _LaunchConfig(SimpleNamespace):
    hStream = 0


def _launch(config, function, parameters, extra):
    if not own("has_context"):
        return (SimpleNamespace(name="CUDA_ERROR_INVALID_CONTEXT"),)
    name, library = function
    address = ctypes.c_void_p.from_address(parameters).value
    params = ctypes.create_string_buffer(ctypes.string_at(address, library.params_bytes()))
    sizes = [
        one.value.clusterDim.x for one in config.attrs[: config.numAttrs] if one.id == _CLUSTER
    ]
    if config.gridDimX % (cluster := max(sizes, default=1)):
        return (SimpleNamespace(name="CUDA_ERROR_INVALID_CLUSTER_SIZE"),)
    grid = config.gridDimX, cluster, config.blockDimX, config.sharedMemBytes
    Queue.at(config.hStream).enqueue(tasks.Kernel((name, library, *grid, params)))
    return (_OK,)


def _encode_tensor_map(dtype, rank, address, extents, strides, box, *rest):
    """See start_tile_load in arch.h."""
    if address % 16 or strides[0] % 16 or not address or not all(extents):
        return (SimpleNamespace(name="CUDA_ERROR_INVALID_VALUE"),)
    words = (ctypes.c_uint64 * 16)(address, *extents, box[1], *strides)
    return _OK, SimpleNamespace(getPtr=lambda: words)


def _exchange_mode(mode):
    outer, tasks.gpus.thread.mode = own("mode", streams.GLOBAL), mode
    return _OK, outer


def _capture_info(stream):
    if (capture := Queue.at(stream).capture) is None:
        return _OK, False, 0, None
    return _OK, True, vars(capture).setdefault("number", next(_capture_numbers)), capture


class _Lifetime:
    pass


def _retain(capture, user_object, count, flags):
    value, destructor = user_object
    destroy = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destructor)
    weakref.finalize(vars(capture).setdefault("lifetime", _Lifetime()), destroy, value)
    return (_OK,)


def _driver():
    return _module(
        CUfunction=lambda pointer: pointer,
        CUhostFn=int,
        CUlaunchAttribute=lambda: SimpleNamespace(
            value=SimpleNamespace(clusterDim=SimpleNamespace())
        ),
        CUlaunchAttributeID=SimpleNamespace(
            CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION=_EARLY,
            CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION=_CLUSTER,
        ),
        CUlaunchConfig=_LaunchConfig,
        CUstreamCaptureMode=SimpleNamespace(CU_STREAM_CAPTURE_MODE_RELAXED=streams.RELAXED),
        CUtensorMapDataType=SimpleNamespace(CU_TENSOR_MAP_DATA_TYPE_UINT8=0),
        CUtensorMapFloatOOBfill=SimpleNamespace(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE=0),
        CUtensorMapInterleave=SimpleNamespace(CU_TENSOR_MAP_INTERLEAVE_NONE=0),
        CUtensorMapL2promotion=SimpleNamespace(CU_TENSOR_MAP_L2_PROMOTION_L2_256B=0),
        CUtensorMapSwizzle=SimpleNamespace(CU_TENSOR_MAP_SWIZZLE_128B=0),
        cuuint32_t=int,
        cuuint64_t=int,
        cuTensorMapEncodeTiled=_encode_tensor_map,
        CUuserObject_flags=SimpleNamespace(CU_USER_OBJECT_NO_DESTRUCTOR_SYNC=0),
        CUuserObjectRetain_flags=SimpleNamespace(CU_GRAPH_USER_OBJECT_MOVE=0),
        cuCtxGetCurrent=lambda: (_OK, bool(own("has_context"))),
        cuMemGetAddressRange=tasks.gpus.nvshmem.mapping_at,
        cuPointerGetAttribute=lambda attribute, address: (_OK, len(tasks.gpus.nvshmem.settings)),
        CUpointer_attribute=SimpleNamespace(CU_POINTER_ATTRIBUTE_BUFFER_ID=0),
        cuMemRelease=lambda handle: (_OK,),
        cuMemRetainAllocationHandle=tasks.gpus.nvshmem.retain,
        cuGraphRetainUserObject=_retain,
        cuLaunchKernelEx=_launch,
        cuStreamGetCaptureInfo=_capture_info,
        cuThreadExchangeStreamCaptureMode=_exchange_mode,
        cuUserObjectCreate=lambda value, destructor, count, flags: (_OK, (value, destructor)),
    )


# ---- NVRTC. A cubin is the source files, which loading hands to the host's compiler.


def _create_program(source, name, count, texts, names):
    files = zip(map(bytes.decode, (name, *names)), map(bytes.decode, (source, *texts)), strict=True)
    return _OK, json.dumps(dict(files)).encode()


def _get_cubin(program, cubin):
    cubin[:] = program
    return (_OK,)


def _nvrtc():
    return _module(
        nvrtcVersion=lambda: (_OK, 0, 0),
        nvrtcCreateProgram=_create_program,
        nvrtcCompileProgram=lambda *options: (_OK,),
        nvrtcGetProgramLogSize=lambda program: (_OK, 0),
        nvrtcGetProgramLog=lambda program, log: (_OK,),
        nvrtcGetCUBINSize=lambda program: (_OK, len(program)),
        nvrtcGetCUBIN=_get_cubin,
        nvrtcDestroyProgram=lambda program: (_OK,),
    )
