"""Reads plain structs and enums from the CUDA source, so that the host declares none again."""

import ctypes
import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

TENSOR_MAP_WORDS = 16
_SCALARS: dict[str, Any] = {
    "float": ctypes.c_float,
    "int": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "TensorMap": ctypes.c_uint64 * TENSOR_MAP_WORDS,
}
_FIELD = re.compile(r"  (?:const )?(\w+)(\*?) (\w+)(?:\[(\w+)\])?;")


@dataclass(frozen=True)
class Argument:
    """Stands for an address, or another 64-bit value, that is known only when a call is made."""

    name: str
    offset: int = 0

    def __add__(self, offset: int) -> "Argument":
        return Argument(self.name, self.offset + offset)


# The one argument that is no array: see Endpoint::start in state.cuh.
START = Argument("start")

# 0 stands for no array.
Address = Argument | int


@dataclass(frozen=True)
class TensorMap:
    """Stands for the TMA's description of a matrix, which it loads in swizzled boxes."""

    matrix: Argument
    rows: int
    row_bytes: int
    stride: int  # In bytes.
    box_rows: int
    box_bytes: int


# The 64-bit word of a kernel's parameters at which an argument goes.
ArgumentSlot = tuple[int, Argument | TensorMap]


class _Struct(ctypes.Structure):
    _names: tuple[str, ...]
    _nested: dict[str, type["_Struct"]]

    @classmethod
    def filled(cls, values: Mapping[str, Any], slots: list[ArgumentSlot], at: int = 0) -> "_Struct":
        """A field that is given an Argument stays zero, and is added to `slots`."""
        # ctypes alone would take a misspelt name, and leave the real field zero.
        if len(values) != len(cls._names):
            raise KeyError(f"{cls.__name__} has the fields {cls._names}, got {tuple(values)}")
        fields = []
        for name in cls._names:
            value, field = values[name], getattr(cls, name)
            if name in cls._nested:
                value = cls._nested[name].filled(value, slots, at + field.offset)
            elif type(value) is TensorMap:
                slots.append(((at + field.offset) // 8, value))
                value = ()
            elif type(value) is Argument:
                if field.size != 8:
                    raise TypeError(f"{cls.__name__}.{name} must have 64 bits to take an argument")
                slots.append(((at + field.offset) // 8, value))
                value = 0
            fields.append(value)
        return cls(*fields)


def read_struct(name: str, source: str, constants: Mapping[str, int]) -> type[_Struct]:
    """The struct's fields must come first, one a line, with no blank line between them."""
    fields: list[tuple[str, Any]] = []
    body = source.split(f"\nstruct {name} {{\n", 1)[1]
    for line in body.splitlines():
        if line in ("", "};"):
            break
        declaration = line.partition("//")[0].rstrip()
        if not declaration:
            continue
        match = _FIELD.fullmatch(declaration)
        if match is None:
            raise SyntaxError(f"cannot read this field of struct {name}: {declaration}")
        kind, pointer, field, length = match.groups()
        ctype: Any = ctypes.c_void_p if pointer else _SCALARS.get(kind)
        ctype = ctype or read_struct(kind, source, constants)
        if length:
            ctype *= int(length) if length.isdigit() else constants[length]
        fields.append((field, ctype))
    members = {
        "_fields_": fields,
        "_names": tuple(field for field, _ in fields),
        "_nested": {field: ctype for field, ctype in fields if issubclass(ctype, _Struct)},
    }
    return type(name, (_Struct,), members)


def read_enum(name: str, source: str) -> Any:
    """An IntEnum in which kTimedOut is TIMED_OUT. Each member must have its value written out."""
    body = source.split(f"\nenum {name} {{", 1)[1].split("}", 1)[0]
    members = re.findall(r"k(\w+) = (\d+)", body)
    snake = {re.sub(r"\B(?=[A-Z])", "_", key).upper(): int(value) for key, value in members}
    return enum.IntEnum(name, snake)
