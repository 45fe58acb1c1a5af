"""What the public calls do when they meet torch.compile or jax.jit. Imports neither framework."""

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

from .errors import Error

_Callable = TypeVar("_Callable", bound=Callable[..., Any])

_DYNAMO = "torch._dynamo.decorators"  # Importing PyTorch alone does not load it.
ADVICE = (
    "of cupy_ep's calls, only Router, MoE and those of cupy_ep.torch and cupy_ep.jax can be part "
    "of a compiled function: use those, or make this call outside it"
)

# A compiled program can hold strings, but no objects.
named: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(owner: Any) -> str:
    named[name := f"{type(owner).__name__} {next(_numbers)}"] = owner
    return name


def find(name: str) -> Any:
    if (found := named.get(name)) is None:
        raise Error(f"a compiled function uses {name}, which no longer exists")
    return found


def is_torch_compiling() -> bool:
    return _DYNAMO in sys.modules and sys.modules["torch"].compiler.is_compiling()


def adapter_for(x: Any, *others: Any) -> Any:
    """The module that can make a call on these arrays part of a trace; None if there is none."""
    if is_torch_compiling():
        from .torch import layers as in_torch

        return in_torch if isinstance(x, sys.modules["torch"].Tensor) else None
    jax = sys.modules.get("jax")
    if jax and any(isinstance(array, jax.core.Tracer) for array in (x, *others)):
        from .jax import layers as in_jax

        return in_jax
    return None


def untraced(function: _Callable) -> _Callable:
    """torch.compile breaks its graph at a call of the function, and does not look inside it.

    For a class that holds for its constructor, its `with` block and its public methods.
    """
    if isinstance(function, type):
        _untrace_methods(function)
        return function
    disabled = None

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        nonlocal disabled
        if disabled is None:
            if _DYNAMO not in sys.modules:
                return function(*args, **options)
            disabled = sys.modules["torch"].compiler.disable(function)
        return disabled(*args, **options)

    # Dynamo counts its compilations for each code object, and warns of many.
    assert isinstance(call, FunctionType)
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    # As torch.compiler.disable marks a function, so that fullgraph=True gives the advice.
    vars(call).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=ADVICE)
    return cast(_Callable, call)


def _untrace_methods(cls: type) -> None:
    for name, member in [*vars(cls).items()]:
        if name.startswith("_") and name not in ("__init__", "__enter__", "__exit__"):
            continue
        if isinstance(member, FunctionType):
            setattr(cls, name, untraced(member))
        elif isinstance(member, classmethod | staticmethod):
            setattr(cls, name, type(member)(untraced(member.__func__)))
