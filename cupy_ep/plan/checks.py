"""Checks whose errors name the argument, what was expected and what came."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, Protocol

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str: ...


def as_integer(name: str, value: Any) -> int | None:
    """None stays None. A plan's key needs a plain int: 8.0 and True would be taken for one."""
    return value if value is None or type(value) is int else check_integer(name, value, 0, None)


def check_integer(name: str, value: Any, low: int, high: int | None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number = operator.index(value)
    if number < low or (high is not None and number > high):
        limits = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {limits}, got {number}")
    return number


def check_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def check_scale(name: str, value: Any) -> float:
    limits = np.finfo(np.float32)
    if not float(limits.tiny) <= (scale := check_number(name, value)) <= float(limits.max):
        raise ValueError(f"{name} must be a positive float32, got {value}")
    return scale


def check_choice(name: str, value: Any, choices: Sequence[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be {_either([repr(c) for c in choices])}, got {value!r}")


def check_array(
    name: str, array: Shaped, shape: tuple[int | None, ...], dtypes: Sequence[str]
) -> None:
    """None in `shape` stands for any extent."""
    if array.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {_either(dtypes)}, got {array.dtype}")
    if array.shape == shape:
        return
    if len(array.shape) != len(shape) or any(
        wanted not in (None, got) for wanted, got in zip(shape, array.shape, strict=True)
    ):
        wanted = ", ".join("any" if extent is None else str(extent) for extent in shape)
        raise ValueError(f"{name} must have shape [{wanted}], got {list(array.shape)}")


def dtype_name(dtype: Any) -> str:
    """The NumPy name of a dtype that comes as a name or from any framework."""
    if isinstance(dtype, str):
        return dtype
    if dtype is not None:  # NumPy would read None as float64.
        try:
            return np.dtype(dtype).name
        except TypeError:
            pass
    return str(dtype).rpartition(".")[2]


def _either(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be of type {kind.__name__}, got {type(value).__name__}")
