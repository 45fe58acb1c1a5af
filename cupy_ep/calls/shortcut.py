"""Repeats an eager call without checking or planning it again: only its addresses may be new.

Whatever is not plainly such a repeat takes the long way, which has every error message.
"""

from __future__ import annotations

import sys
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from threading import get_ident
from typing import Any

from ..plan.sizes import VECTOR_BYTES
from ..results import Dispatched, Handle
from ..runtime import lifetimes, streams
from ..runtime.dlpack import Fp8Array
from ..runtime.libraries import cupy
from ..runtime.submission import ALWAYS_HELD_BYTES, Submission
from .endpoint import Call, Endpoint

_MOST_FOR_A_HANDLE = 1024


class Attempt:
    """One call's try at a shortcut. It keeps those with the handle, so that they go with it."""

    _key: Hashable = None
    _also_held: Handle | None = None

    def __init__(
        self, endpoint: Endpoint, keeper: Any, facts: Hashable, arrays: Sequence[Any], out: Any
    ) -> None:
        """`facts` and the `arrays` must be all that decides the call, apart from `keeper`'s own.

        The call writes to `out`, which is a Dispatched or the last of `arrays`.
        """
        if type(keeper) is not Handle or keeper._owner is not endpoint.identity or out is None:
            return
        ndarray, tensor = cupy.ndarray, getattr(sys.modules.get("torch"), "Tensor", ())
        # A new thread gets its CUDA context on the long way.
        kinds: list[Hashable] = [facts, get_ident()]
        addresses, self._has_tensors = [], False
        for array in arrays:
            if array is None:
                kinds.append(None)
                addresses.append(0)
                continue
            if is_fp8 := type(array) is Fp8Array:
                array = array.bytes
            if isinstance(array, ndarray) and array._c_contiguous:
                memory = array.data
                kinds.append((array.shape, array.dtype, is_fp8, memory.device_id))
                address = memory.ptr
            elif isinstance(array, tensor) and array.is_contiguous():
                kinds.append((array.shape, array.dtype, array.get_device()))
                address, self._has_tensors = array.data_ptr(), True
            else:
                return
            if address % VECTOR_BYTES:
                return
            addresses.append(address)
        self._endpoint, self._keeper, self._out = endpoint, keeper, out
        self._arrays, self._addresses, self._key = arrays, addresses, tuple(kinds)

    @classmethod
    def at_dispatch(
        cls, endpoint: Endpoint, options: Hashable, arrays: Sequence[Any], handle: Any, out: Any
    ) -> Attempt:
        keeper = out.handle if type(out) is Dispatched else None
        if handle is None:
            return cls(endpoint, keeper, options, arrays, out)
        if type(handle) is not Handle:
            return cls(endpoint, None, None, arrays, out)
        routing = handle._owner, handle._form, handle._num_tokens, handle._routing.data.ptr
        attempt = cls(endpoint, keeper, (options, routing), arrays, out)
        attempt._also_held = handle
        return attempt

    @classmethod
    def at_combine(
        cls, endpoint: Endpoint, y: Any, handle: Any, weights: Any, bias: Any, out: Any
    ) -> Attempt:
        biases = bias if isinstance(bias, tuple) else (bias,)
        attempt = cls(endpoint, handle, None, (y, weights, *biases, out), out)
        if attempt._key:
            is_direct = handle._direct and handle._direct.holds("y", attempt._addresses[0])
            attempt._key = attempt._key, handle._num_tokens, is_direct
        return attempt

    def launch(self, stream: Any) -> bool:
        """False if it has done nothing."""
        try:
            shortcut = self._key and self._keeper._shortcuts.get(self._key)
        except TypeError:  # An argument that is no option at all.
            self._key = shortcut = None
        if not shortcut or (shortcut.result and shortcut.result() is not self._out):
            return False
        endpoint = self._endpoint
        device = endpoint.gpu.index
        if cupy.cuda.runtime.getDevice() != device or not shortcut.aim(self._addresses):
            return False

        stream, others = self._streams(stream, device)
        for one in (stream, *others):
            if one.ptr and one.is_capturing():
                return False

        endpoint.require_ready()
        endpoint.order.join(stream, streams.NOT_CAPTURING)
        for producer in others:
            streams.follow(stream, producer)
        for launch in shortcut.launches:
            launch(stream)
        done = streams.new_event(stream)
        endpoint.order.record(stream, streams.NOT_CAPTURING, done)
        held: Any = *self._arrays, self._out
        if shortcut.large and not others:
            # As a Submission does, it leaves these to their own stream's allocator.
            held = [array for index, array in enumerate(held) if index not in shortcut.large]
        owners = endpoint.memory, self._keeper, self._also_held, shortcut, held
        lifetimes.keep_in_a_batch(stream, done, owners)
        return True

    def _streams(self, stream: Any, device: int) -> tuple[Any, Sequence[Any]]:
        """The call's, and the others on which the arrays' frameworks are working."""
        producers = [cupy.cuda.get_current_stream(device)]
        if self._has_tensors and (torchs := streams.of_torch(device)).ptr != producers[0].ptr:
            producers.append(torchs)
        if stream is not None:
            stream = streams.as_stream(stream, device)
        elif len(producers) == 1:
            return producers[0], ()
        else:
            stream = streams.producer_of(self._arrays[0], device)
        return stream, [producer for producer in producers if producer.ptr != stream.ptr]

    def remember(self, work: Submission, call: Call) -> None:
        """On the long way. A call that has come only once may never come again."""
        if self._key is None or work.is_captured:
            return
        shortcuts, used = self._keeper._shortcuts, [a for a in self._addresses if a]
        if len(shortcuts) == _MOST_FOR_A_HANDLE:
            shortcuts.clear()
        is_known = self._key in shortcuts and len(set(used)) == len(used)
        shortcuts[self._key] = (
            Shortcut(work, call, self._arrays, self._addresses, self._out) if is_known else None
        )


class Shortcut:
    def __init__(
        self, work: Submission, call: Call, arrays: Sequence[Any], addresses: list[int], out: Any
    ) -> None:
        launches = call.steps.launches
        self.launches = [work.gpu.prepare(launch) for launch in launches]
        self._scratch = call.scratch
        self._addresses = addresses
        # Not the result itself, which would then be freed only by the garbage collector.
        self.result = weakref.ref(out) if isinstance(out, Dispatched) else None

        sizes = [0 if array is None else getattr(array, "bytes", array).nbytes for array in arrays]
        written = [view for view in work.outputs if view.nbytes]
        self._edges = sorted(at for v in written for at in (v.address, v.address + v.nbytes))
        inputs = sizes if self.result else sizes[:-1]
        self._read = [(index, size) for index, size in enumerate(inputs) if size]
        self._out_bytes = out_bytes = sum(view.nbytes for view in written)
        self.large = {i for i, size in enumerate((*sizes, out_bytes)) if size > ALWAYS_HELD_BYTES}

        # The addresses differ from one another, so each shows where its array is a parameter.
        self._places = []
        for launch in launches:
            words = memoryview(launch.params).cast("B").cast("Q")
            for place, word in enumerate(words):
                if word and word in addresses:
                    self._places.append((words, place, addresses.index(word)))

    def aim(self, addresses: list[int]) -> bool:
        """At these arrays; false if one of them overlaps what the call writes."""
        if addresses == self._addresses:
            return True
        edges = self._edges if self.result else [addresses[-1], addresses[-1] + self._out_bytes]
        for index, size in self._read:
            # Both of its ends must lie in the same gap between outputs.
            gap = bisect_right(edges, addresses[index])
            if gap % 2 or bisect_left(edges, addresses[index] + size) != gap:
                return False
        for words, place, index in self._places:
            words[place] = addresses[index]
        self._addresses = addresses
        return True
