"""The files of a Hugging Face folder."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from ..errors import Error

INDEX = "model.safetensors.index.json"
_ONLY_FILE = "model.safetensors"
# By safetensors' names. It looks the last two up in NumPy, which does not have them by itself.
_DTYPES = ("F64", "F32", "F16", "BF16", "U8", "F8_E4M3", "F8_E8M0")
_LENT_TO_NUMPY = ("float8_e4m3fn", "float8_e8m0fnu")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise Error(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def find_tensors(folder: Path) -> dict[str, Path]:
    """Each tensor's file. With an index no shard is opened, so other layers' may be absent."""
    if (folder / _ONLY_FILE).exists():
        files = [folder / _ONLY_FILE]
    elif (folder / INDEX).exists():
        shards = read_json(folder / INDEX).get("weight_map")
        if not isinstance(shards, dict):
            raise Error(f"{folder / INDEX} has no weight_map")
        return {name: folder / str(shard) for name, shard in shards.items()}
    elif not (files := sorted(folder.glob("*.safetensors"))):
        raise Error(
            f"{folder} has no .safetensors file; pickles, such as .bin and .pt, are never read"
        )
    found: dict[str, Path] = {}
    for path in files:
        with _open(path) as file:
            names = file.keys()
        if twice := found.keys() & names:
            raise Error(
                f"{folder} has no {INDEX}, and {min(twice)} is in more than one of its files"
            )
        found |= dict.fromkeys(names, path)
    return found


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "numpy")
    except FileNotFoundError:
        raise Error(f"{path} is missing") from None
    except (OSError, SafetensorError) as error:
        raise Error(
            f"{path} is truncated, damaged or only a Git LFS pointer, so download it again: {error}"
        ) from None


class Tensors:
    """Those whose names start with `prefix`, by the rest of their names."""

    def __init__(self, files: dict[str, Path], prefix: str, stack: contextlib.ExitStack) -> None:
        self._files, self.prefix, self._stack = files, prefix, stack
        self._opened: dict[Path, Any] = {}
        self._used: set[str] = set()

    @classmethod
    @contextlib.contextmanager
    def under(cls, files: dict[str, Path], prefix: str) -> Iterator["Tensors"]:
        for name in _LENT_TO_NUMPY:
            vars(np).setdefault(name, getattr(ml_dtypes, name))
        with contextlib.ExitStack() as stack:
            yield cls(files, prefix, stack)

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self._files

    def unused(self) -> list[str]:
        own = (
            name.removeprefix(self.prefix) for name in self._files if name.startswith(self.prefix)
        )
        return [name for name in own if name not in self._used]

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self._find(name).get_shape())

    def read(self, name: str, shape: tuple[int, ...], entry: int | None = None) -> Any:
        """The tensor, which must have that shape, or only one `entry` along its first axis."""
        if (found := self.shape_of(name)) != shape:
            raise Error(f"{self.prefix}{name} must have shape {list(shape)}, got {list(found)}")
        self._used.add(name)
        if entry is None:
            return self._opened[self._files[self.prefix + name]].get_tensor(self.prefix + name)
        return self._find(name)[entry : entry + 1][0]

    def _find(self, name: str) -> Any:
        name = self.prefix + name
        if (path := self._files.get(name)) is None:
            raise Error(f"the checkpoint has no tensor {name}")
        if path not in self._opened:
            self._opened[path] = self._stack.enter_context(_open(path))
        try:
            tensor = self._opened[path].get_slice(name)
        except SafetensorError:
            raise Error(f"{path} has no tensor {name}, although {INDEX} says so") from None
        if tensor.get_dtype() not in _DTYPES:
            raise Error(f"{name} must be one of {', '.join(_DTYPES)}, got {tensor.get_dtype()}")
        return tensor
