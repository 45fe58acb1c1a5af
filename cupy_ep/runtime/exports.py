"""The class of the CuPy arrays that calls return.

CuPy orders a read by the host or by another framework after its own current stream alone. But a
call may have run on another, and a consumer that is being captured must not wait for a stream
that is not.
"""

from functools import cache, cached_property, partial
from typing import Any

from ..compilers import untraced
from ..plan.plans import Description
from ..plan.sizes import FP8
from . import streams
from .captures import capture_of
from .footprints import Footprint
from .libraries import cupy
from .readings import of_results, read_result
from .timeline import timeline_of

_NO_ORDER = -1  # DLPack's stream for a consumer that needs none.


def _follow_calls(array: Any, stream: Any, *, may_write: bool) -> None:
    extent = Description(array.shape, "", array.itemsize, array.strides).extent
    capture = capture_of(stream)
    timeline = capture.timeline if capture else timeline_of(array.data.device_id)
    timeline.order(stream, Footprint.of_array(array.data.ptr, extent, may_write))


@cache
def result_type() -> Any:
    """Made on first use, since importing cupy_ep does not import CuPy."""

    class Result(cupy.ndarray):  # type: ignore[misc]
        # A result is passed back call after call, and only an assignment can change its shape.
        _reading = cached_property(read_result)
        _fp8_reading = cached_property(partial(read_result, dtype=FP8))

        def __setattr__(self, name: str, value: Any) -> None:
            for cached in ("_reading", "_fp8_reading"):
                self.__dict__.pop(cached, None)
            of_results.clear()
            super().__setattr__(name, value)

        def _current_stream(self) -> Any:
            return cupy.cuda.get_current_stream(self.data.device_id)

        @untraced
        def get(self, stream: Any = None, *args: Any, **options: Any) -> Any:
            _follow_calls(self, stream or self._current_stream(), may_write=False)
            return super().get(stream, *args, **options)

        @property
        def __cuda_array_interface__(self) -> Any:
            _follow_calls(self, self._current_stream(), may_write=True)
            return super().__cuda_array_interface__

        @untraced
        def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
            if stream != _NO_ORDER:
                consumer = streams.as_stream(stream or 0, self.data.device_id)
                _follow_calls(self, consumer, may_write=True)
                if capture_of(self._current_stream()) is not capture_of(consumer):
                    stream = _NO_ORDER
            return super().__dlpack__(stream=stream, **options)

    return Result
