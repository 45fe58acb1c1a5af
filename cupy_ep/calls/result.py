"""Chooses the format of a dispatch's result, and makes its arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ..plan.direct import DirectLayout
from ..plan.formats import ArraySpec, Payload, ResultFormat, Rows, result_arrays
from ..results import Dispatched, Handle
from ..runtime.arrays import View, new_array, new_column_major
from ..runtime.libraries import cupy
from ..runtime.submission import Submission
from .direct import DirectShare
from .endpoint import Endpoint


class Options(NamedTuple):
    """The arguments that decide a result's format. None leaves one to a handle, or the default."""

    layout: str | None
    quantize: str | None
    scale_format: str
    scale_order: str
    expert_alignment: int | None
    capacity: int | None

    def choose(
        self, endpoint: Endpoint, x: View | None, scales: View | None, like: Handle | None
    ) -> ResultFormat:
        geometry = endpoint.geometry
        defaults: tuple[Any, ...] = ("expert", 1, None)
        if like is not None:
            rows = like._form.rows
            defaults = (rows.layout, rows.alignment, rows.capacity)
        asked = {name: getattr(self, name) for name in ("layout", "expert_alignment", "capacity")}
        chosen = []
        for (name, value), default in zip(asked.items(), defaults, strict=True):
            if like is not None and value not in (None, default):
                raise ValueError(f"{name} must be {default!r}, as in handle or out, got {value!r}")
            chosen.append(default if value is None else value)
        form = ResultFormat(
            Payload.choose(geometry, x, scales, self.quantize, self.scale_format),
            Rows.choose(geometry, endpoint.rank, *chosen),
            self.scale_order,
        )
        form.check()
        return form


def new_handle(
    endpoint: Endpoint, work: Submission, form: ResultFormat, direct: DirectShare | None = None
) -> Handle:
    routing = cupy.empty(endpoint.geometry.routing_offsets["end"] // 4, "int32")
    work.own(routing)
    return Handle(endpoint.identity, form, routing, direct)


def new_result(
    endpoint: Endpoint, work: Submission, handle: Handle
) -> tuple[Dispatched, dict[str, int]]:
    """Also the address of each array."""
    geometry, form, arrays = endpoint.geometry, handle._form, {}
    specs, pointers = result_arrays(geometry, endpoint.rank, form), {}
    if handle._direct:
        specs = specs | {"y": ArraySpec((*form.rows.shape, geometry.hidden), geometry.dtype)}
        pointers = handle._direct.pointers
    for name, spec in specs.items():
        if name == "scales" and form.scale_order == "column":
            arrays[name] = new_column_major(spec, form.scale_column_stride, pointers.get(name))
        else:
            arrays[name] = new_array(spec, pointers.get(name))
    addresses = {name: work.own(array, endpoint.order) for name, array in arrays.items()}
    return Dispatched(**arrays, handle=handle), addresses


# Collective: from a description that ranks must agree on and a size, each rank's address as mapped
# here, and what keeps those valid.
Share = Callable[[str, int], tuple[list[int], Any]]


def empty_result(
    endpoint: Endpoint, options: Options, x: Any, scales: Any, share: Share | None
) -> Dispatched:
    """With `share`, a direct one."""
    endpoint.require_open()
    with Submission(endpoint.gpu, None, x) as work:
        x_view = None if x is None else work.view("x", x)
        scales_view = None if scales is None else work.view("scales", scales)
        form = options.choose(endpoint, x_view, scales_view, None)
        direct = None if share is None else _new_share(endpoint, form, options.capacity, share)
        return new_result(endpoint, work, new_handle(endpoint, work, form, direct))[0]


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
