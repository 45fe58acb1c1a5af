"""Prepares one rank's combine."""

from typing import Any

from ..plan.checks import check_array
from ..plan.formats import ArraySpec
from ..plan.kernels import Launch
from ..runtime.arrays import new_array
from ..runtime.submission import Submission
from .endpoint import Endpoint


class CombineCall:
    def __init__(
        self,
        endpoint: Endpoint,
        work: Submission,
        y: Any,
        handle: Any,
        topk_weights: Any,
        bias: Any,
        out: Any,
    ) -> None:
        endpoint.require_ready()
        endpoint.check_handle("handle", handle, filled=True)
        endpoint.enter(work)
        geometry, planner = endpoint.geometry, endpoint.planner
        rows, count = handle._form.rows, handle._num_tokens
        tokens = ArraySpec((count, geometry.hidden), geometry.dtype)

        inputs = {"y": work.input("y", y)}
        flat = len(inputs["y"].shape) == 2
        shape = (rows.capacity,) if flat else rows.shape
        check_array("y", inputs["y"], (*shape, geometry.hidden), (geometry.dtype,))

        weights = 0
        if topk_weights is not None:
            if not planner.replies_per_expert(rows):
                raise ValueError(
                    "topk_weights must go to dispatch; combine takes them only with "
                    "reduction='exact', in the expert and batched layouts"
                )
            view = inputs["topk_weights"] = work.input(
                "topk_weights", topk_weights, any_offset=True
            )
            check_array("topk_weights", view, (count, geometry.top_k), ("float32",))
            weights = view.address

        biases = []
        given = [one for one in (bias if isinstance(bias, tuple) else (bias,)) if one is not None]
        if len(given) > 2:
            raise ValueError(f"bias must be an array or a pair, got {len(given)} arrays")
        for name, one in zip(("bias", "bias[1]"), given, strict=False):
            inputs[name] = work.input(name, one)
            check_array(name, inputs[name], tokens.shape, (tokens.dtype,))
            biases.append(inputs[name].address)

        if out is None:
            self.result = new_array(tokens)
            address = work.own(self.result)
        else:
            view = work.output("out", out)
            check_array("out", view, tokens.shape, (tokens.dtype,))
            view.require_apart("out", inputs)
            self.result, address = out, view.address

        work.hold(handle._routing)
        routing = handle._routing.data.ptr
        self.send = planner.combine_send(rows, inputs["y"].address, routing)
        self._receive = planner.combine_receive(rows, count, address, biases, weights, routing)
        work.load(self.send, self._receive)

    def receive(self, work: Submission) -> Launch:
        return self._receive
