"""The ranks of a LocalCluster, when a program starts their calls one by one on one stream.

A call that is longer than the window can only end while its peers' calls run. So the first wait()
enqueues that part of all that were started on its stream, side by side.
"""

from typing import Any
from weakref import WeakValueDictionary

from ..plan.plans import Plan
from ..runtime.libraries import cupy


class Siblings:
    """What the endpoints of one cluster share.

    Attributes:
        have_long_calls: Whether any rank has been given more tokens than the window. A combine does
            not know its peers' counts on the host, so this stays set.
        streams: One for each rank.
    """

    def __init__(self, num_ranks: int) -> None:
        self.have_long_calls, self._is_latest_long = False, [False] * num_ranks
        self.streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(num_ranks)]
        self._started: WeakValueDictionary[tuple[int, int], Any] = WeakValueDictionary()

    def note_dispatch(self, rank: int, is_long: bool) -> None:
        self._is_latest_long[rank] = is_long
        self.have_long_calls |= is_long

    def is_in_long_dispatch(self, plan: Plan) -> bool:
        return plan.form is not None and any(self._is_latest_long)

    def note_start(self, rank: int, stream: int, pending: Any) -> None:
        self._started[rank, stream] = pending

    def started_beside(self, rank: int, stream: int) -> list[tuple[Any, Any]]:
        """Each other rank's latest Pending on that stream, with the rank's own stream."""
        found = ((peer, self._started.get((peer, stream))) for peer in range(len(self.streams)))
        return [(one, self.streams[peer]) for peer, one in found if one and peer != rank]
