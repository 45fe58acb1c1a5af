"""Prepares one rank's dispatch."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..errors import Error
from ..plan.checks import check_array
from ..plan.exchange import Tokens
from ..plan.formats import Payload, ResultFormat, Rows, result_arrays
from ..plan.kernels import Launch
from ..results import Dispatched, Handle
from ..runtime.arrays import View, new_array, new_column_major
from ..runtime.libraries import cupy
from ..runtime.submission import Submission
from .endpoint import Endpoint


class Options(NamedTuple):
    """The arguments that decide a result's format. None leaves one to a handle, or the default."""

    layout: str | None
    quantize: str | None
    scale_format: str
    scale_order: str
    expert_alignment: int | None
    capacity: int | None

    def choose(
        self, endpoint: Endpoint, x: View | None, scales: View | None, like: Handle | None
    ) -> ResultFormat:
        geometry = endpoint.geometry
        defaults: tuple[Any, ...] = ("expert", 1, None)
        if like is not None:
            rows = like._form.rows
            defaults = (rows.layout, rows.alignment, rows.capacity)
        asked = {name: getattr(self, name) for name in ("layout", "expert_alignment", "capacity")}
        chosen = []
        for (name, value), default in zip(asked.items(), defaults, strict=True):
            if like is not None and value not in (None, default):
                raise ValueError(f"{name} must be {default!r}, as in handle or out, got {value!r}")
            chosen.append(default if value is None else value)
        form = ResultFormat(
            Payload.choose(geometry, x, scales, self.quantize, self.scale_format),
            Rows.choose(geometry, endpoint.rank, *chosen),
            self.scale_order,
        )
        form.check()
        return form


def new_handle(endpoint: Endpoint, work: Submission, form: ResultFormat) -> Handle:
    routing = cupy.empty(endpoint.geometry.routing_offsets["end"] // 4, "int32")
    work.own(routing)
    return Handle(endpoint.identity, form, routing)


def new_result(
    endpoint: Endpoint, work: Submission, handle: Handle
) -> tuple[Dispatched, dict[str, int]]:
    """Also the address of each array."""
    form, arrays = handle._form, {}
    for name, spec in result_arrays(endpoint.geometry, endpoint.rank, form).items():
        if name == "scales" and form.scale_order == "column":
            arrays[name] = new_column_major(spec, form.scale_column_stride)
        else:
            arrays[name] = new_array(spec)
    addresses = {name: work.own(array) for name, array in arrays.items()}
    return Dispatched(**arrays, handle=handle), addresses


class DispatchCall:
    def __init__(
        self,
        endpoint: Endpoint,
        work: Submission,
        options: Options,
        sync: bool,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        scales: Any,
        num_tokens: Any,
        handle: Any,
        out: Any,
    ) -> None:
        endpoint.require_ready()
        if sync and work.is_captured:
            raise Error("sync=True waits for the GPU, so it cannot be part of a capture")
        if sync and out is not None:
            raise ValueError("out must be None with sync=True, which sizes the result itself")
        if handle is not None:
            endpoint.check_handle("handle", handle, filled=True)
        if out is not None:
            if not isinstance(out, Dispatched):
                raise TypeError(f"out must be a Dispatched, got {type(out).__name__}")
            endpoint.check_handle("out", out.handle, filled=False)
        endpoint.enter(work)
        self._endpoint, self._sync = endpoint, sync

        given = {"topk_idx": topk_idx, "topk_weights": topk_weights, "num_tokens": num_tokens}
        inputs = {"x": work.input("x", x)}
        if scales is not None:
            inputs["scales"] = work.input("scales", scales)
        inputs |= {k: work.input(k, v, any_offset=True) for k, v in given.items() if v is not None}
        like = handle or (out and out.handle)
        form = options.choose(endpoint, inputs["x"], inputs.get("scales"), like)
        tokens = self._check_tokens(work, inputs, handle)

        self._addresses: dict[str, int] = {}
        if out is None:
            self._handle = new_handle(endpoint, work, form)
            if not sync:
                self.result, self._addresses = new_result(endpoint, work, self._handle)
        else:
            self._addresses = self._check_out(work, out, form, inputs)
            self.result, self._handle = out, out.handle
            work.hold(out.handle._routing)
        self._count = tokens.rows
        self._routing: int = self._handle._routing.data.ptr

        self.send = endpoint.planner.dispatch_send(form, tokens, self._routing)
        self._receive = endpoint.planner.dispatch_receive(form, self._addresses, self._routing)
        work.load(self.send, self._receive)

    def receive(self, work: Submission) -> Launch:
        handle = self._handle
        handle._num_tokens = self._count
        if not self._sync:
            return self._receive

        # With no arrays yet, the receive that was planned only counts.
        work.launch(self._receive)
        needed = int(handle._routing[:1].get()[0])
        self._endpoint.require_peers()
        rows = handle._form.rows
        if rows.layout != "batched":
            handle._form = handle._form._replace(rows=rows.resized(min(needed, rows.capacity)))
        self.result, addresses = new_result(self._endpoint, work, handle)
        return self._endpoint.planner.dispatch_receive(handle._form, addresses, self._routing)

    def _check_tokens(
        self, work: Submission, inputs: dict[str, View], handle: Handle | None
    ) -> Tokens:
        geometry = self._endpoint.geometry
        count = inputs["x"].shape[0]
        if count > geometry.max_tokens:
            raise ValueError(
                f"x must have at most max_tokens={geometry.max_tokens} rows, got {count}"
            )
        for name, shape, dtypes in (
            ("topk_idx", (count, geometry.top_k), ("int32", "int64")),
            ("topk_weights", (count, geometry.top_k), ("float32",)),
            ("num_tokens", (1,), ("int32",)),
        ):
            if name in inputs:
                check_array(name, inputs[name].at_least_1d(), shape, dtypes)
        x, scales, ids, weights, live_count = (
            inputs[name].address if name in inputs else 0
            for name in ("x", "scales", "topk_idx", "topk_weights", "num_tokens")
        )

        if handle is None:
            if "topk_idx" not in inputs:
                raise TypeError("dispatch needs topk_idx or handle, got neither")
            wide = inputs["topk_idx"].dtype == "int64"
            return Tokens(count, x, scales, ids, wide, weights, live_count)
        if "topk_idx" in inputs or "num_tokens" in inputs:
            raise ValueError("topk_idx and num_tokens must be None with handle, which has both")
        if count != handle._num_tokens:
            raise ValueError(f"x must have the handle's {handle._num_tokens} rows, got {count}")
        work.hold(handle._routing)
        return Tokens.routed_as(geometry, handle._routing.data.ptr, count, x, scales, weights)

    def _check_out(
        self, work: Submission, out: Dispatched, form: ResultFormat, inputs: dict[str, View]
    ) -> dict[str, int]:
        if out.handle._form != form:
            raise ValueError(f"out must have this call's format, {form}, got {out.handle._form}")
        addresses = {}
        for field, spec in result_arrays(
            self._endpoint.geometry, self._endpoint.rank, form
        ).items():
            name, array = f"out.{field}", getattr(out, field)
            if field == "scales" and form.scale_order == "column":
                view = work.view(name, array)
                view.require_column_major(name, form.scale_column_stride)
            else:
                view = work.output(name, array)
            check_array(name, view, spec.shape, (spec.dtype,))
            view.require_apart(name, inputs)
            addresses[field] = view.address
        return addresses
