"""What dispatch, get_dispatch_layout and statistics return."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .plan.formats import ResultFormat


class HandleFacts(NamedTuple):
    buffer: int  # Its identity, since a handle must not keep a buffer's memory alive.
    form: ResultFormat
    num_tokens: int | None  # Of the latest dispatch that is known to have run.
    direct: Any  # The DirectShare of a direct result, or None.
    dtype: str  # The buffer's.


class Handle:
    """A dispatch's routing, for `combine` and `dispatch(handle=)`.

    Until another dispatch refills it, `Handle(handle.array, handle.facts)` is as good as `handle`,
    and so is one with a copy of the array in any framework.

    Attributes:
        array: int32 on the GPU. What it holds is private: see handle.cuh.
        facts: All else. It is hashable and never changed in place, and its fields are private.
    """

    def __init__(self, array: Any, facts: HandleFacts) -> None:
        if not isinstance(facts, HandleFacts):
            raise TypeError(f"facts must be those of a handle, got {type(facts).__name__}")
        self.array, self.facts = array, facts
        # For calls/handles.py: the tokens of the latest dispatch that was run or captured, and
        # of all that were captured in graphs whose replays are not seen.
        self._latest = facts.num_tokens
        self._unseen: frozenset[int] = frozenset()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dispatched:
    """The tokens that came to one rank's experts. Every array is on the GPU.

    Attributes:
        x: The rows: [capacity, hidden], or [local experts, ranks * max_tokens, hidden] if batched.
        scales: The scales of quantized rows, or None.
        counts: The tokens of each local expert.
        offsets: Expert e owns rows `offsets[e] : offsets[e] + counts[e]`. None in the rank layout.
        num_rows: One int32, the rows that hold a token.
        source: For each row `source_rank * max_tokens + token`, or -1.
        source_counts: The tokens that came from each rank.
        topk_idx: In the rank layout, each row's local experts, or -1. None in the others.
        topk_weights: A weight for each entry of `topk_idx` in the rank layout, else for each row.
        handle: The routing.
        y: In a direct result, where the experts' outputs go. None in the others.
    """

    x: Any
    scales: Any = None
    counts: Any
    offsets: Any = None
    num_rows: Any
    source: Any
    source_counts: Any = None
    topk_idx: Any = None
    topk_weights: Any
    handle: Any
    y: Any = None

    def __repr__(self) -> str:
        if not hasattr(self.x, "dtype"):  # As a pytree it may hold anything.
            return f"Dispatched({vars(self)})"
        return f"Dispatched(x={self.x.dtype}{list(self.x.shape)}, experts={self.counts.shape[0]})"


@dataclass(frozen=True, eq=False, kw_only=True)
class DispatchLayout:
    """Where one rank's tokens are going. A token counts once for a rank, a node or an expert.

    Attributes:
        tokens_per_rank: int32 [ranks].
        tokens_per_node: int32 [nodes].
        tokens_per_expert: int32 [experts].
        token_in_rank: bool [T, ranks].
    """

    tokens_per_rank: Any
    tokens_per_node: Any
    tokens_per_expert: Any
    token_in_rank: Any


@dataclass(frozen=True, eq=False, kw_only=True)
class Statistics:
    """One rank's sums over its calls and replays. Every array is int64, on the GPU.

    Attributes:
        tokens_per_expert: [local experts], with those that a `capacity` dropped.
        tokens_per_source: [ranks]: the tokens that came from each.
        dispatch_wait_ns: [ranks]: how long dispatches have waited for each source.
        combine_wait_ns: The same for combines.
    """

    tokens_per_expert: Any
    tokens_per_source: Any
    dispatch_wait_ns: Any
    combine_wait_ns: Any
