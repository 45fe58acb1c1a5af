"""Masks ranks, brings them back, and reads the statistics by which a slow one is found."""

from collections.abc import Iterable
from typing import Any

from ..errors import Error
from ..plan.checks import check_integer
from ..plan.sizes import control_offsets
from ..plan.status import mark_named
from ..results import Statistics
from ..runtime.libraries import cupy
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
    first, load = control_offsets(geometry.num_ranks)["waits"], geometry.buffer_offsets["load"]
    experts = len(geometry.local_experts(endpoint.rank))
    with Submission(endpoint.gpu, stream) as work:
        endpoint.enter(work)
        nbytes = load + 8 * experts - first
        memory = cupy.cuda.UnownedMemory(endpoint.address + first, nbytes, None, endpoint.gpu.index)
        counters = cupy.ndarray(nbytes // 8, "int64", cupy.cuda.MemoryPointer(memory, 0))
        work.own(copy := counters.copy())
        if clear:
            counters.fill(0)
    dispatch, combine = copy[: 2 * geometry.num_ranks].reshape(2, -1)
    return Statistics(
        tokens_per_expert=copy[-experts:], dispatch_wait_ns=dispatch, combine_wait_ns=combine
    )
