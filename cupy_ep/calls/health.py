"""Reports errors, masks ranks, brings them back, and reads the statistics."""

import contextlib
from collections.abc import Iterable
from typing import Any

from ..errors import Error
from ..plan.checks import check_integer
from ..plan.formats import ArraySpec
from ..plan.status import mark_named
from ..results import Statistics
from ..runtime.arrays import new_array
from ..runtime.footprints import Footprint
from ..runtime.libraries import cupy
from ..runtime.submission import Submission
from ..runtime.waiting import wait_for_stream
from .endpoint import Endpoint, cancelling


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
    with contextlib.ExitStack() as stack:
        for endpoint in endpoints:
            stack.enter_context(endpoint.paused())
        gpu.synchronize("mask()")
        for endpoint in endpoints:
            for peer in peers_of(endpoint):
                endpoint.mark_lost(peer)


def check(endpoints: list[Endpoint]) -> None:
    """Raises the error of the first that has one."""
    endpoints[0].require_open()
    endpoints[0].gpu.synchronize("check()", cancelling(endpoints))
    for error in [endpoint.take_error() for endpoint in endpoints]:
        if error:
            raise error


def settle(endpoint: Endpoint) -> int:
    """A reset's first half. Returns the latest call's number."""
    endpoint.gpu.require_no_capture("reset()")
    with Submission(endpoint.gpu, "cupy_ep.reset", None) as work:
        endpoint.claim(work)
        endpoint.gpu.synchronize("reset()", cancelling([endpoint]))
        for launch in endpoint.planner.quiet():
            endpoint.gpu.launch(launch, work.stream)
            wait_for_stream(work.stream)
        return endpoint.read_state().call


def restart(endpoints: list[Endpoint], latest_calls: list[int]) -> None:
    """The second half, with every rank's first. No rank may send until all have done this."""
    for endpoint in endpoints:
        endpoint.restart(call=max(latest_calls))


def statistics(endpoint: Endpoint, clear: bool, stream: Any) -> Statistics:
    """It takes no turn, so any thread may ask at any time."""
    endpoint.require_open()
    geometry, runtime = endpoint.geometry, cupy.cuda.runtime
    ranks, experts = geometry.num_ranks, len(geometry.local_experts(endpoint.rank))
    counters, size = endpoint.address + geometry.buffer_offsets["statistics"], 3 * ranks + experts
    with Submission(endpoint.gpu, "cupy_ep.statistics", stream) as work:
        with work.as_cupys():
            copy = new_array(ArraySpec((size,), "int64"))
        footprint = Footprint.of_array(copy.data.ptr, (0, copy.nbytes), True)
        footprint.buffers = (endpoint.identity,)
        work.awaits_host = endpoint.awaits_host
        work.order(footprint)
        runtime.memcpyAsync(
            copy.data.ptr, counters, copy.nbytes, runtime.memcpyDefault, work.stream.ptr
        )
        if clear:
            runtime.memsetAsync(counters, 0, copy.nbytes, work.stream.ptr)
        work.record(footprint, [copy, endpoint.memory])
    return Statistics(
        tokens_per_expert=copy[-experts:],
        tokens_per_source=copy[-experts - ranks : -experts],
        dispatch_wait_ns=copy[:ranks],
        combine_wait_ns=copy[ranks : 2 * ranks],
    )
