"""The launches of one rank's calls. Arrays are addresses here, 0 for none."""

import zlib
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

from . import constants
from .direct import DirectMemory, path_of
from .formats import LAYOUTS, ResultFormat, Rows
from .kernels import Kernel, Launch, Phase
from .network import Crossing, Network
from .sizes import NUM_TOKENS_OFFSET, Geometry, ceil_div
from .tuning import Tuning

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
        live_count = routing + NUM_TOKENS_OFFSET
        return cls(rows, x, scales, routing + at["experts"], False, weights, live_count)


class Sums(NamedTuple):
    """The home side of a combine."""

    rows: int
    out: int
    biases: Sequence[int]
    weights: int


class Steps(NamedTuple):
    """The launches of a call. A call that is split in two enqueues only its `sends` at first."""

    sends: list[Phase]
    awaits: list[Phase]
    receive: Launch

    @property
    def launches(self) -> list[Launch]:
        return [launch for phase in (*self.sends, *self.awaits, [self.receive]) for launch in phase]


@cache
def _signature(*facts: object) -> int:
    """A digest of what ranks must agree on in a call."""
    return zlib.crc32(repr(facts).encode())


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
        nvshmem: bool,
    ) -> None:
        self.geometry = geometry
        self._tuning, self._sms = tuning, sms
        timeout_ns = min(round(timeout * 1e9), 1 << 61)
        self._endpoint = {"state": buffer, "status": status, "timeout_ns": timeout_ns, "rank": rank}
        self.network = Network(geometry, tuning, self._endpoint, sms, nvshmem)

    def replies_per_expert(self, rows: Rows) -> bool:
        # In the rank layout the caller has already summed a rank's experts.
        return self.geometry.exact and rows.layout != "rank"

    def scratch_bytes(self, rows: int) -> int:
        """What the sends of a dispatch of so many tokens need."""
        waves = self.network.waves_for(rows)
        is_counted = rows > self._tuning.count_above or waves > 1
        return 4 * self.geometry.bins * self._blocks_for(rows) * waves if is_counted else 0

    def dispatch(
        self,
        form: ResultFormat,
        tokens: Tokens,
        arrays: Mapping[str, int],
        routing: int,
        scratch: int,
        direct: DirectMemory | None,
    ) -> Steps:
        direct = direct if self.geometry.is_close_knit else None
        way = "to_relays" if self.geometry.forwards else "to_peers"
        crossing = Crossing("dispatch", way, self._dispatch_signature(form, direct), routing)
        return Steps(
            self._dispatch_sends(form, tokens, crossing, scratch, direct),
            self.network.await_tokens(crossing, form.payload),
            self.dispatch_receive(form, arrays, routing, direct),
        )

    def _dispatch_sends(
        self,
        form: ResultFormat,
        tokens: Tokens,
        crossing: Crossing,
        scratch: int,
        direct: DirectMemory | None,
    ) -> list[Phase]:
        kernel = constants.dispatch_send(
            self.geometry, self._tuning, form.payload, path_of(form, direct)
        )
        blocks_a_token = 1 if scratch else kernel.constants["kMostBlocksAToken"]
        blocks = self._blocks_for(tokens.rows * blocks_a_token)
        waves = self.network.waves_for(tokens.rows)
        ids = {
            "data": tokens.ids,
            "live_count": tokens.live_count,
            "rows": tokens.rows,
            "are_wide": tokens.ids_are_wide,
        }
        counting = {"ids": ids, "counted": {"counts": scratch, "runs": blocks * waves}}
        may_keep = self.geometry.is_close_knit and not direct
        send = partial(
            kernel.launch,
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
            routing={"base": crossing.routing},
            keep_rows=may_keep and tokens.rows > self._tuning.keep_above,
            reply_per_expert=self.replies_per_expert(form.rows),
            signature=crossing.signature,
        )
        sends = []
        for wave in range(waves):
            sends.append(send(wave=wave))
            sends += self.network.ship_tokens(crossing, form.payload, wave == waves - 1)
        first = [self._plain("count_runs").launch(blocks, **counting)] if scratch else []
        if direct is None:
            return [first + sends]
        announce = self._plain("dispatch_announce")
        first.append(
            announce.launch(1, self=self._endpoint, **counting, signature=crossing.signature)
        )
        return [first, sends]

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
        self,
        rows: Rows,
        y: int,
        sums: Sums,
        routing: int,
        direct: DirectMemory | None,
        is_split: bool,
    ) -> Steps:
        """`direct` is the result whose y this is, if any. In a call that `is_split`, the caller
        may reuse any other y after the send.
        """
        geometry, tuning, per_expert = self.geometry, self._tuning, self.replies_per_expert(rows)
        # In other layouts a home rank would have to read a row for each expert over the link.
        direct = direct if rows.layout == "rank" and geometry.is_close_knit else None
        signature = _signature("combine", per_expert, direct and direct.number)
        common = {"self": self._endpoint, "routing": {"base": routing}, "signature": signature}
        leaves_own_rows = rows.layout == "rank" and not (direct or is_split)
        blocks = self._blocks_for(geometry.most_arrivals)
        source = {"y": y, "capacity": rows.capacity, **common}
        if direct:
            send = self._plain("combine_offer").launch(1, **common)
        elif per_expert or rows.layout == "rank":
            kernel = constants.combine_copy(geometry, tuning, per_expert)
            send = kernel.launch(blocks, leaves_own_rows=leaves_own_rows, **source)
        else:
            send = constants.combine_sum(geometry, tuning).launch(blocks, **source)

        bias, second_bias, *_ = *sums.biases, 0, 0
        receive = constants.combine_receive(geometry, tuning, per_expert, bool(direct)).launch(
            self._blocks_for(sums.rows * ceil_div(geometry.row_bytes, 2048)),
            out=sums.out,
            bias=bias,
            second_bias=second_bias,
            weights=sums.weights or routing + geometry.routing_offsets["weights"],
            y_of=direct.table + 8 * geometry.num_ranks if direct else 0,
            own_y=y if leaves_own_rows else 0,
            capacity=direct.layout.capacity if direct else rows.capacity,
            rows=sums.rows,
            **common,
        )
        way = "from_relays" if geometry.relays_sum else "to_peers"
        return self._homeward(send, Crossing("combine", way, signature, routing), receive)

    def combine_weights(self, rows: Rows, values: int, count: int, out: int, routing: int) -> Steps:
        signature = _signature("combine_weights")
        common = {"self": self._endpoint, "routing": {"base": routing}, "signature": signature}
        send, receive = self._plain("weights_send"), self._plain("weights_receive")
        tokens_a_block = ceil_div(send.threads, self.geometry.top_k)
        return self._homeward(
            send.launch(
                self._blocks_for(self.geometry.most_arrivals // tokens_a_block),
                values=values,
                capacity=rows.capacity,
                by_rank=rows.layout == "rank",
                **common,
            ),
            Crossing("combine", "to_peers", signature, routing),
            receive.launch(
                self._blocks_for(count // tokens_a_block), out=out, rows=count, **common
            ),
        )

    def _homeward(self, send: Launch, crossing: Crossing, receive: Launch) -> Steps:
        sends = [send, *self.network.ship_replies(crossing)]
        return Steps([sends], self.network.await_replies(crossing), receive)

    def _plain(self, name: str) -> Kernel:
        return constants.plain_kernel(name, self.geometry, self._tuning)

    def _blocks_for(self, jobs: int) -> int:
        # A rank with no tokens still has to signal and to wait.
        return max(1, min(jobs, self._sms))

    def _dispatch_signature(self, form: ResultFormat, direct: DirectMemory | None) -> int:
        per_expert = self.replies_per_expert(form.rows)
        return _signature(
            "dispatch", self.geometry, form.payload, per_expert, direct and direct.number
        )


def _row_layout(rows: Rows, capacity: int) -> dict[str, int]:
    return {"kind": LAYOUTS.index(rows.layout), "alignment": rows.alignment, "capacity": capacity}
