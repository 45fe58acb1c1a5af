"""One call's work on one stream: its arrays, its launches, and what has to outlive it."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from ..plan.checks import check_array
from ..plan.formats import ArraySpec
from ..plan.kernels import Launch
from ..plan.sizes import VECTOR_BYTES
from . import lifetimes, streams
from .arrays import View, contiguous_copy, new_array, view_of
from .devices import Gpu
from .exports import result_type
from .libraries import checked, cupy, driver

# An array that a call uses is held until the GPU is done with it, in case its memory belongs to
# another stream. Larger ones are held only if that is known to be so: a host that runs many layers
# ahead would otherwise pin a worst-case result for each.
ALWAYS_HELD_BYTES = 64 << 20

# Set by an adapter whose framework keeps its own graphs' memory valid.
memory_is_borrowed = ContextVar("memory_is_borrowed", default=False)


class Submission:
    """A context manager. Inside it the GPU and the stream are CuPy's current ones."""

    def __init__(self, gpu: Gpu, stream: Any, like: Any = None) -> None:
        """Without a `stream`, work goes where the framework that owns `like` puts its own."""
        self.gpu = gpu
        self.stream: Any = None
        self.outputs: list[View] = []
        self._requested = stream, like
        self._buffers: list[Any] = []
        self._held: list[Any] = []
        self._safe_on_this_stream: list[Any] = []
        self._orders: list[streams.CallOrder] = []
        self._followed: set[int] = set()
        self._first_stream: Any = None

    def __enter__(self) -> Submission:
        runtime = cupy.cuda.runtime
        self._outer_device = runtime.getDevice()
        runtime.setDevice(self.gpu.index)  # Even if it is current: a new thread has no context.
        try:
            self._choose_stream()
        except BaseException:
            runtime.setDevice(self._outer_device)
            raise
        # In the strict modes of capture, such as PyTorch's, an allocation would end the capture.
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._outer_mode = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
        self.stream.__enter__()
        return self

    def _choose_stream(self) -> None:
        stream, like = self._requested
        self._cupy_stream = cupy.cuda.get_current_stream()
        if stream is None:
            self.stream = streams.default_for(like, self.gpu.index)
        else:
            self.stream = streams.as_stream(stream, self.gpu.index)
        self.capture, self._graph = streams.capture_of(self.stream)
        if self._first_stream is not None and self._first_stream.ptr != self.stream.ptr:
            self._held += self._safe_on_this_stream

    def __exit__(self, *exception: object) -> None:
        try:
            event = streams.new_event(self.stream)
            for order in self._orders:
                order.record(self.stream, self.capture, event)
            if self.is_captured:
                kept = lifetimes.kept_with_graph(self.capture, self._graph)
                kept += self._buffers
                if not memory_is_borrowed.get():
                    kept += self._held + self._safe_on_this_stream
            else:
                lifetimes.keep_until(event, self._held + self._buffers)
        finally:
            self.stream.__exit__(None, None, None)
            checked(driver.cuThreadExchangeStreamCaptureMode(self._outer_mode))
            if self._outer_device != self.gpu.index:
                cupy.cuda.runtime.setDevice(self._outer_device)

    @property
    def is_captured(self) -> bool:
        return self.capture != streams.NOT_CAPTURING

    def join(self, order: streams.CallOrder, buffer: Any) -> None:
        """Follows a buffer's earlier calls, and holds its memory."""
        order.join(self.stream, self.capture)
        self._orders.append(order)
        self._buffers.append(buffer)

    def hold_in_graph(self, owner: Any) -> None:
        self._safe_on_this_stream.append(owner)

    def hold(self, owner: Any) -> None:
        self._held.append(owner)

    def sequel(self) -> Submission:
        """A submission for the rest of a call that was split in two."""
        sequel = Submission(self.gpu, *self._requested)
        sequel._held += self._held
        sequel._safe_on_this_stream += self._safe_on_this_stream
        sequel._first_stream = self.stream
        return sequel

    def view(self, name: str, array: Any) -> View:
        """The array as it lies, after the work that its framework has enqueued so far."""
        is_cupy = isinstance(getattr(array, "bytes", array), cupy.ndarray)
        producer = self._cupy_stream if is_cupy else streams.producer_of(array, self.gpu.index)
        view = view_of(name, array, self._dlpack_stream() if producer is None else -1)
        if view.device not in (None, self.gpu.index):
            place = f"GPU {view.device}" if view.device >= 0 else "the host"
            raise ValueError(f"{name} must be on GPU {self.gpu.index}, got an array on {place}")

        same_stream = producer is not None and producer.ptr == self.stream.ptr
        if producer is not None and not same_stream and producer.ptr not in self._followed:
            self._followed.add(producer.ptr)
            if streams.capture_of(producer)[0] == self.capture:
                streams.follow(self.stream, producer)
        if same_stream and view.nbytes > ALWAYS_HELD_BYTES:
            self._safe_on_this_stream.append(view.owner)
        else:
            self.hold(view.owner)
        return view

    def _dlpack_stream(self) -> int:
        """For a producer whose own stream is unknown to order its work before."""
        # A captured stream would draw the producer into the capture, and JAX refuses -1.
        return self.gpu.idle_stream.ptr if self.is_captured else self.stream.ptr or 1

    def input(self, name: str, array: Any, *, any_offset: bool = False) -> View:
        """Contiguous and on a vector boundary (unless `any_offset`), by a copy if need be."""
        view = self.view(name, array)
        if not view.is_dense(view.item_bytes if any_offset else VECTOR_BYTES):
            view = contiguous_copy(view)
            self.hold(view.owner)
        return view

    def output(self, name: str, array: Any) -> View:
        view = self.view(name, array)
        if not view.is_dense(VECTOR_BYTES):
            raise ValueError(
                f"{name} must be contiguous and aligned to {VECTOR_BYTES} bytes, "
                f"got strides {view.strides} at address {view.address:#x}"
            )
        self.outputs.append(view)
        return view

    def result(self, out: Any, spec: ArraySpec, inputs: Mapping[str, View]) -> tuple[Any, int]:
        """The caller's `out`, checked, or else a new array; and its address."""
        if out is None:
            out = new_array(spec)
            return out, self.own(out)
        view = self.output("out", out)
        check_array("out", view, spec.shape, (spec.dtype,))
        view.require_apart("out", inputs)
        return out, view.address

    def own(self, array: Any, order: streams.CallOrder | None = None) -> int:
        """The address of a CuPy array that was allocated in this submission.

        Other frameworks that take it will follow `order`, or else this submission.
        """
        array = getattr(array, "bytes", array)
        # Outside a capture, CuPy's pool reuses the memory only for later work on this stream.
        self.hold_in_graph(array)
        if isinstance(array, result_type()):
            self._orders = self._orders or [streams.CallOrder()]
            array._order = order or self._orders[-1]
        return array.data.ptr

    def load(self, launches: list[Launch]) -> None:
        for launch in launches:
            self.gpu.load(launch.kernel)

    def launch(self, *launches: Launch) -> None:
        for launch in launches:
            self.gpu.launch(launch, self.stream)
