"""One rank's endpoint for dispatch and combine."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from .calls import executor, health
from .calls.call import Allocator, Call
from .calls.combine import CombineCall, CombineWeightsCall
from .calls.dispatch import DispatchCall
from .calls.endpoint import Endpoint, cancelling
from .calls.result import empty_result
from .compilers import untraced
from .config import Config
from .errors import Error
from .group import Group
from .pending import Pending
from .plan.checks import check_choice
from .plan.formats import Options
from .plan.paths import Path
from .plan.status import lost_ranks
from .plan.steps import DEFERRED_CALL, SPLIT_CALL, WHOLE_CALL
from .results import Dispatched, Handle, Statistics
from .runtime.submission import Submission
from .runtime.symmetric import Reserve

_CALLS = ("dispatch", "start_dispatch", "combine", "start_combine", "combine_weights")


@untraced
class Buffer:
    """Making one is collective: every rank of the group does it, with the same config.

    All ranks must make the same sequence of dispatches and combines on it, eagerly or by replaying
    graphs. docs/api.md describes the arguments in full.
    """

    def __init__(self, group: Group, config: Config, *, reserve: Reserve | None = None) -> None:
        """Its memory comes from the group's `reserve`, if there is one with room."""
        if not isinstance(group, Group):
            raise TypeError(f"group must come from init or spawn, got {type(group).__name__}")
        self._endpoint = group._connect(config, reserve)
        self._group: Group | None = group

    @classmethod
    def _around(cls, endpoint: Endpoint) -> Buffer:
        buffer = cls.__new__(cls)
        buffer._endpoint, buffer._group = endpoint, None
        return buffer

    @property
    def config(self) -> Config:
        """With `ranks_per_node` filled in, if several nodes were detected."""
        return self._endpoint.config

    @property
    def local_experts(self) -> range:
        """The experts that this rank holds."""
        return self._endpoint.geometry.local_experts(self._endpoint.rank)

    @property
    def nbytes(self) -> int:
        """The GPU memory that this buffer takes, results not counted."""
        return self._endpoint.geometry.buffer_bytes

    def dispatch(
        self,
        x: Any,
        topk_idx: Any = None,
        topk_weights: Any = None,
        *,
        layout: str | None = None,
        quantize: str | None = None,
        scales: Any = None,
        scale_format: str = "float32",
        scale_order: str = "row",
        global_scale: Any = None,
        expert_alignment: int | None = None,
        capacity: int | None = None,
        sync: bool = False,
        zero_unused: bool = False,
        num_tokens: Any = None,
        handle: Handle | None = None,
        out: Dispatched | None = None,
        allocator: Allocator | None = None,
        stream: Any = None,
    ) -> Dispatched:
        """Sends each token to the ranks of its experts, and returns the tokens that came here.

        Args:
            x: [T, hidden] tokens, with T at most `max_tokens`.
            topk_idx: [T, top_k] int32 or int64 expert ids; -1 for none.
            topk_weights: [T, top_k] float32; ones by default.
            layout: "expert" (the default), "batched" or "rank".
            quantize: "fp8", "mxfp8" or "nvfp4" to cast in the send.
            scales: [T, any] scales, if `x` is already quantized.
            scale_format: Of the FP8 cast's scales: "float32", "power_of_two" or "ue8m0".
            scale_order: Of the result's scales in memory: "row" or "column".
            global_scale: A factor on `x` in the NVFP4 cast: a number, or a float32 on the GPU.
            expert_alignment: Each expert's rows start on a multiple of this; 1 by default.
            capacity: Rows of the result; the worst case by default.
            sync: Wait for the counts and return exactly sized arrays.
            zero_unused: Zero the rows that hold no token.
            num_tokens: An int32 on the GPU: only so many of the T tokens are sent.
            handle: Repeat that dispatch's routing and layout, in place of `topk_idx`.
            out: An earlier or empty result to write into, handle included.
            allocator: From a shape and a dtype's name, makes each array of a new result.
            stream: By default the current stream of the framework that owns `x`.
        """
        inputs = x, topk_idx, topk_weights, scales, num_tokens, global_scale
        options = layout, quantize, scale_format, scale_order, expert_alignment, capacity
        arguments = inputs, options, handle, out, sync, zero_unused, allocator
        return self._call("cupy_ep.dispatch", DispatchCall, arguments, stream, x)

    def start_dispatch(
        self,
        x: Any,
        topk_idx: Any = None,
        topk_weights: Any = None,
        *,
        layout: str | None = None,
        quantize: str | None = None,
        scales: Any = None,
        scale_format: str = "float32",
        scale_order: str = "row",
        global_scale: Any = None,
        expert_alignment: int | None = None,
        capacity: int | None = None,
        sync: bool = False,
        zero_unused: bool = False,
        num_tokens: Any = None,
        handle: Handle | None = None,
        out: Dispatched | None = None,
        allocator: Allocator | None = None,
        stream: Any = None,
    ) -> Pending[Dispatched]:
        """The send of `dispatch`. The buffer takes no other call until `wait()`."""
        inputs = x, topk_idx, topk_weights, scales, num_tokens, global_scale
        options = layout, quantize, scale_format, scale_order, expert_alignment, capacity
        arguments = inputs, options, handle, out, sync, zero_unused, allocator
        return self._call("cupy_ep.start_dispatch", DispatchCall, arguments, stream, x, True)

    def combine(
        self,
        y: Any,
        handle: Handle,
        *,
        topk_weights: Any = None,
        bias: Any = None,
        weighted: bool = True,
        quantize: str | None = None,
        out: Any = None,
        allocator: Allocator | None = None,
        stream: Any = None,
    ) -> Any:
        """Brings the experts' outputs home and returns each token's sum, [T, hidden].

        Args:
            y: The experts' outputs, row for row with the dispatch's `x`, in the config's dtype.
            handle: That dispatch's handle.
            topk_weights: [T, top_k] float32 in place of the dispatch's; exact reduction only.
            bias: [T, hidden] to add before rounding, or a tuple of two.
            weighted: If False, a token's rows are only summed.
            quantize: "fp8" for the rows to cross the link as e4m3.
            out: [T, hidden] to write into.
            allocator: Makes `out` if that is None, from a shape and a dtype's name.
            stream: By default the current stream of the framework that owns `y`.
        """
        arguments = y, handle, topk_weights, bias, out, weighted, quantize, allocator, None
        return self._call("cupy_ep.combine", CombineCall, arguments, stream, y)

    def start_combine(
        self,
        y: Any,
        handle: Handle,
        *,
        topk_weights: Any = None,
        bias: Any = None,
        weighted: bool = True,
        quantize: str | None = None,
        out: Any = None,
        allocator: Allocator | None = None,
        stream: Any = None,
    ) -> Pending[Any]:
        """The send of `combine`. The buffer takes no other call until `wait()`."""
        arguments = y, handle, topk_weights, bias, out, weighted, quantize, allocator, None
        return self._call("cupy_ep.start_combine", CombineCall, arguments, stream, y, True)

    def combine_weights(
        self,
        values: Any,
        handle: Handle,
        *,
        out: Any = None,
        allocator: Allocator | None = None,
        stream: Any = None,
    ) -> Any:
        """Brings a number for each row home, such as its weight's gradient: float32 [T, top_k].

        Args:
            values: float32, entry for entry with the dispatch's `topk_weights`.
            handle: That dispatch's handle.
            out: [T, top_k] to write into.
            allocator: Makes `out` if that is None, from a shape and a dtype's name.
            stream: By default the current stream of the framework that owns `values`.
        """
        arguments = values, handle, out, allocator
        return self._call("cupy_ep.combine_weights", CombineWeightsCall, arguments, stream, values)

    def path(self, call: str, /, *args: Any, **options: Any) -> Path:
        """The way that a call would take, and why. Nothing is sent, allocated or compiled.

        Args:
            call: The name of one of the five calls above; the other arguments are that call's.
        """
        check_choice("call", call, _CALLS)
        return getattr(_Rehearsal._around(self._endpoint), call)(*args, **options)

    def empty_dispatched(
        self,
        x: Any = None,
        *,
        layout: str | None = None,
        quantize: str | None = None,
        scales: Any = None,
        scale_format: str = "float32",
        scale_order: str = "row",
        expert_alignment: int | None = None,
        capacity: int | None = None,
        direct: bool = False,
        allocator: Allocator | None = None,
    ) -> Dispatched:
        """An `out=` for dispatches with these arguments. Only shapes and dtypes are read from `x`
        and `scales`, which are needed only for tokens that are already quantized.

        A `direct` result lies in symmetric memory, so that peers write rows straight into it, and
        has a `y` for the experts' outputs. Making one is collective, with the same arguments.
        """
        options = Options(layout, quantize, scale_format, scale_order, expert_alignment, capacity)
        if not direct:
            return empty_result(self._endpoint, options, x, scales, None, allocator)
        if self._group is None:
            raise Error("in a LocalCluster, direct results come from its own empty_dispatched")
        with self._group._together("making a direct result", self.config.timeout):
            return empty_result(self._endpoint, options, x, scales, self._group._share, allocator)

    def check(self) -> None:
        """Waits for the GPU, and raises what went wrong on it since the last check."""
        health.check([self._endpoint])

    def poll(self) -> None:
        """Raises if the GPU has so far lost a peer or met a different call. Never waits."""
        self._endpoint.require_open()
        self._endpoint.require_peers()

    @property
    def masked_ranks(self) -> list[int]:
        """The peers that this rank has so far stopped exchanging with. Never waits."""
        return lost_ranks(self._endpoint.status)

    def mask(self, ranks: Iterable[int]) -> None:
        """Goes on without `ranks` until `reset`; without all others, if this rank is among them.

        Needs `on_timeout="mask"`. Not collective. Ends any wait for them, and waits for the GPU.
        """
        health.mask([self._endpoint], ranks)

    def reset(self) -> None:
        """Brings every rank back, after masks or errors. Collective, and waits for the GPU.

        A call that was only started is dropped. Graphs and results stay valid.
        A handle serves `combine` again once a dispatch refills it.
        """
        if self._group is None:
            raise Error("in a LocalCluster, all ranks are reset by its own reset()")
        self._group._reset(self._endpoint)

    def statistics(self, *, clear: bool = False, stream: Any = None) -> Statistics:
        """A copy of the sums after the calls so far, which `clear` then zeroes. Never waits."""
        return health.statistics(self._endpoint, clear, stream)

    def close(self) -> None:
        """Waits for the GPU and gives up the memory. Not collective; a second call does nothing.

        It warns of an error that no `check` has raised.
        """
        if not self._endpoint.is_closed:
            self._endpoint.gpu.synchronize("close()", cancelling([self._endpoint]))
            self._endpoint.close()

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, exception_type: object, *details: object) -> None:
        if exception_type is not None:
            self._endpoint.cancel_waits()
        self.close()

    def _call(
        self,
        name: str,
        make: Callable[..., Call],
        arguments: tuple[Any, ...],
        stream: Any,
        first: Any,
        is_split: bool = False,
    ) -> Any:
        endpoint = self._endpoint
        with Submission(endpoint.gpu, name, stream, first) as work:
            endpoint.enter(work)
            schedule = WHOLE_CALL
            if is_split:
                is_deferred = endpoint.siblings and endpoint.siblings.have_long_calls
                schedule = DEFERRED_CALL if is_deferred else SPLIT_CALL
            call = make(work, endpoint, *arguments, schedule)
            if endpoint.awaits_host:
                endpoint.load_counterparts()
            return Pending(work, call, first) if is_split else executor.run(work, call)


class _Rehearsal(Buffer):
    """Its calls stop when they have their plans, and return the paths."""

    def _call(
        self,
        name: str,
        make: Callable[..., Call],
        arguments: tuple[Any, ...],
        stream: Any,
        first: Any,
        is_split: bool = False,
    ) -> Any:
        self._endpoint.require_open()
        with Submission(self._endpoint.gpu, "cupy_ep.path", stream, first) as work:
            schedule = SPLIT_CALL if is_split else WHOLE_CALL
            return make(work, self._endpoint, *arguments, schedule).program.plan.path
