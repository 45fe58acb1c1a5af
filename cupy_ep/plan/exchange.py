"""The launches of one rank's dispatches and combines. Arrays are addresses here, 0 for none."""

import zlib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from .constants import Tuning, combine_kernels, dispatch_kernels
from .formats import LAYOUTS, Payload, ResultFormat, Rows
from .kernels import Launch
from .sizes import Geometry

# A receive holds its SMs while it waits. These stay free for the work that a peer may be waiting
# for in turn, such as another buffer's send.
SPARE_SMS = 4


def sm_budget(device_sms: int, ranks_at_once: int, limit: int | None) -> int:
    """The SMs that each of the ranks that run together on one GPU may occupy."""
    share = max(1, (device_sms - SPARE_SMS) // ranks_at_once)
    return share if limit is None else min(share, limit)


class Tokens(NamedTuple):
    """The inputs of a dispatch."""

    rows: int
    x: int
    scales: int
    ids: int
    ids_are_wide: bool
    weights: int
    live_count: int

    @classmethod
    def routed_as(
        cls, geometry: Geometry, routing: int, count: int, x: int, scales: int, weights: int = 0
    ) -> "Tokens":
        """Tokens that take the ids, and by default the weights, which a handle has kept."""
        at = geometry.routing_offsets
        weights = weights or routing + at["weights"]
        return cls(count, x, scales, routing + at["experts"], False, weights, routing + 4)


@cache
def _signature(*facts: object) -> int:
    """A digest of what ranks must agree on in a call."""
    return zlib.crc32(repr(facts).encode())


@cache
def host_structs(geometry: Geometry) -> tuple[Any, Any]:
    """The ctypes twins of State and Status."""
    kernel, _ = combine_kernels(geometry, Tuning(), False)
    return kernel.struct("State"), kernel.struct("Status")


def initial_bytes(geometry: Geometry, buffers: Sequence[int]) -> bytes:
    """The start of a new buffer, up to its inbox. `buffers` has each rank's, as mapped here."""
    state = host_structs(geometry)[0](buffer_of=tuple(buffers))
    return bytes(state).ljust(geometry.inbox_offset, b"\0")


class Planner:
    def __init__(
        self,
        geometry: Geometry,
        rank: int,
        buffer: int,
        status: int,
        timeout: float,
        sms: int,
        tuning: Tuning = Tuning(),  # noqa: B008  (immutable)
    ) -> None:
        self.geometry = geometry
        self.tuning = tuning
        self._blocks = sms * tuning.blocks_per_sm
        timeout_ns = min(round(timeout * 1e9), 1 << 62)
        self._endpoint = {"state": buffer, "status": status, "timeout_ns": timeout_ns, "rank": rank}

    def replies_per_expert(self, rows: Rows) -> bool:
        # In the rank layout the caller has already summed a rank's experts.
        return self.geometry.exact and rows.layout != "rank"

    def dispatch_send(self, form: ResultFormat, tokens: Tokens, routing: int) -> Launch:
        kernel, _ = dispatch_kernels(self.geometry, self.tuning, form.payload)
        return kernel.launch(
            self._blocks_for(tokens.rows),
            self=self._endpoint,
            x=tokens.x,
            scales=tokens.scales,
            ids={"data": tokens.ids, "are_wide": tokens.ids_are_wide},
            weights=tokens.weights,
            num_tokens=tokens.live_count,
            routing={"base": routing},
            max_tokens=tokens.rows,
            reply_per_expert=self.replies_per_expert(form.rows),
            signature=self._dispatch_signature(form.payload, form.rows),
        )

    def dispatch_receive(
        self, form: ResultFormat, arrays: Mapping[str, int], routing: int
    ) -> Launch:
        """With no `arrays` it only works out the rows needed, into the routing's first word."""
        _, kernel = dispatch_kernels(self.geometry, self.tuning, form.payload)
        rows = form.rows
        fields = (
            "x",
            "scales",
            "counts",
            "offsets",
            "num_rows",
            "source",
            "topk_idx",
            "topk_weights",
        )
        layout = LAYOUTS.index(rows.layout)
        return kernel.launch(
            self._blocks_for(self.geometry.most_arrivals) if arrays else 1,
            self=self._endpoint,
            out={
                **{field: arrays.get(field, 0) for field in fields},
                "layout": {"kind": layout, "alignment": rows.alignment, "capacity": rows.capacity},
                "scale_column_stride": form.scale_column_stride,
            },
            routing={"base": routing},
            count_only=not arrays,
            reply_per_expert=self.replies_per_expert(rows),
            signature=self._dispatch_signature(form.payload, rows),
        )

    def combine_send(self, rows: Rows, y: int, routing: int) -> Launch:
        per_expert = self.replies_per_expert(rows)
        kernel, _ = combine_kernels(self.geometry, self.tuning, per_expert)
        return kernel.launch(
            self._blocks_for(self.geometry.most_arrivals),
            self=self._endpoint,
            y=y,
            routing={"base": routing},
            capacity=rows.capacity,
            signature=_signature("combine", per_expert),
        )

    def combine_receive(
        self, rows: Rows, count: int, out: int, biases: Sequence[int], weights: int, routing: int
    ) -> Launch:
        per_expert = self.replies_per_expert(rows)
        _, kernel = combine_kernels(self.geometry, self.tuning, per_expert)
        bias, second_bias, *_ = *biases, 0, 0
        return kernel.launch(
            self._blocks_for(count),
            self=self._endpoint,
            out=out,
            bias=bias,
            second_bias=second_bias,
            weights=weights or routing + self.geometry.routing_offsets["weights"],
            routing={"base": routing},
            max_tokens=count,
            signature=_signature("combine", per_expert),
        )

    def _blocks_for(self, tokens: int) -> int:
        # A rank with no tokens still has to signal and to wait.
        return max(1, min(tokens, self._blocks))

    def _dispatch_signature(self, payload: Payload, rows: Rows) -> int:
        return _signature("dispatch", payload, self.replies_per_expert(rows))
