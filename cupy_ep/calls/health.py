"""Masks ranks, brings them back, and reads the statistics by which a slow one is found."""

from collections.abc import Iterable
from typing import Any

from ..errors import Error
from ..plan.checks import check_integer
from ..plan.formats import ArraySpec
from ..plan.sizes import control_offsets
from ..plan.status import mark_named
from ..results import Statistics
from ..runtime.arrays import View, as_cupy, new_array
from ..runtime.submission import Submission
from .endpoint import Endpoint


def mask(endpoints: list[Endpoint], ranks: Iterable[int]) -> None:
    """On each of `endpoints`, which share a GPU and a config."""
    gpu, geometry = endpoints[0].gpu, endpoints[0].geometry
    endpoints[0].require_open()
    if not geometry.masks:
        raise Error("mask() needs a buffer whose Config has on_timeout='mask'")
    if not isinstance(ranks, Iterable):
        raise TypeError(f"ranks must be a list of ranks, got {ranks!r}")
    named = {check_integer("a masked rank", rank, 0, geometry.num_ranks - 1) for rank in ranks}
    gpu.require_no_capture("mask()")

    def peers_of(endpoint: Endpoint) -> set[int]:
        others = set(range(geometry.num_ranks)) - {endpoint.rank}
        return others if endpoint.rank in named else named

    # First, since that ends any wait for them that the GPU is in.
    for endpoint in endpoints:
        mark_named(endpoint.status, peers_of(endpoint))
    gpu.synchronize("mask()")
    for endpoint in endpoints:
        state = endpoint.read_state()
        for peer in peers_of(endpoint):
            state.buffer_of[peer] = None
        endpoint.write(bytes(state))


def settle(endpoint: Endpoint) -> tuple[int, bool]:
    """A reset's first half: the latest call's number, and whether that call is only started."""
    endpoint.require_open()
    endpoint.gpu.synchronize("reset()")
    return endpoint.read_state().call, endpoint.unreceived is not None


def restart(endpoints: list[Endpoint], settled: list[tuple[int, bool]]) -> None:
    """The second half, with every rank's first. No rank may send until all have done this."""
    for rank, (_, is_started) in enumerate(settled):
        if is_started:
            raise Error(f"rank {rank} has a started call: call its wait() before reset()")
    for endpoint in endpoints:
        endpoint.restart(call=max(call for call, _ in settled))


def statistics(endpoint: Endpoint, clear: bool, stream: Any) -> Statistics:
    endpoint.require_open()
    geometry = endpoint.geometry
    ranks, experts = geometry.num_ranks, len(geometry.local_experts(endpoint.rank))
    first = control_offsets(ranks)["waits"]
    size = (geometry.buffer_offsets["load"] - first) // 8 + ranks + experts
    with Submission(endpoint.gpu, stream) as work:
        endpoint.enter(work)
        counters = as_cupy(
            View(endpoint.address + first, (size,), "int64", 8, None, endpoint.gpu.index, None)
        )
        work.own(copy := new_array(ArraySpec((size,), "int64")))
        copy[...] = counters
        if clear:
            counters.fill(0)
    return Statistics(
        tokens_per_expert=copy[-experts:],
        tokens_per_source=copy[-experts - ranks : -experts],
        dispatch_wait_ns=copy[:ranks],
        combine_wait_ns=copy[ranks : 2 * ranks],
    )
