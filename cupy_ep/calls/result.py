"""Results that no dispatch has filled yet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..plan.direct import DirectLayout
from ..plan.formats import ArraySpec, Options, ResultFormat, Rows, result_arrays
from ..results import Dispatched, Handle, HandleFacts
from ..runtime.arrays import describe, new_array
from ..runtime.submission import Submission
from .call import Allocator, check_allocator
from .direct import DirectShare
from .endpoint import Endpoint

# Collective: from a description that ranks must agree on and a size, each rank's address as mapped
# here, and what keeps those valid.
Share = Callable[[str, int], tuple[list[int], Any]]


def empty_result(
    endpoint: Endpoint,
    options: Options,
    x: Any,
    scales: Any,
    share: Share | None,
    allocator: Allocator | None,
) -> Dispatched:
    """With `share`, a direct one."""
    endpoint.require_open()
    if allocator is not None:
        check_allocator(allocator)
    geometry, names = endpoint.geometry, ("x", "scales")
    with Submission(endpoint.gpu, "cupy_ep.empty_dispatched", None, x) as work:
        kinds = zip(names, work.read(names, [x, scales])[0], strict=True)
        like_x, like_scales = (
            kind and describe(name, kind, work.gpu.index) for name, (kind, *_) in kinds
        )
        form = options.choose(geometry, endpoint.rank, like_x, like_scales)
        specs = result_arrays(geometry, endpoint.rank, form) | {
            "handle": endpoint.planner.handle_spec(form.rows.capacity)
        }
        direct, pointers = None, {}
        if share is not None:
            direct = _new_share(endpoint, form, options.capacity, share)
            specs["y"] = ArraySpec((*form.rows.shape, geometry.hidden), geometry.dtype)
            pointers = direct.pointers

        def make(name: str, storage: ArraySpec) -> Any:
            if allocator is not None and name not in pointers:
                return allocator(storage.shape, storage.dtype)
            with work.as_cupys():
                return new_array(storage, pointers.get(name))

        arrays = {name: spec.within(make(name, spec.storage)) for name, spec in specs.items()}
    facts = HandleFacts(endpoint.identity, form, None, direct, geometry.dtype)
    arrays["handle"] = Handle(arrays["handle"], facts)
    return Dispatched(**arrays)


def _new_share(
    endpoint: Endpoint, form: ResultFormat, capacity: int | None, share: Share
) -> DirectShare:
    endpoint.gpu.synchronize("making a direct result")
    geometry, rows = endpoint.geometry, form.rows
    largest = form._replace(rows=Rows.choose(geometry, 0, rows.layout, rows.alignment, capacity))
    layout = DirectLayout.of(geometry, largest)
    addresses, owner = share(f"{largest}, of buffer {endpoint.number}", layout.nbytes)
    endpoint.direct_results += 1
    direct = DirectShare(layout, endpoint.direct_results, endpoint.rank, addresses, owner)
    # Its table must be on the GPU before a call on any stream reads it.
    endpoint.gpu.synchronize("making a direct result")
    return direct
