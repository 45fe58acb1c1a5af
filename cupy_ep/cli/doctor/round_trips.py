"""Round trips whose results each rank can check by itself."""

from typing import Any

import numpy as np

from ...buffer import Buffer
from ...config import Config, geometry_of
from ...graph import capture
from ...group import Group
from ...runtime.libraries import cupy

_TOP_K = _LOCAL_EXPERTS = 8
# Tokens and channels. The second is long enough to go in several waves.
_SHAPES = ((128, 7168), (2500, 512))
_EAGER_CALLS, _REPLAYS = 3, 20


REMEDY = (
    "SOME RESULTS ARE WRONG. If only those with puts are, try another NVSHMEM_REMOTE_TRANSPORT. "
    "If those within a node are, check that the IOMMU and PCIe ACS allow peer access."
)


def check_all(group: Group, ranks_per_node: int | None) -> bool:
    verdicts = []
    for tokens, hidden in _SHAPES:
        shape = _LOCAL_EXPERTS * group.size, _TOP_K, hidden, tokens
        for forward in (False, True):
            verdicts.append(
                _check(group, Config(*shape, ranks_per_node=ranks_per_node, forward=forward))
            )
    return all(verdicts)


def _check(group: Group, config: Config) -> bool:
    with Buffer(group, config) as buffer:
        geometry = geometry_of(buffer.config, group.size)
        if config.forward and not geometry.forwards:
            return True  # The same as flat.
        is_right = _round_trips(buffer, np.random.default_rng(group.rank))
        puts = buffer._endpoint.traffic().puts
    by_rank = group._ranks.gather("comparing results", [is_right, puts])
    wrong = [rank for rank, (is_right, _) in enumerate(by_rank) if not is_right]
    if group.rank == 0:
        print(
            f"{'FAILED' if wrong else 'ok':<8}round trips: {group.size} ranks in "
            f"{len(geometry.nodes.spans)} node(s), {config.max_tokens} tokens, "
            f"{'forwarded' if geometry.forwards else 'flat'}, {_EAGER_CALLS} eager and {_REPLAYS} "
            f"replayed, {sum(puts for _, puts in by_rank)} puts"
            + (f", wrong on ranks {wrong}" if wrong else ""),
            flush=True,
        )
    return not wrong


def _round_trips(buffer: Buffer, rng: np.random.Generator) -> bool:
    """Small integers, which each expert multiplies by one of its own: every sum is exact."""
    config = buffer.config
    tokens = config.max_tokens
    x = cupy.empty((tokens, config.hidden), config.dtype)
    ids = cupy.empty((tokens, config.top_k), "int64")
    out = cupy.empty_like(x)
    got = buffer.empty_dispatched(capacity=2 * ids.size)
    rows = cupy.arange(len(got.x))[:, None]

    def round_trip() -> None:
        buffer.dispatch(x, ids, out=got)
        experts = buffer.local_experts.start + (rows >= got.offsets[1:]).sum(axis=1, keepdims=True)
        y = got.x.astype("float32") * _factor(experts).astype("float32")
        buffer.combine(y.astype(config.dtype), got.handle, out=out)

    with capture() as graph:
        round_trip()
    is_right = True
    for step in [round_trip] * _EAGER_CALLS + [graph.launch] * _REPLAYS:
        values, chosen = (
            rng.integers(-7, 8, x.shape),
            rng.integers(0, config.num_experts, ids.shape),
        )
        x.set(values.astype(config.dtype))
        ids.set(chosen)
        step()
        buffer.check()
        expected = values * _factor(chosen).sum(axis=1, keepdims=True)
        is_right &= np.array_equal(out.get().astype("float32"), expected)
    return is_right


def _factor(experts: Any) -> Any:
    return (experts + experts // _LOCAL_EXPERTS) % 4 + 1
