"""Reads and edits DLPack capsules directly, because CuPy's importer knows no FP8."""

import ctypes
from typing import Any

from ..compilers import untraced
from ..plan.sizes import FP8
from .readings import of_results

CUDA_DEVICE_TYPES = (2, 13)  # Plain and managed memory.

_E4M3_CODE = 10
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
# UE8M0 scales are moved as the bytes that they are.
_NAMED = {6: "bool", _E4M3_CODE: FP8, 12: "float8_e5m2", 14: "uint8"}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def dtype(self) -> str:
        family = _FAMILIES.get(self.code, f"DLPack type {self.code} of width ")
        name = _NAMED.get(self.code, f"{family}{self.bits}")
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def tensor_in(capsule: Any) -> Tensor:
    """Valid while the capsule lives. The capsule stays unconsumed, so it still frees the tensor."""
    name = _name_of(capsule)
    # A versioned tensor follows its version, context, deleter and flags.
    offset = 32 if name == b"dltensor_versioned" else 0
    return Tensor.from_address(_pointer_of(capsule, name) + offset)


class Fp8Array:
    """float8_e4m3fn values on the GPU, for which CuPy has no dtype.

    Other frameworks take it as real FP8 through DLPack. `bytes` is the same memory as a CuPy uint8
    array, and `Fp8Array(bytes)` declares such an array to be FP8.
    """

    dtype = FP8

    def __init__(self, bytes: Any) -> None:
        dtype = getattr(bytes, "dtype", type(bytes).__name__)
        if not type(bytes).__module__.startswith("cupy") or dtype != "uint8":
            raise TypeError(f"bytes must be a CuPy uint8 array, got {type(bytes).__name__} {dtype}")
        self.bytes = bytes

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__:  # It may be a result's, whose old address is remembered.
            of_results.clear()
        super().__setattr__(name, value)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bytes.shape

    def __len__(self) -> int:
        return len(self.bytes)

    def __getitem__(self, index: Any) -> "Fp8Array":
        return Fp8Array(self.bytes[index])

    @untraced
    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.bytes.__dlpack__(**options)
        tensor_in(capsule).code = _E4M3_CODE
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.bytes.__dlpack_device__()

    def __repr__(self) -> str:
        return f"Fp8Array(shape={self.shape})"
