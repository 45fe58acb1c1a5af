"""The class of the CuPy arrays that calls return.

CuPy orders a DLPack consumer after its own current stream. But a call may have run on another
framework's, and a consumer that is being captured must not wait for a stream that is not.
"""

from functools import cache
from typing import Any

from . import streams
from .libraries import cupy

_NO_ORDER = -1  # DLPack's stream for a consumer that needs none.


@cache
def result_type() -> Any:
    """Made on first use, since importing cupy_ep does not import CuPy."""

    class Result(cupy.ndarray):  # type: ignore[misc]
        _order: streams.CallOrder | None = None  # Of the calls that may have written it.

        def __array_finalize__(self, parent: Any) -> None:
            self._order = getattr(parent, "_order", None)

        def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
            if stream != _NO_ORDER:
                consumer = streams.as_stream(stream or 0, self.data.device_id)
                capture, _ = streams.capture_of(consumer)
                if self._order is not None:
                    self._order.join(consumer, capture)
                if streams.capture_of(cupy.cuda.get_current_stream())[0] != capture:
                    stream = _NO_ORDER
            return super().__dlpack__(stream=stream, **options)

    return Result
