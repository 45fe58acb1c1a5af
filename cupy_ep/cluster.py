"""Every rank in one process, on one GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .buffer import Buffer
from .calls import executor, health
from .calls.call import Allocator, Call
from .calls.combine import CombineCall, CombineWeightsCall
from .calls.dispatch import DispatchCall
from .calls.endpoint import Endpoint
from .calls.result import empty_result
from .calls.siblings import Siblings
from .calls.together import CallsTogether
from .compilers import untraced
from .config import Config, check_config, geometry_of, no_room_for_direct, out_of_memory
from .errors import ConfigMismatchError
from .plan.checks import check_choice
from .plan.formats import Options
from .plan.sizes import ceil_div
from .plan.steps import WHOLE_CALL, Schedule
from .results import Dispatched, Handle
from .runtime.devices import current_gpu
from .runtime.libraries import cupy
from .runtime.submission import Submission

# CUDA runs so many streams, or branches of a graph, side by side.
_MOST_RANKS_THAT_WAIT = 8
_ONE_ROUND = Schedule(rounds=1)


@untraced
class LocalCluster:
    """The same kernels as `Buffer` runs, with no launcher and no NVSHMEM: a put is a copy.

    Methods take and return a list, with an entry for each rank, wherever `Buffer` has an array or
    a handle. The ranks' sends and receives take turns, a window of tokens at a time, so that no
    kernel waits for another.

    Args:
        schedule: "lockstep" runs the ranks in turn on one stream, each with the whole GPU.
            "concurrent" runs them side by side, each on a stream and a share of the SMs. Up to
            eight then pass a call that is longer than the window in one launch each.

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
            raise out_of_memory(geometry_of(config, num_ranks), num_ranks) from None

        addresses = [buffer.data.ptr for buffer in memory]
        sharers = num_ranks if schedule == "concurrent" else 1
        self._endpoints = [
            Endpoint(config, gpu, rank, addresses, memory, sharers, nvshmem=False)
            for rank in range(num_ranks)
        ]
        if num_ranks > 1 and config.max_tokens > self._endpoints[0].geometry.window:
            siblings = Siblings(num_ranks)
            for endpoint in self._endpoints:
                endpoint.siblings = siblings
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
        global_scale: Any = None,
        expert_alignment: int | None = None,
        capacity: int | Sequence[int | None] | None = None,
        sync: bool = False,
        zero_unused: bool = False,
        num_tokens: Sequence[Any] | None = None,
        handle: Sequence[Handle] | None = None,
        out: Sequence[Dispatched] | None = None,
        allocator: Allocator | None = None,
        stream: Any = None,
    ) -> list[Dispatched]:
        """`Buffer.dispatch` on every rank. `capacity` and `global_scale` are one, or a list."""
        ranks = self._by_rank(
            capacity=self._for_each_rank(capacity),
            x=x,
            topk_idx=topk_idx,
            topk_weights=topk_weights,
            scales=scales,
            num_tokens=num_tokens,
            global_scale=self._for_each_rank(global_scale),
            handle=handle,
            out=out,
        )
        common = (layout, quantize, scale_format, scale_order, expert_alignment)
        arguments = [
            (inputs, (*common, rows), own_handle, own_out, sync, zero_unused, allocator)
            for rows, *inputs, own_handle, own_out in ranks
        ]
        return self._call("cupy_ep.dispatch", DispatchCall, arguments, stream, x, bool(sync))

    def combine(
        self,
        y: Sequence[Any],
        handle: Sequence[Handle],
        *,
        topk_weights: Sequence[Any] | None = None,
        bias: Sequence[Any] | None = None,
        weighted: bool = True,
        quantize: str | None = None,
        out: Sequence[Any] | None = None,
        allocator: Allocator | None = None,
        stream: Any = None,
    ) -> list[Any]:
        """`Buffer.combine` on every rank."""
        ranks = self._by_rank(y=y, handle=handle, topk_weights=topk_weights, bias=bias, out=out)
        arguments = [(*own, weighted, quantize, allocator, None) for own in ranks]
        return self._call("cupy_ep.combine", CombineCall, arguments, stream, y)

    def combine_weights(
        self,
        values: Sequence[Any],
        handle: Sequence[Handle],
        *,
        out: Sequence[Any] | None = None,
        allocator: Allocator | None = None,
        stream: Any = None,
    ) -> list[Any]:
        """`Buffer.combine_weights` on every rank."""
        ranks = self._by_rank(values=values, handle=handle, out=out)
        arguments = [(*own, allocator) for own in ranks]
        return self._call("cupy_ep.combine_weights", CombineWeightsCall, arguments, stream, values)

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
        allocator: Allocator | None = None,
    ) -> list[Dispatched]:
        """`Buffer.empty_dispatched` on every rank."""
        ranks = self._by_rank(capacity=self._for_each_rank(capacity), x=x, scales=scales)
        common = (layout, quantize, scale_format, scale_order, expert_alignment)
        share = _SharedMemory(len(ranks)) if direct else None
        try:
            return [
                empty_result(endpoint, Options(*common, rows), own_x, own_scales, share, allocator)
                for endpoint, (rows, own_x, own_scales) in zip(self._endpoints, ranks, strict=True)
            ]
        finally:
            # Even if only some ranks got theirs, all number the next one alike.
            made = self._endpoints[0].direct_results
            for endpoint in self._endpoints:
                endpoint.direct_results = made

    def check(self) -> None:
        """Waits for the GPU, and raises the error of the lowest rank that has one."""
        health.check(self._endpoints)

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
        """For each rank its entry of each list."""
        size = len(self._endpoints)
        for name, values in lists.items():
            if not isinstance(values, list | tuple | None):
                raise TypeError(
                    f"{name} must be a list, one entry a rank, got {type(values).__name__}"
                )
            if values is not None and len(values) != size:
                raise ValueError(f"{name} must have {size} entries, one a rank, got {len(values)}")
        columns = [values or [None] * size for values in lists.values()]
        return list(zip(*columns, strict=True))

    def _call(
        self,
        name: str,
        make: Callable[..., Call],
        by_rank: Sequence[tuple[Any, ...]],
        stream: Any,
        first: Any,
        pauses: bool = False,
    ) -> list[Any]:
        with Submission(self._gpu, name, stream, first[0] if first else None) as work:
            for endpoint in self._endpoints:
                endpoint.enter(work)

            def calls_on(schedule: Schedule) -> list[Call]:
                ranks = zip(self._endpoints, by_rank, strict=True)
                return [make(work, endpoint, *own, schedule) for endpoint, own in ranks]

            calls = calls_on(_ONE_ROUND)
            longest = max(call.program.plan.tokens for call in calls)
            if (rounds := ceil_div(longest, self._endpoints[0].geometry.window)) > 1:
                may_wait = 0 < len(self._side_streams) < _MOST_RANKS_THAT_WAIT and not pauses
                calls = calls_on(WHOLE_CALL if may_wait else Schedule(rounds=rounds))
            work.awaits_host = False  # All ranks' calls are here.
            return executor.run(work, CallsTogether(calls, self._side_streams))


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
