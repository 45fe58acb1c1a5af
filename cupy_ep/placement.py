"""Which expert lies in which slot of a buffer, and a choice of that which evens out the load."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from .calls import executor
from .calls.call import Allocator, Call
from .compilers import untraced
from .plan.balancing import balanced, rank_of_slots
from .plan.checks import check_integer
from .plan.replicas import ASSIGN, table_of
from .plan.sizes import MAX_EXPERTS, MAX_RANKS
from .runtime.devices import Gpu, current_gpu
from .runtime.submission import Submission


@untraced
@dataclass(frozen=True, eq=False, repr=False)
class Placement:
    """Slots sit on ranks as a buffer's experts do, so its buffer has an expert for each slot.

    Attributes:
        experts: int32 [slots]: the expert in each slot. Every expert has at least one.
        num_ranks: That the slots are spread over.
    """

    experts: Any
    num_ranks: int

    def __post_init__(self) -> None:
        experts = _as_vector("experts", self.experts, "iu", "integers")
        check_integer("the number of slots", len(experts), 1, MAX_EXPERTS)
        check_integer("an id in experts", experts.min(), 0, None)
        if not np.array_equal(named := np.unique(experts), np.arange(len(named))):
            missing = np.setdiff1d(np.arange(len(named)), named)[0]
            raise ValueError(f"experts must have ids from 0 up with no gap, but lacks {missing}")
        ranks = check_integer("num_ranks", self.num_ranks, 1, min(MAX_RANKS, len(experts)))
        (experts := experts.astype(np.int32)).setflags(write=False)
        object.__setattr__(self, "experts", experts)
        object.__setattr__(self, "num_ranks", ranks)

    @property
    def num_experts(self) -> int:
        return int(self.experts.max()) + 1

    def load_by_rank(self, load: Any) -> Any:
        """float64 [ranks], if the tokens for each expert are spread evenly over its copies."""
        if len(load := _as_load(load)) != self.num_experts:
            raise ValueError(f"load must have {self.num_experts} entries, got {len(load)}")
        shares = load / np.bincount(self.experts)
        return np.bincount(rank_of_slots(len(self.experts), self.num_ranks), shares[self.experts])

    def assign(
        self,
        topk_idx: Any,
        *,
        rank: int = 0,
        out: Any = None,
        allocator: Allocator | None = None,
        stream: Any = None,
    ) -> Any:
        """The slots for these expert ids, int32 [T, top_k] on the GPU.

        Args:
            topk_idx: [T, top_k] int32 or int64. -1 stays, and another id that is no expert's
                becomes one that is no slot's.
            rank: The caller's, so that ranks with few tokens do not all take the same copy.
            out: int32 [T, top_k] to write into.
            allocator: Makes `out` if that is None, from a shape and a dtype's name.
            stream: By default the current stream of the framework that owns `topk_idx`.
        """
        gpu, facts = current_gpu(), (self.num_experts, check_integer("rank", rank, 0, MAX_RANKS))
        with Submission(gpu, "cupy_ep.assign", stream, topk_idx) as work:
            table = _table_on(gpu, self)
            call = Call(work, ASSIGN, [topk_idx, table, out], facts, allocator, also_held=table)
            return executor.run(work, call)[-1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Placement) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Placement, (self.experts, self.num_ranks)

    def __repr__(self) -> str:
        slots = len(self.experts)
        return f"Placement({self.num_experts} experts in {slots} slots on {self.num_ranks} ranks)"

    @property
    def _key(self) -> tuple[bytes, int]:
        return self.experts.tobytes(), self.num_ranks


@untraced
def balance(
    load: Any, num_ranks: int, *, extra: int = 0, ranks_per_node: int | None = None
) -> Placement:
    """A placement under which the ranks have about equally many tokens. It needs no GPU, and the
    same arguments always give the same one.

    Args:
        load: The tokens for each expert, from all ranks.
        num_ranks: That the slots are spread over.
        extra: Slots beyond one for each expert. They get copies of the busiest.
        ranks_per_node: Experts leave their node only if it has more than its share of the load.
    """
    load = _as_load(load)
    check_integer("the number of experts", len(load), 1, MAX_EXPERTS)
    extra = check_integer("extra", extra, 0, MAX_EXPERTS - len(load))
    num_ranks = check_integer("num_ranks", num_ranks, 1, min(MAX_RANKS, len(load) + extra))
    node = num_ranks if ranks_per_node is None else ranks_per_node
    node = check_integer("ranks_per_node", node, 1, MAX_RANKS)
    return Placement(balanced(load, num_ranks, extra, node), num_ranks)


@lru_cache(maxsize=1024)
def _table_on(gpu: Gpu, placement: Placement) -> Any:
    return gpu.uploaded(table_of(placement.experts))


def _as_load(load: Any) -> Any:
    tokens = _as_vector("load", load, "iuf", "numbers").astype(np.float64)
    if not (is_valid := np.isfinite(tokens) & (tokens >= 0)).all():
        raise ValueError(f"load must be finite and not negative, got {tokens[~is_valid][0]}")
    return tokens


def _as_vector(name: str, values: Any, kinds: str, items: str) -> Any:
    if (array := np.asarray(values)).dtype.kind not in kinds:
        raise TypeError(f"{name} must be {items}, got {array.dtype}")
    if array.ndim != 1:
        raise ValueError(f"{name} must have one axis, got shape {list(array.shape)}")
    return array
