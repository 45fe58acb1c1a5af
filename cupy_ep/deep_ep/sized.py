"""A dispatch whose result has just the rows that it needs, since the host waits for the counts."""

import ctypes
from typing import Any

from ..calls.call import Allocator, Call
from ..calls.endpoint import Endpoint
from ..calls.turns import WHOLE
from ..plan.sizes import experts_of, round_up
from ..runtime.submission import Submission
from ..runtime.waiting import wait_for_stream
from .dispatch_plans import DISPATCH
from .routes import Counted, Route, Size


class SizedDispatch(Call):
    """Its own launches send the first tokens and count the rows.

    Attributes:
        counted, rest: Once it has run: what the host has learnt, and the call that has the result.
    """

    def __init__(
        self,
        work: Submission,
        endpoint: Endpoint,
        arrays: list[Any],
        facts: tuple[Any, ...],
        allocator: Allocator | None,
        held: Any,
        counts_address: int,
    ) -> None:
        """`facts` are those of any dispatch, and `counts_address` is in host memory."""
        super().__init__(
            work, DISPATCH, arrays, (*facts, counts_address), allocator, endpoint, held
        )
        self._facts, self._counts_address = facts, counts_address

    def sequel(self, work: Submission) -> Call:
        # The peers have had this rank's rows, so a call that fails here must not be made again.
        self.endpoint.turn.started = WHOLE
        wait_for_stream(work.stream)
        self.endpoint.require_peers()
        route: Route = self.program.plan.form
        geometry, rows = self.endpoint.geometry, route.rows
        experts = len(experts_of(self.endpoint.rank, geometry.num_ranks, route.num_experts))
        arrivals, columns, *counts = (ctypes.c_int32 * (2 + experts)).from_address(
            self._counts_address
        )
        self.counted = Counted(arrivals, columns, counts)
        expanded = sum(round_up(count, rows.alignment) for count in counts)
        size = Size(arrivals if rows.layout == "rank" else expanded, columns)

        own = dict(zip(DISPATCH.arrays, self.arrays, strict=True))
        own["kept.handle"] = own.pop("out.handle")
        arrays, facts = [*map(own.get, DISPATCH.arrays)], (*self._facts, 0, size)
        self.rest = Call(
            work, DISPATCH, arrays, facts, self._allocator, self.endpoint, self._also_held
        )
        self.rest.prepare(work)
        return self.rest
