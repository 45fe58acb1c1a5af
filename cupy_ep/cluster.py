"""Every rank in one process, on one GPU."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from .buffer import Buffer
from .calls import health
from .calls.combine import CombineCall, CombineWeightsCall
from .calls.dispatch import DispatchCall
from .calls.endpoint import Call, Endpoint
from .calls.result import Options, empty_result
from .config import Config, check_config, no_room_for_direct, out_of_memory
from .errors import ConfigMismatchError
from .plan.checks import check_choice
from .plan.constants import JUNCTION
from .plan.kernels import Phase
from .results import Dispatched, Handle
from .runtime.devices import current_gpu
from .runtime.libraries import cupy
from .runtime.ranges import annotated
from .runtime.streams import forked
from .runtime.submission import Submission


class LocalCluster:
    """The same kernels as `Buffer` runs, with no launcher and no NVSHMEM: a put is a copy.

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
            Endpoint(config, gpu, rank, addresses, memory, sharers, nvshmem=False)
            for rank in range(num_ranks)
        ]
        self._side_streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(sharers - 1)]
        self.buffers = [Buffer._around(endpoint) for endpoint in self._endpoints]
        gpu.synchronize("making a LocalCluster")

    @annotated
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
            capacity=self._for_each_rank(capacity),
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

    @annotated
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

    @annotated
    def combine_weights(
        self,
        values: Sequence[Any],
        handle: Sequence[Handle],
        *,
        out: Sequence[Any] | None = None,
        stream: Any = None,
    ) -> list[Any]:
        """`Buffer.combine_weights` on every rank."""
        ranks = self._by_rank(values=values, handle=handle, out=out)
        with Submission(self._gpu, stream, values[0] if values else None) as work:
            calls = [CombineWeightsCall(endpoint, work, *arrays) for endpoint, *arrays in ranks]
            return self._run(work, calls)

    def empty_dispatched(
        self,
        x: Sequence[Any] | None = None,
        *,
        layout: str | None = None,
        quantize: str | None = None,
        scales: Sequence[Any] | None = None,
        scale_format: str = "float32",
        scale_order: str = "row",
        expert_alignment: int | None = None,
        capacity: int | Sequence[int | None] | None = None,
        direct: bool = False,
    ) -> list[Dispatched]:
        """`Buffer.empty_dispatched` on every rank."""
        ranks = self._by_rank(capacity=self._for_each_rank(capacity), x=x, scales=scales)
        common = (layout, quantize, scale_format, scale_order, expert_alignment)
        share = _SharedMemory(len(ranks)) if direct else None
        try:
            return [
                empty_result(endpoint, Options(*common, rows), own_x, own_scales, share)
                for endpoint, rows, own_x, own_scales in ranks
            ]
        finally:
            # Even if only some ranks got theirs, all number the next one alike.
            made = self._endpoints[0].direct_results
            for endpoint in self._endpoints:
                endpoint.direct_results = made

    def check(self) -> None:
        """Waits for the GPU, and raises the error of the lowest rank that has one."""
        self._endpoints[0].require_open()
        self._gpu.synchronize("check()")
        for error in [endpoint.take_error() for endpoint in self._endpoints]:
            if error:
                raise error

    def poll(self) -> None:
        """`Buffer.poll` on every rank."""
        for buffer in self.buffers:
            buffer.poll()

    def mask(self, ranks: Iterable[int]) -> None:
        """`Buffer.mask` on every rank."""
        health.mask(self._endpoints, ranks)

    def reset(self) -> None:
        """`Buffer.reset` on every rank."""
        health.restart(self._endpoints, [*map(health.settle, self._endpoints)])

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

    def _for_each_rank(self, value: Any) -> Sequence[Any]:
        return value if isinstance(value, list | tuple) else [value] * len(self._endpoints)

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
        if len({len(call.steps.sends) for call in calls}) > 1:
            raise ValueError("out must be direct on all ranks or on none, got a mix")
        ends = [JUNCTION.launch(1, unused=0)] if self._side_streams and work.is_captured else []
        work.launch(*ends)
        # Phase by phase, since CUDA may run a graph's branches one after another, and a receive
        # that came before another rank's send would then wait in vain.
        for phase in zip(*(call.steps.sends + call.steps.awaits for call in calls), strict=True):
            self._launch(work, phase)
        self._launch(work, [[call.receive(work)] for call in calls])
        work.launch(*ends)
        return [call.result for call in calls]

    def _launch(self, work: Submission, by_rank: Sequence[Phase]) -> None:
        if not self._side_streams:
            for launches in by_rank:
                work.launch(*launches)
            return
        # Launched early, a few blocks would crowd onto the first SMs to come free.
        fills_gpu = self._endpoints[0].config.num_sms is None
        with forked(work.stream, self._side_streams) as streams:
            for stream, launches in zip(streams, by_rank, strict=True):
                for number, launch in enumerate(launches):
                    self._gpu.launch(launch, stream, early=number > 0 or fills_gpu)


class _SharedMemory:
    """Stands in for NVSHMEM: the first rank to ask allocates for all."""

    def __init__(self, num_ranks: int) -> None:
        self._num_ranks = num_ranks
        self._description = ""
        self._arrays: list[Any] = []

    def __call__(self, description: str, nbytes: int) -> tuple[list[int], Any]:
        if not self._arrays:
            self._description = description
            try:
                self._arrays = [cupy.empty(nbytes, "uint8") for _ in range(self._num_ranks)]
            except MemoryError:
                raise no_room_for_direct(description, nbytes, self._num_ranks) from None
        if description != self._description:
            raise ConfigMismatchError(
                f"the ranks' direct results differ: {self._description}, and {description}"
            )
        return [array.data.ptr for array in self._arrays], self._arrays
