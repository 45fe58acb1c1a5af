"""One rank's combine, of rows or of the weights' gradients."""

from typing import Any

from ..plan.calls import COMBINE, COMBINE_WEIGHTS
from ..plan.steps import Schedule
from ..runtime.submission import Submission
from .call import Allocator, Call
from .endpoint import Endpoint
from .handles import tokens_in

_NO_KEPT = tuple(None for name in COMBINE.arrays if name.startswith("kept."))


class _HomewardCall(Call):
    """Follows a handle's routing backwards. Its last array is its result."""

    def finish(self, work: Submission) -> Any:
        return self.arrays[-1]


class CombineCall(_HomewardCall):
    read_at_wait = "bias", "bias[1]"

    def __init__(
        self,
        work: Submission,
        endpoint: Endpoint,
        y: Any,
        handle: Any,
        topk_weights: Any,
        bias: Any,
        out: Any,
        weighted: bool,
        quantize: str | None,
        allocator: Allocator | None,
        row_weights: Any,
        schedule: Schedule,
    ) -> None:
        """Only a whole call may have `row_weights`: a weight for each row of `y`."""
        second_bias = None
        count = tokens_in(handle, endpoint, work, out)
        if isinstance(bias, tuple):
            given = [one for one in bias if one is not None]
            if len(given) > 2:
                raise ValueError(f"bias must be an array or a pair, got {len(given)} arrays")
            bias, second_bias, *_ = *given, None, None

        share = handle.facts.direct
        is_direct = share and share.holds("y", work.address_of("y", y))
        direct = share.plan if is_direct else None
        how = bool(weighted), schedule, quantize
        facts = endpoint.planner, handle.facts.form, count, direct, *how
        arrays = [y, topk_weights, row_weights, bias, second_bias, handle.array, *_NO_KEPT, out]
        super().__init__(work, COMBINE, arrays, facts, allocator, endpoint, share)
        self._has_bias = bias is not None

    @property
    def writes_early(self) -> bool:
        """A rank reads its bias as late as it writes its result."""
        return self._has_bias or super().writes_early


class CombineWeightsCall(_HomewardCall):
    def __init__(
        self,
        work: Submission,
        endpoint: Endpoint,
        values: Any,
        handle: Any,
        out: Any,
        allocator: Allocator | None,
        schedule: Schedule,
    ) -> None:
        count = tokens_in(handle, endpoint, work, out)
        arrays = [values, handle.array, out]
        facts = endpoint.planner, handle.facts.form, count, schedule
        super().__init__(work, COMBINE_WEIGHTS, arrays, facts, allocator, endpoint)
