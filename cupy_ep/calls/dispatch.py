"""Prepares one rank's dispatch."""

from __future__ import annotations

from typing import Any

from ..errors import Error
from ..plan.checks import check_array
from ..plan.exchange import Tokens
from ..plan.formats import ResultFormat, result_arrays
from ..plan.kernels import Launch
from ..results import Dispatched, Handle
from ..runtime.arrays import View
from ..runtime.libraries import cupy
from ..runtime.submission import Submission
from .endpoint import Endpoint
from .result import Options, new_handle, new_result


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
        *,
        may_wait: bool = True,
    ) -> None:
        """Unless the send `may_wait` for peers, even a direct result is filled from the inbox."""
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
            work.hold(out.handle)
        self._count = tokens.rows
        self._routing: int = self._handle._routing.data.ptr

        planner = endpoint.planner
        direct = self._handle._direct.plan if self._handle._direct and may_wait else None
        scratch_bytes = planner.scratch_bytes(tokens.rows)
        self.scratch = cupy.empty(scratch_bytes, "uint8") if scratch_bytes else None
        scratch = work.own(self.scratch) if scratch_bytes else 0
        self.steps = planner.dispatch(form, tokens, self._addresses, self._routing, scratch, direct)
        work.load(self.steps.launches)

    def receive(self, work: Submission) -> Launch:
        handle = self._handle
        handle._num_tokens = self._count
        if not self._sync:
            return self.steps.receive

        # With no arrays yet, the receive that was planned only counts.
        work.launch(self.steps.receive)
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
        work.hold(handle)
        return Tokens.routed_as(geometry, handle._routing.data.ptr, count, x, scales, weights)

    def _check_out(
        self, work: Submission, out: Dispatched, form: ResultFormat, inputs: dict[str, View]
    ) -> dict[str, int]:
        if out.handle._form != form:
            raise ValueError(f"out must have this call's format, {form}, got {out.handle._form}")
        endpoint, direct, addresses = self._endpoint, out.handle._direct, {}
        for field, spec in result_arrays(endpoint.geometry, endpoint.rank, form).items():
            name, array = f"out.{field}", getattr(out, field)
            if field == "scales" and form.scale_order == "column":
                view = work.view(name, array)
                view.require_column_major(name, form.scale_column_stride)
                work.outputs.append(view)
            else:
                view = work.output(name, array)
            check_array(name, view, spec.shape, (spec.dtype,))
            view.require_apart(name, inputs)
            is_shared = direct and field in direct.pointers and view.nbytes
            if is_shared and not direct.holds(field, view.address):
                raise ValueError(f"{name} must be the direct result's own array, got another")
            addresses[field] = view.address
        return addresses
