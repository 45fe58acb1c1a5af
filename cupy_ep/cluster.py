"""Every rank in one process, on one GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .buffer import Buffer
from .calls.combine import CombineCall
from .calls.dispatch import DispatchCall, Options
from .calls.endpoint import Call, Endpoint
from .config import Config, check_config, out_of_memory
from .plan.checks import check_choice
from .plan.kernels import Launch
from .results import Dispatched, Handle
from .runtime.devices import current_gpu
from .runtime.libraries import cupy
from .runtime.streams import new_event
from .runtime.submission import Submission


class LocalCluster:
    """The same kernels as `Buffer` runs, with no launcher and no NVSHMEM.

    Methods take and return a list, with an entry for each rank, wherever `Buffer` has an array or
    a handle. Every send of a call finishes before any of its receives starts.

    Args:
        schedule: "lockstep" runs the ranks in turn on one stream, each with the whole GPU.
            "concurrent" runs them side by side, each on a stream and a share of the SMs.

    Attributes:
        buffers: Each rank's `Buffer`.
    """

    def __init__(self, config: Config, num_ranks: int, *, schedule: str = "lockstep") -> None:
        check_config(config)
        check_choice("schedule", schedule, ("lockstep", "concurrent"))
        nbytes = config.buffer_bytes(num_ranks)
        self._gpu = gpu = current_gpu()
        gpu.synchronize("making a LocalCluster")
        try:
            memory = [cupy.empty(nbytes, "uint8") for _ in range(num_ranks)]
        except MemoryError:
            raise out_of_memory(config, num_ranks, num_ranks) from None

        addresses = [buffer.data.ptr for buffer in memory]
        sharers = num_ranks if schedule == "concurrent" else 1
        self._endpoints = [
            Endpoint(config, gpu, rank, addresses, memory, sharers) for rank in range(num_ranks)
        ]
        self._side_streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(sharers - 1)]
        self.buffers = [Buffer._around(endpoint) for endpoint in self._endpoints]
        gpu.synchronize("making a LocalCluster")

    def dispatch(
        self,
        x: Sequence[Any],
        topk_idx: Sequence[Any] | None = None,
        topk_weights: Sequence[Any] | None = None,
        *,
        layout: str | None = None,
        quantize: str | None = None,
        scales: Sequence[Any] | None = None,
        scale_format: str = "float32",
        scale_order: str = "row",
        expert_alignment: int | None = None,
        capacity: int | Sequence[int | None] | None = None,
        sync: bool = False,
        num_tokens: Sequence[Any] | None = None,
        handle: Sequence[Handle] | None = None,
        out: Sequence[Dispatched] | None = None,
        stream: Any = None,
    ) -> list[Dispatched]:
        """`Buffer.dispatch` on every rank. `capacity` is one number, or a list."""
        ranks = self._by_rank(
            capacity=capacity
            if isinstance(capacity, list | tuple)
            else [capacity] * len(self.buffers),
            x=x,
            topk_idx=topk_idx,
            topk_weights=topk_weights,
            scales=scales,
            num_tokens=num_tokens,
            handle=handle,
            out=out,
        )
        common = (layout, quantize, scale_format, scale_order, expert_alignment)
        with Submission(self._gpu, stream, x[0] if x else None) as work:
            calls = [
                DispatchCall(endpoint, work, Options(*common, rows), sync, *arrays)
                for endpoint, rows, *arrays in ranks
            ]
            return self._run(work, calls)

    def combine(
        self,
        y: Sequence[Any],
        handle: Sequence[Handle],
        *,
        topk_weights: Sequence[Any] | None = None,
        bias: Sequence[Any] | None = None,
        out: Sequence[Any] | None = None,
        stream: Any = None,
    ) -> list[Any]:
        """`Buffer.combine` on every rank."""
        ranks = self._by_rank(y=y, handle=handle, topk_weights=topk_weights, bias=bias, out=out)
        with Submission(self._gpu, stream, y[0] if y else None) as work:
            calls = [CombineCall(endpoint, work, *arrays) for endpoint, *arrays in ranks]
            return self._run(work, calls)

    def check(self) -> None:
        """Waits for the GPU, and raises the error of the lowest rank that has one."""
        self._endpoints[0].require_open()
        self._gpu.synchronize("check()")
        for error in [endpoint.take_error() for endpoint in self._endpoints]:
            if error:
                raise error

    def close(self) -> None:
        for buffer in self.buffers:
            buffer.close()

    def __enter__(self) -> LocalCluster:
        return self

    def __exit__(self, exception_type: object, *details: object) -> None:
        if exception_type is not None:
            for endpoint in self._endpoints:
                endpoint.cancel_waits()
        self.close()

    def _by_rank(self, **lists: Any) -> list[tuple[Any, ...]]:
        """For each rank its endpoint, then its entry of each list."""
        size = len(self._endpoints)
        for name, values in lists.items():
            if not isinstance(values, list | tuple | None):
                raise TypeError(
                    f"{name} must be a list, one entry a rank, got {type(values).__name__}"
                )
            if values is not None and len(values) != size:
                raise ValueError(f"{name} must have {size} entries, one a rank, got {len(values)}")
        columns = [values or [None] * size for values in lists.values()]
        return list(zip(self._endpoints, *columns, strict=True))

    def _run(self, work: Submission, calls: Sequence[Call]) -> list[Any]:
        # Two phases, since CUDA may run a graph's branches one after another, and a receive that
        # came before another rank's send would then wait in vain.
        self._launch(work, [call.send for call in calls])
        self._launch(work, [call.receive(work) for call in calls])
        return [call.result for call in calls]

    def _launch(self, work: Submission, launches: Sequence[Launch]) -> None:
        if not self._side_streams:
            for launch in launches:
                work.launch(launch)
            return
        fork = new_event(work.stream)
        work.launch(launches[0])
        for stream, launch in zip(self._side_streams, launches[1:], strict=True):
            stream.wait_event(fork)
            self._gpu.launch(launch, stream)
            work.stream.wait_event(new_event(stream))
