"""One rank's call of a whole layer, and the scratch that a buffer's layers share."""

from collections.abc import Sequence
from typing import Any

from ..errors import Error
from ..plan.moe import LAYER_ARRAYS, MOE, Layer, Recipe, kernels_of_layer
from ..plan.plans import Operands
from ..plan.steps import Schedule
from ..runtime.arrays import describe
from ..runtime.libraries import cupy
from ..runtime.submission import Submission
from .call import Allocator, Call
from .endpoint import Endpoint


class MoeCall(Call):
    writes_early = True

    def __init__(
        self,
        work: Submission,
        endpoint: Endpoint,
        inputs: Sequence[Any],
        weights: Sequence[Any],
        recipe: Recipe,
        out: Any,
        allocator: Allocator | None,
        owners: Any,
        schedule: Schedule,
    ) -> None:
        """`inputs` and `weights` are the first of MOE's arrays. A graph keeps their `owners`, by
        which a rebalance knows that they are in use.
        """
        # A cluster's ranks have too few of CUDA's queues to go round for a second stream each.
        may_overlap = endpoint.geometry.num_ranks > 1 and not endpoint.awaits_host
        facts = endpoint.planner, endpoint.hardware, recipe, may_overlap, schedule
        arrays = [*inputs, *weights, endpoint.scratch, out]
        # These were allocated on whichever stream was current when the layer was made.
        always_held = weights, owners, endpoint.scratch
        super().__init__(work, MOE, arrays, facts, allocator, endpoint, always_held)

    def finish(self, work: Submission) -> Any:
        return self.arrays[-1]


def admit_layer(endpoint: Endpoint, weights: Sequence[Any], recipe: Recipe) -> Layer:
    """Checks a layer, and gets its scratch and kernels now, while no peer waits for them."""
    endpoint.require_open()
    gpu = endpoint.gpu
    with Submission(gpu, "cupy_ep.MoE", None) as work:
        kinds = zip(LAYER_ARRAYS, work.read(LAYER_ARRAYS, [*weights])[0], strict=True)
        given = {name: describe(name, kind, gpu.index) for name, (kind, *_) in kinds if kind}
        layer = Layer(Operands(given), endpoint.planner, recipe)
        for kernel in kernels_of_layer(given, endpoint.planner, endpoint.hardware, recipe):
            gpu.load(kernel)
        if endpoint.scratch is None or endpoint.scratch.nbytes < layer.scratch_bytes:
            endpoint.scratch = _new_scratch(layer.scratch_bytes)
    return layer


def _new_scratch(nbytes: int) -> Any:
    try:
        return cupy.empty(nbytes, "uint8")
    except MemoryError:
        raise Error(
            f"the GPU has no room for {nbytes / 2**20:.0f} MiB of scratch: lower "
            "max_scratch_bytes, or free memory"
        ) from None
