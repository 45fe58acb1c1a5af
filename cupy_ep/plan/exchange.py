"""The launches of one rank's calls. Arrays are addresses here, 0 for none."""

import zlib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from . import constants
from .constants import Tuning
from .direct import DirectMemory, path_of
from .formats import LAYOUTS, ResultFormat, Rows
from .kernels import Kernel, Launch
from .sizes import Geometry, ceil_div

# A receive holds its SMs while it waits. These stay free for the work that a peer may be waiting
# for in turn, such as another buffer's send.
SPARE_SMS = 4

# Launches of which only the first may wait for peers, and only for their earlier phases.
Phase = list[Launch]

_RESULT_FIELDS = (
    "x",
    "scales",
    "counts",
    "offsets",
    "num_rows",
    "source",
    "topk_idx",
    "topk_weights",
)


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
        cls, geometry: Geometry, routing: int, rows: int, x: int, scales: int, weights: int = 0
    ) -> "Tokens":
        """Tokens that take the ids, and by default the weights, which a handle has kept."""
        at = geometry.routing_offsets
        weights = weights or routing + at["weights"]
        return cls(rows, x, scales, routing + at["experts"], False, weights, routing + 4)


class Sums(NamedTuple):
    """The home side of a combine."""

    rows: int
    out: int
    biases: Sequence[int]
    weights: int


@cache
def _signature(*facts: object) -> int:
    """A digest of what ranks must agree on in a call."""
    return zlib.crc32(repr(facts).encode())


@cache
def host_structs(geometry: Geometry) -> tuple[Any, Any]:
    """The ctypes twins of State and Status."""
    kernel = constants.plain_kernel("combine_offer", geometry, Tuning())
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
        tuning: Tuning,
    ) -> None:
        self.geometry = geometry
        self._tuning, self._sms = tuning, sms
        timeout_ns = min(round(timeout * 1e9), 1 << 62)
        self._endpoint = {"state": buffer, "status": status, "timeout_ns": timeout_ns, "rank": rank}

    def replies_per_expert(self, rows: Rows) -> bool:
        # In the rank layout the caller has already summed a rank's experts.
        return self.geometry.exact and rows.layout != "rank"

    def scratch_bytes(self, rows: int) -> int:
        """What the sends of a dispatch of so many tokens need."""
        is_counted = rows > self._tuning.count_above
        return 4 * self.geometry.bins * self._blocks_for(rows) if is_counted else 0

    def dispatch_sends(
        self,
        form: ResultFormat,
        tokens: Tokens,
        routing: int,
        scratch: int,
        direct: DirectMemory | None,
    ) -> list[Phase]:
        blocks, signature = self._blocks_for(tokens.rows), self._dispatch_signature(form, direct)
        ids = {
            "data": tokens.ids,
            "live_count": tokens.live_count,
            "rows": tokens.rows,
            "are_wide": tokens.ids_are_wide,
        }
        counting = {"ids": ids, "counted": {"counts": scratch, "runs": blocks}}
        kernel = constants.dispatch_send(
            self.geometry, self._tuning, form.payload, path_of(form, direct)
        )
        send = kernel.launch(
            blocks,
            self=self._endpoint,
            x=tokens.x,
            scales=tokens.scales,
            weights=tokens.weights,
            **counting,
            targets={
                "results": direct.table if direct else 0,
                "scales_offset": direct.layout.scales_offset if direct else 0,
                "layout": _row_layout(form.rows, direct.layout.capacity if direct else 0),
            },
            routing={"base": routing},
            keep_rows=not direct and tokens.rows > self._tuning.keep_above,
            reply_per_expert=self.replies_per_expert(form.rows),
            signature=signature,
        )
        first = [self._plain("count_runs").launch(blocks, **counting)] if scratch else []
        if direct is None:
            return [[*first, send]]
        announce = self._plain("dispatch_announce")
        first.append(announce.launch(1, self=self._endpoint, **counting, signature=signature))
        return [first, [send]]

    def dispatch_receive(
        self,
        form: ResultFormat,
        arrays: Mapping[str, int],
        routing: int,
        direct: DirectMemory | None = None,
    ) -> Launch:
        """With no `arrays` it only works out the rows needed, into the routing's first word."""
        kernel = constants.dispatch_receive(
            self.geometry, self._tuning, form.payload, path_of(form, direct)
        )
        return kernel.launch(
            self._blocks_for(self.geometry.most_arrivals) if arrays else 1,
            self=self._endpoint,
            out={
                **{field: arrays.get(field, 0) for field in _RESULT_FIELDS},
                "layout": _row_layout(form.rows, form.rows.capacity),
                "scale_column_stride": form.scale_column_stride,
            },
            routing={"base": routing},
            count_only=not arrays,
            signature=self._dispatch_signature(form, direct),
        )

    def combine(
        self, rows: Rows, y: int, sums: Sums, routing: int, direct: DirectMemory | None
    ) -> tuple[Launch, Launch]:
        """The send and the receive. `direct` is the result whose y this is, if any."""
        geometry, tuning, per_expert = self.geometry, self._tuning, self.replies_per_expert(rows)
        # In other layouts a home rank would have to read a row for each expert over the link.
        direct = direct if rows.layout == "rank" else None
        common = {
            "self": self._endpoint,
            "routing": {"base": routing},
            "signature": _signature("combine", per_expert, direct and direct.number),
        }
        if direct:
            send = self._plain("combine_offer").launch(1, **common)
        else:
            if per_expert or rows.layout == "rank":
                kernel = constants.combine_copy(geometry, tuning, per_expert)
            else:
                kernel = constants.combine_sum(geometry, tuning)
            blocks = self._blocks_for(geometry.most_arrivals)
            send = kernel.launch(blocks, y=y, capacity=rows.capacity, **common)

        bias, second_bias, *_ = *sums.biases, 0, 0
        receive = constants.combine_receive(geometry, tuning, per_expert, bool(direct)).launch(
            self._blocks_for(sums.rows * ceil_div(geometry.row_bytes, 2048)),
            out=sums.out,
            bias=bias,
            second_bias=second_bias,
            weights=sums.weights or routing + geometry.routing_offsets["weights"],
            y_of=direct.table + 8 * geometry.num_ranks if direct else 0,
            capacity=direct.layout.capacity if direct else 0,
            rows=sums.rows,
            **common,
        )
        return send, receive

    def combine_weights(
        self, rows: Rows, values: int, count: int, out: int, routing: int
    ) -> tuple[Launch, Launch]:
        common = {
            "self": self._endpoint,
            "routing": {"base": routing},
            "signature": _signature("combine_weights"),
        }
        send, receive = self._plain("weights_send"), self._plain("weights_receive")
        tokens_a_block = ceil_div(send.threads, self.geometry.top_k)
        return (
            send.launch(
                self._blocks_for(self.geometry.most_arrivals // tokens_a_block),
                values=values,
                capacity=rows.capacity,
                by_rank=rows.layout == "rank",
                **common,
            ),
            receive.launch(
                self._blocks_for(count // tokens_a_block), out=out, rows=count, **common
            ),
        )

    def _plain(self, name: str) -> Kernel:
        return constants.plain_kernel(name, self.geometry, self._tuning)

    def _blocks_for(self, jobs: int) -> int:
        # A rank with no tokens still has to signal and to wait.
        return max(1, min(jobs, self._sms))

    def _dispatch_signature(self, form: ResultFormat, direct: DirectMemory | None) -> int:
        per_expert = self.replies_per_expert(form.rows)
        return _signature("dispatch", form.payload, per_expert, direct and direct.number)


def _row_layout(rows: Rows, capacity: int) -> dict[str, int]:
    return {"kind": LAYOUTS.index(rows.layout), "alignment": rows.alignment, "capacity": capacity}
