"""The shape of one MoE layer's exchange."""

import numbers
import sys
from dataclasses import KW_ONLY, dataclass
from typing import Any

from .errors import Error
from .plan import sizes
from .plan.checks import check_choice, check_integer, dtype_name
from .plan.nodes import Nodes


@dataclass(frozen=True)
class Config:
    """What a buffer is built for. Ranks may differ only in `num_sms` and `timeout`.

    Attributes:
        num_experts: Experts on all ranks together.
        top_k: Experts that a token can choose.
        hidden: Channels of a token.
        max_tokens: The most tokens that one rank passes to one dispatch.
        dtype: bfloat16, float16 or float32, by name or as any framework's dtype.
        reduction: "partial" sums a rank's experts before they travel home. "exact" sends each
            expert's row home, so that a token's bits do not depend on the number of ranks.
        num_sms: The most SMs that a kernel may occupy.
        timeout: Seconds that a kernel waits for a peer.
        ranks_per_node: Ranks in different runs of this many are reached by puts. Detected when
            None.
        forward: Whether a token crosses the network once for each node, and is handed on there.
            By default it does if `max_tokens` is above 256.
        on_timeout: "raise" a PeerTimeoutError, or "mask" the late rank and go on without it.
        max_buffer_bytes: A bound on each rank's buffer. Calls that do not fit pass through it in
            pieces. By default it is 128 MiB on up to 16 ranks, and at most 1 GiB.
    """

    num_experts: int
    top_k: int
    hidden: int
    max_tokens: int
    _: KW_ONLY
    dtype: Any = "bfloat16"
    reduction: str = "partial"
    num_sms: int | None = None
    timeout: float = 60.0
    ranks_per_node: int | None = None
    forward: bool | None = None
    on_timeout: str = "raise"
    max_buffer_bytes: int | None = None

    def __post_init__(self) -> None:
        self._integer("num_experts", sizes.MAX_EXPERTS)
        self._integer("top_k", sizes.MAX_TOP_K)
        self._integer("hidden", sizes.MAX_HIDDEN)
        self._integer("max_tokens", sizes.MAX_TOKENS)
        if self.top_k > self.num_experts:
            raise ValueError(
                f"top_k must be at most num_experts ({self.num_experts}), got {self.top_k}"
            )
        if self.hidden % 8:
            raise ValueError(f"hidden must be a multiple of 8, got {self.hidden}")
        if self.num_sms is not None:
            self._integer("num_sms", None)
        if self.ranks_per_node is not None:
            self._integer("ranks_per_node", sizes.MAX_RANKS)
        if self.max_buffer_bytes is not None:
            self._integer("max_buffer_bytes", None)

        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        check_choice("dtype", self.dtype, sizes.TOKEN_DTYPES)
        check_choice("reduction", self.reduction, ("partial", "exact"))
        if self.forward is not None and not isinstance(self.forward, bool):
            raise TypeError(f"forward must be True, False or None, got {self.forward!r}")
        check_choice("on_timeout", self.on_timeout, ("raise", "mask"))
        if self.forward and self.on_timeout == "mask":
            raise ValueError(
                "forward must not be True with on_timeout='mask': a lost relay would take the "
                "ranks that it forwards for with it"
            )
        if isinstance(self.timeout, bool) or not isinstance(self.timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds, got {self.timeout!r}")
        if not 0 < self.timeout <= sys.float_info.max:
            raise ValueError(f"timeout must be positive and finite, got {self.timeout}")

    def _integer(self, name: str, limit: int | None) -> None:
        object.__setattr__(self, name, check_integer(name, getattr(self, name), 1, limit))

    def buffer_bytes(self, num_ranks: int) -> int:
        """The GPU memory that each rank's buffer takes; on one node, unless `ranks_per_node` is
        set. Needs no GPU."""
        return geometry_of(self, num_ranks).buffer_bytes


def geometry_of(
    config: Config, num_ranks: int, arena: sizes.ArenaLayout | None = None
) -> sizes.Geometry:
    num_ranks = check_integer("num_ranks", num_ranks, 1, sizes.MAX_RANKS)
    if num_ranks > config.num_experts:
        raise ValueError(
            f"num_ranks must be at most num_experts ({config.num_experts}), got {num_ranks}"
        )
    nodes = Nodes(num_ranks, min(config.ranks_per_node or num_ranks, num_ranks))
    masks = config.on_timeout == "mask"
    by_default = config.max_tokens > sizes.FORWARD_ABOVE_TOKENS and not masks
    is_wanted = by_default if config.forward is None else config.forward
    forwards = is_wanted and nodes.has_network and nodes.size > 1
    shape = config.num_experts, config.top_k, config.hidden, config.max_tokens, config.dtype
    exact = config.reduction == "exact"
    whole = sizes.Geometry(num_ranks, *shape, exact, nodes, forwards, masks, config.max_tokens)
    return whole.in_arena(arena) if arena else sizes.bounded(whole, config.max_buffer_bytes)


def check_config(config: Any) -> None:
    if not isinstance(config, Config):
        raise TypeError(f"config must be a Config, got {type(config).__name__}")


def no_room_for_direct(
    description: str, nbytes: int, results_on_gpu: int, remedy: str = "free memory"
) -> Error:
    return Error(
        f"the GPU has no room for {results_on_gpu} x {nbytes / 2**20:.0f} MiB of direct result "
        f"({description}): lower capacity, or {remedy}"
    )


def out_of_memory(
    geometry: sizes.Geometry, buffers_on_gpu: int, remedy: str = "free memory"
) -> Error:
    mebibytes = geometry.buffer_bytes / 2**20
    bound = "the bytes given" if geometry.arena else "max_buffer_bytes"
    return Error(
        f"the GPU has no room for {buffers_on_gpu} x {mebibytes:.0f} MiB of buffer: "
        f"lower {bound}, or {remedy}"
    )
