"""Kernels and launches as values, and the source files behind them."""

from __future__ import annotations

import ctypes
import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from .structs import START, TENSOR_MAP_WORDS, Argument, ArgumentSlot, TensorMap, read_struct

# A wheel carries the sources inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
SOURCE_DIRECTORY = next(
    folder
    for folder in (_PACKAGE / "kernels_cu", _PACKAGE.parent / "kernels_cu")
    if folder.is_dir()
)


@cache
def read_sources() -> Mapping[str, str]:
    """By the name that an #include gives them: folder/file."""
    paths = sorted(SOURCE_DIRECTORY.glob("*/*.cu*"))
    return {f"{path.parent.name}/{path.name}": path.read_text("utf-8") for path in paths}


def kernel_files() -> dict[str, str]:
    """Each kernel's name, and the source that has it."""
    return {Path(name).stem: name for name in read_sources() if name.startswith("entry/")}


def with_includes(name: str) -> dict[str, str]:
    """That source, then all of the project's that it includes."""
    available, names = read_sources(), [name]
    for one in names:
        names += sorted(set(re.findall(r'#include "(.+/.+)"', available[one])) - set(names))
    return {one: available[one] for one in names}


@dataclass(frozen=True, eq=False)
class Kernel:
    """The kernel of `name`.cu with the constants that it is compiled for."""

    name: str
    constants: Mapping[str, int | bool]
    links_nvshmem: bool = False

    @property
    def threads(self) -> int:
        return self.constants["kThreads"]

    @property
    def cluster_blocks(self) -> int:
        """Of a thread block cluster."""
        return self.constants.get("kClusterBlocks", 1)

    @property
    def shared_bytes(self) -> int:
        """Dynamic shared memory."""
        return self.constants.get("kSharedBytes", 0)

    @cached_property
    def files(self) -> dict[str, str]:
        """The kernel's file, all that it includes, and the constants that those ask for."""
        return self.with_constants(with_includes(kernel_files()[self.name]))

    def with_constants(self, files: dict[str, str]) -> dict[str, str]:
        asked = set(re.findall(r"given::(\w+)", "".join(files.values()))) & set(self.constants)
        lines = [f"constexpr auto {k} = {str(self.constants[k]).lower()};\n" for k in sorted(asked)]
        return files | {"given.h": f"#pragma once\nnamespace given {{\n{''.join(lines)}}}\n"}

    def struct(self, name: str) -> Any:
        """The ctypes twin of one of the kernel's structs."""
        return read_struct(name, "\n".join(self.files.values()), self.constants)

    @cached_property
    def _params(self) -> Any:
        return self.struct("Params")

    def launch(self, blocks: int, /, **params: Any) -> Launch:
        """Every field of the kernel's Params goes by name; a nested struct as a dict."""
        slots: list[ArgumentSlot] = []
        return Launch(self, blocks, self._params.filled(params, slots), slots)


class _NvshmemCalls(Kernel):
    """No kernel itself: it is compiled once, and linked to each one that `links_nvshmem`."""

    @cached_property
    def files(self) -> dict[str, str]:
        return self.with_constants(with_includes(f"protocol/{self.name}.cu"))


NVSHMEM_CALLS = _NvshmemCalls("nvshmem_calls", {}, links_nvshmem=True)


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    params: ctypes.Structure
    slots: list[ArgumentSlot]

    def binder(
        self, names: Sequence[str], encode: Callable[[TensorMap, int], bytes]
    ) -> Callable[[Sequence[int]], array[int]]:
        """From addresses in the order of `names`: `params` as 64-bit words, and two to spare.

        `encode` makes a tensor map for a matrix at some address.
        """
        arguments = [(w, one) for w, one in self.slots if isinstance(one, Argument)]
        places = [(w, names.index(one.name), one.offset) for w, one in arguments if one != START]
        maps = [(w, one) for w, one in self.slots if isinstance(one, TensorMap)]
        # A struct that holds a tensor map is a whole number of those.
        padding = -ctypes.sizeof(self.params) % (8 * TENSOR_MAP_WORDS) + 16
        blank = array("Q", bytes(self.params) + bytes(padding))

        def bind(addresses: Sequence[int]) -> array[int]:
            words = blank[:]
            for word, index, offset in places:
                words[word] = addresses[index] + offset
            for word, one in maps:
                address = addresses[names.index(one.matrix.name)] + one.matrix.offset
                words[word : word + TENSOR_MAP_WORDS] = array("Q", encode(one, address))
            return words

        return bind


class Overlap(NamedTuple):
    """Two runs of launches side by side. The second goes to a stream that its `owner` has alone."""

    main: list[Launch]
    aside: list[Launch]
    owner: object


# Launches that wait for nothing but the peers' earlier phases.
Phase = list[Launch]
