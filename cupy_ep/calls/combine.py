"""Prepares one rank's combine, of rows or of the weights' gradients."""

from typing import Any

from ..plan.checks import check_array
from ..plan.exchange import Steps, Sums
from ..plan.formats import ArraySpec, result_arrays
from ..plan.kernels import Launch
from ..runtime.submission import Submission
from .endpoint import Endpoint


class _HomewardCall:
    """Follows a handle's routing backwards."""

    steps: Steps
    scratch = None
    result: Any

    def __init__(self, endpoint: Endpoint, work: Submission, handle: Any) -> None:
        endpoint.require_ready()
        endpoint.check_handle("handle", handle, filled=True)
        endpoint.enter(work)
        work.hold(handle)
        self._routing: int = handle._routing.data.ptr

    def _plan(self, work: Submission, steps: Steps) -> None:
        self.steps = steps
        work.load(steps.launches)

    def receive(self, work: Submission) -> Launch:
        return self.steps.receive


class CombineCall(_HomewardCall):
    def __init__(
        self,
        endpoint: Endpoint,
        work: Submission,
        y: Any,
        handle: Any,
        topk_weights: Any,
        bias: Any,
        out: Any,
        *,
        is_split: bool = False,
    ) -> None:
        super().__init__(endpoint, work, handle)
        geometry, planner = endpoint.geometry, endpoint.planner
        rows, count = handle._form.rows, handle._num_tokens
        tokens = ArraySpec((count, geometry.hidden), geometry.dtype)

        y_view = work.input("y", y)
        shape = (rows.capacity,) if len(y_view.shape) == 2 else rows.shape
        check_array("y", y_view, (*shape, geometry.hidden), (geometry.dtype,))
        inputs = {"y": y_view}

        weights = 0
        if topk_weights is not None:
            if not planner.replies_per_expert(rows):
                raise ValueError(
                    "topk_weights must go to dispatch; combine takes them only with "
                    "reduction='exact', in the expert and batched layouts"
                )
            view = work.input("topk_weights", topk_weights, any_offset=True)
            check_array("topk_weights", view, (count, geometry.top_k), ("float32",))
            inputs["topk_weights"], weights = view, view.address

        biases = []
        given = [one for one in (bias if isinstance(bias, tuple) else (bias,)) if one is not None]
        if len(given) > 2:
            raise ValueError(f"bias must be an array or a pair, got {len(given)} arrays")
        for name, one in zip(("bias", "bias[1]"), given, strict=False):
            inputs[name] = work.input(name, one)
            check_array(name, inputs[name], tokens.shape, (tokens.dtype,))
            biases.append(inputs[name].address)

        self.result, address = work.result(out, tokens, inputs)
        share = handle._direct
        direct = share.plan if share and share.holds("y", y_view.address) else None
        sums = Sums(count, address, biases, weights)
        steps = planner.combine(rows, y_view.address, sums, self._routing, direct, is_split)
        self._plan(work, steps)


class CombineWeightsCall(_HomewardCall):
    def __init__(
        self, endpoint: Endpoint, work: Submission, values: Any, handle: Any, out: Any
    ) -> None:
        super().__init__(endpoint, work, handle)
        geometry, form, count = endpoint.geometry, handle._form, handle._num_tokens
        view = work.input("values", values, any_offset=True)
        like = result_arrays(geometry, endpoint.rank, form)["topk_weights"]
        check_array("values", view, like.shape, (like.dtype,))

        choices = ArraySpec((count, geometry.top_k), "float32")
        self.result, address = work.result(out, choices, {"values": view})
        plan = endpoint.planner.combine_weights
        self._plan(work, plan(form.rows, view.address, count, address, self._routing))
