"""A layer's experts as they lie in a buffer's slots."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
import zlib
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from .experts import Experts
from .plan.experts import EXPERT_ARRAYS
from .plan.formats import ArraySpec
from .plan.plans import Description
from .plan.replicas import table_of
from .runtime.arrays import describe, new_array
from .runtime.devices import Gpu
from .runtime.dlpack import Fp8Array
from .runtime.submission import Submission

# A rebalance writes to the weights, so all layers that use them have to know of it.
_in_use: weakref.WeakKeyDictionary[Experts, Slots] = weakref.WeakKeyDictionary()
_shared_experts: weakref.WeakKeyDictionary[Experts, Gpu] = weakref.WeakKeyDictionary()
# Arrays keep their order and their layer's name when the layer is gone.
_survivors: dict[tuple[object, ...], _Survivors] = {}


class Slots:
    """Which expert lies in each slot. Layers that share their weights share this.

    Its arrays keep their addresses, so that graphs follow a rebalance.

    Attributes:
        experts: The expert in each slot.
        table: The same for the kernels.
        load: int64 for each expert: the tokens of this process that have chosen it.
        layer, signature: What names a checkpoint's layer, and its checksum on the GPU. Calls carry
            that, so that ranks which are a layer or a model apart are told.
    """

    def __init__(self, gpu: Gpu, experts: Any, layer: str | None = None) -> None:
        self._gpu, self.experts, self.layer = gpu, experts, layer
        self.table = gpu.uploaded(table_of(experts))
        self.load = gpu.uploaded(np.zeros(experts.max() + 1, np.int64))
        self.signature = layer and gpu.uploaded(np.array([zlib.crc32(layer.encode()) >> 1], "i"))

    @staticmethod
    def of(
        gpu: Gpu, weights: Experts, num_experts: int, num_slots: int, declared: Any
    ) -> Slots | None:
        """Those of an earlier layer with the very same arrays and sizes.

        `declared` is the expert in each slot by the caller's word, or None.
        """
        sharers = _sharers(gpu, weights, declared)
        for slots, has_same_arrays in sharers:
            if has_same_arrays and (len(slots.load), len(slots.experts)) == (
                num_experts,
                num_slots,
            ):
                if not slots.is_in_use:
                    slots.clear_load()
                return slots
        for slots, _ in sharers:
            if not slots.are_in_order:
                raise ValueError(
                    f"experts has arrays that lie in another layer's {len(slots.experts)} slots: "
                    "with a buffer of so many, pass that layer's moe.experts or its placement"
                )
        return None

    @staticmethod
    def layer_of(gpu: Gpu, weights: Experts) -> str | None:
        """The name of the checkpoint's layer that was loaded into these arrays."""
        own = _spans(gpu, weights)
        named = (one for one in _survivors_on(gpu) if one.slots.layer and one.spans == own)
        return next((one.slots.layer for one in named if _spans(gpu, one) == own), None)

    @property
    def are_in_order(self) -> bool:
        return np.array_equal(self.experts, np.arange(len(self.experts)))

    @property
    def is_in_use(self) -> bool:
        return self in [*_in_use.values()]

    def remember(self, weights: Experts) -> None:
        """These arrays are in its order, for as long as they live."""
        survivors = _Survivors(weights, self)
        key = *map(id, survivors.arrays.values()), *survivors.spans.values()
        _survivors[key] = survivors

    def use(self, weights: Experts) -> Experts:
        """The weights are in use while the result lives, so only a layer and its graphs keep it."""
        self.remember(weights)
        _in_use[twin := dataclasses.replace(weights)] = self
        return twin

    def protect(self, shared: Experts) -> None:
        """From now on, no rebalance may write to these weights."""
        if not all(slots.are_in_order for slots, _ in _sharers(self._gpu, shared)):
            raise ValueError(
                "shared lies in arrays whose experts have moved: copy it before they do"
            )
        _shared_experts[shared] = self._gpu

    def require_sole_owner(self, weights: Experts) -> None:
        """A rebalance overwrites `weights`, so all who read them must follow these Slots."""
        own = _spans(self._gpu, weights)
        for shared, gpu in [*_shared_experts.items()]:
            if gpu is self._gpu and _overlap(own, _spans(gpu, shared)):
                raise ValueError(
                    "a rebalance would spoil a shared expert that lies in these arrays: "
                    "make it from copies"
                )
        followers = (theirs for theirs, slots in [*_in_use.items()] if slots is self)
        if any(slots is not self for slots, _ in _sharers(self._gpu, weights)) or any(
            _spans(self._gpu, theirs) != own for theirs in followers
        ):
            raise ValueError(
                "a rebalance would spoil another layer that has some of these arrays: make it "
                "from moe.experts, on a buffer with as many slots, or from copies"
            )

    def change_to(self, experts: Any) -> None:
        self.experts, table = experts, table_of(experts)
        self._gpu.copy(self.table.data.ptr, table.ctypes.data, table.nbytes)

    def read_load(self) -> Any:
        load = np.empty(len(self.load), np.int64)
        self._gpu.copy(load.ctypes.data, self.load.data.ptr, load.nbytes)
        return load

    def clear_load(self) -> None:
        self._gpu.fill_with_zeros(self.load.data.ptr, self.load.nbytes)


class _Survivors:
    """Like an Experts, with those of its arrays that someone else keeps.

    Attributes:
        bases: What owns their memory, and may outlive them: a CuPy array or a PyTorch storage.
    """

    def __init__(self, weights: Experts, slots: Slots) -> None:
        self.slots, self.spans = slots, _spans(slots._gpu, weights)
        self.arrays: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.bases: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        for name, array in arrays_of(weights).items():
            array = array.bytes if isinstance(array, Fp8Array) else array
            with contextlib.suppress(TypeError):  # Neither None nor every array can be watched.
                self.arrays[name] = array
                storage = getattr(array, "untyped_storage", None)
                self.bases[name] = storage() if storage else getattr(array, "base", None)

    def __getattr__(self, name: str) -> Any:
        return self.arrays.get(name)

    def spans_in_bases(self) -> dict[str, range]:
        """PyTorch may have given a storage other memory since."""
        return {
            name: self.spans[name]
            for name, base in self.bases.items()
            if not hasattr(base, "data_ptr")
            or 0 <= self.spans[name].start - base.data_ptr() < base.nbytes()
        }


class Stack(NamedTuple):
    """One of the arrays of an Experts, as memory, which `owner` keeps."""

    address: int
    form: Description
    owner: Any

    @classmethod
    def of(cls, gpu: Gpu, name: str, array: Any) -> Stack:
        with Submission(gpu, "cupy_ep.slots", None) as work:
            ((kind, address, *_),), owner = work.read((name,), [array])
        return cls(address, describe(name, kind, gpu.index), owner)

    @classmethod
    def to_copy(cls, gpu: Gpu, name: str, array: Any) -> Stack:
        if (stack := cls.of(gpu, name, array)).form.strides:
            raise ValueError(f"{name} must be contiguous for its experts to move between slots")
        gpu.synchronize("moving experts")  # An import may have enqueued its producer's work.
        return stack

    @property
    def expert_bytes(self) -> int:
        return self.form.nbytes // self.form.shape[0]

    def at(self, index: int) -> int:
        return self.address + int(index) * self.expert_bytes


def arrays_of(weights: Experts) -> dict[str, Any]:
    return {name: one for name in EXPERT_ARRAYS if (one := getattr(weights, name)) is not None}


def gathered(gpu: Gpu, weights: Experts, num_experts: int, wanted: Sequence[int]) -> Experts:
    """Copies of the `wanted` of all experts. An array of another length is left for the checks."""

    def gather(name: str, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return array[wanted]
        source = Stack.to_copy(gpu, f"experts.{name}", array)
        new = new_array(ArraySpec((len(wanted), *source.form.shape[1:]), source.form.dtype))
        target = Stack.of(gpu, name, new)
        for index, expert in enumerate(wanted):
            gpu.copy(target.at(index), source.at(expert), source.expert_bytes)
        return new

    copies = {
        name: gather(name, array)
        for name, array in arrays_of(weights).items()
        if getattr(array, "shape", ())[:1] == (num_experts,)
    }
    return dataclasses.replace(weights, **copies)


def _survivors_on(gpu: Gpu) -> list[_Survivors]:
    for key, one in [*_survivors.items()]:
        slots = one.slots
        if not (one.arrays or one.bases) or (
            slots.are_in_order and not (slots.is_in_use or slots.layer)
        ):
            _survivors.pop(key, None)
    return [one for one in [*_survivors.values()] if one.slots._gpu is gpu]


def _sharers(gpu: Gpu, weights: Experts, declared: Any = None) -> list[tuple[Slots, bool]]:
    """All that use some of this memory or have reordered it, and whether just these arrays."""
    own, found = _spans(gpu, weights), []
    holders: list[tuple[Any, Slots]] = [one for one in [*_in_use.items()] if one[1]._gpu is gpu]
    for one in _survivors_on(gpu):
        if not one.slots.are_in_order:
            holders.append((one, one.slots))
            if _overlap(own, one.spans_in_bases()):
                # New arrays in old memory may hold other weights, so the caller has to agree.
                agrees = np.array_equal(declared, one.slots.experts)
                found.append((one.slots, agrees and own == one.spans))
    for other, slots in holders:
        if _overlap(own, theirs := _spans(gpu, other)):
            found.append((slots, all(own.values()) and own == theirs))
    return found


def _overlap(some: dict[str, range], others: dict[str, range]) -> bool:
    pairs = product(filter(None, some.values()), filter(None, others.values()))
    return any(a.start in b or b.start in a for a, b in pairs)


def _spans(gpu: Gpu, weights: Any) -> dict[str, range]:
    return {name: _span(gpu, name, array) for name, array in arrays_of(weights).items()}


def _span(gpu: Gpu, name: str, array: Any) -> range:
    """Its addresses; none if it is not on the GPU, or no longer."""
    if not isinstance(array, np.ndarray):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            stack = Stack.of(gpu, name, array)
            return range(*(stack.address + edge for edge in stack.form.extent))
    return range(0)
