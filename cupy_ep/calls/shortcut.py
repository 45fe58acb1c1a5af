"""Repeats an eager call without checking or planning it again: only its addresses may be new.

Whatever is not plainly such a repeat takes the long way, which has every error message.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Hashable, Sequence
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
        tensor = getattr(sys.modules.get("torch"), "Tensor", ())
        kinds: list[Hashable] = []
        kind: Hashable
        addresses, self._has_tensors = [], False
        for array in arrays:
            is_fp8 = type(array) is Fp8Array
            if is_fp8:
                array = array.bytes
            if array is None:
                kind, address = None, 0
            elif isinstance(array, cupy.ndarray):
                memory = array.data
                kind = array.shape, array.dtype, is_fp8, memory.device_id
                address = memory.ptr if array._c_contiguous else 1
            elif isinstance(array, tensor):
                kind, self._has_tensors = (array.shape, array.dtype, array.get_device()), True
                address = array.data_ptr() if array.is_contiguous() else 1
            else:
                return
            if address % VECTOR_BYTES:
                return
            kinds.append(kind)
            addresses.append(address)
        self._endpoint, self._keeper, self._out = endpoint, keeper, out
        self._arrays, self._addresses, self._key = arrays, addresses, (facts, *kinds)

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

        producers = [cupy.cuda.get_current_stream(device)]
        if self._has_tensors:
            producers.append(streams.of_torch(device))
        if stream is not None:
            stream = streams.as_stream(stream, device)
        else:
            first = self._arrays[0]
            stream = producers[0 if isinstance(first, (cupy.ndarray, Fp8Array)) else -1]
        others = [producer for producer in producers if producer.ptr != stream.ptr]
        if any(one.ptr and one.is_capturing() for one in (stream, *others)):
            return False

        endpoint.require_ready()
        cupy.cuda.runtime.setDevice(device)  # A new thread has no context yet.
        endpoint.order.join(stream, streams.NOT_CAPTURING)
        for producer in others:
            streams.follow(stream, producer)
        for launch in shortcut.launches:
            launch(stream)
        done = streams.new_event(stream)
        endpoint.order.record(stream, streams.NOT_CAPTURING, done)
        # As a Submission does, it leaves large arrays to their own stream's allocator.
        held = [self._out, *self._arrays] if others else shortcut.small(self._arrays, self._out)
        lifetimes.keep_until(done, [endpoint.memory, self._keeper, self._also_held, shortcut, held])
        return True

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
        self._sizes = [0 if a is None else getattr(a, "bytes", a).nbytes for a in arrays]
        # Not the result itself, which would then be freed only by the garbage collector.
        self.result = weakref.ref(out) if isinstance(out, Dispatched) else None
        self._written = [(view.address, view.nbytes) for view in work.outputs]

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
        spans = list(zip(addresses, self._sizes, strict=True))
        for start, nbytes in self._written if self.result else [spans.pop()]:
            for first, size in spans:
                if first < start + nbytes and start < first + size and size and nbytes:
                    return False
        for words, place, index in self._places:
            words[place] = addresses[index]
        self._addresses = addresses
        return True

    def small(self, arrays: Sequence[Any], out: Any) -> list[Any]:
        held = [a for a, size in zip(arrays, self._sizes, strict=True) if size <= ALWAYS_HELD_BYTES]
        is_small = self.result and self._written[0][1] <= ALWAYS_HELD_BYTES
        return [out, *held] if is_small else held
