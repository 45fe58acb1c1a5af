"""An op's arrays: only their shapes while it is traced, and a framework's memory when it runs."""

from typing import Any, NamedTuple

from ..calls.call import Allocator
from ..plan.checks import dtype_name
from ..plan.plans import Description, Plan
from ..plan.sizes import ITEM_BYTES
from ..runtime.arrays import borrowed, is_tensor

# By name, a shape and a dtype's name.
Results = dict[str, tuple[tuple[int, ...], str]]


class Site(NamedTuple):
    """Where an op runs.

    Attributes:
        is_compiled: Whether a compiled program owns the memory, and reuses it only in the order of
            `stream`. The call then keeps no reference to an array.
    """

    allocator: Allocator
    stream: Any = None
    is_compiled: bool = False


def lent(site: Site, *arrays: Any) -> list[Any]:
    return [borrowed(one) if site.is_compiled and one is not None else one for one in arrays]


def at(site: Site) -> dict[str, Any]:
    """The keyword arguments that put a call there."""

    def allocator(shape: tuple[int, ...], dtype: str) -> Any:
        # The call returns what it is given, so a tensor has to stay one.
        return array if is_tensor(array := site.allocator(shape, dtype)) else borrowed(array)

    return {"allocator": allocator if site.is_compiled else site.allocator, "stream": site.stream}


def described(**arrays: Any) -> dict[str, Description]:
    def describe(array: Any) -> Description:
        dtype = dtype_name(array.dtype)
        return Description(tuple(array.shape), dtype, ITEM_BYTES.get(dtype, 1))

    return {name: describe(array) for name, array in arrays.items() if array is not None}


def allocated_by(plan: Plan) -> Results:
    new = {name: operand.new for name, operand in plan.operands.items() if operand.new}
    return {name.removeprefix("out."): (spec.shape, spec.dtype) for name, spec in new.items()}
