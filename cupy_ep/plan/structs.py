"""Reads plain structs from the CUDA source, so that the host needs no second declaration."""

import ctypes
import re
from collections.abc import Mapping
from typing import Any

_SCALARS = {
    "int": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
}
_FIELD = re.compile(r"  (?:const )?(\w+)(\*?) (\w+)(?:\[(\w+)\])?;")


class _Struct(ctypes.Structure):
    _names: tuple[str, ...]
    _nested: dict[str, type["_Struct"]]

    @classmethod
    def filled(cls, values: Mapping[str, Any]) -> "_Struct":
        # ctypes alone would take a misspelt name, and leave the real field zero.
        if len(values) != len(cls._names):
            raise KeyError(f"{cls.__name__} has the fields {cls._names}, got {tuple(values)}")
        nested = cls._nested
        return cls(*[nested[n].filled(values[n]) if n in nested else values[n] for n in cls._names])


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
        fields.append((field, ctype * constants[length] if length else ctype))
    members = {
        "_fields_": fields,
        "_names": tuple(field for field, _ in fields),
        "_nested": {field: ctype for field, ctype in fields if issubclass(ctype, _Struct)},
    }
    return type(name, (_Struct,), members)
