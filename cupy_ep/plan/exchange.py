"""The launches of one rank's dispatches and combines."""

import zlib
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

from . import constants
from .direct import DirectMemory
from .formats import LAYOUTS, RESULT_FIELDS, ArraySpec, ResultFormat, Rows
from .kernels import Kernel, Launch, Phase
from .network import Crossing, Network
from .paths import Path, choose_path
from .sizes import DISPATCH_NUMBER_OFFSET, NUM_TOKENS_OFFSET, ORIGIN_OFFSET, Geometry, ceil_div
from .structs import START, Address
from .tuning import Tuning

# Three of them still fit in the kernels' 64 bits.
_LONGEST_TIMEOUT_NS = 1 << 61


class Tokens(NamedTuple):
    """The inputs of a dispatch."""

    rows: int
    x: Address
    scales: Address
    ids: Address
    ids_are_wide: bool
    weights: Address
    live_count: Address
    repeated: Address = 0  # The handle that routes them, if one does.

    @classmethod
    def routed_as(
        cls,
        geometry: Geometry,
        routing: Address,
        rows: int,
        x: Address,
        scales: Address,
        weights: Address,
    ) -> "Tokens":
        """Tokens that take the ids, and by default the weights, which a handle has kept."""
        at = geometry.routing_offsets
        ids, weights = routing + at["experts"], weights or routing + at["weights"]
        return cls(rows, x, scales, ids, False, weights, routing + NUM_TOKENS_OFFSET, routing)


class Sums(NamedTuple):
    """The home side of a combine."""

    rows: int
    out: Address
    biases: Sequence[Address]
    weights: Address
    weighted: bool


class Steps(NamedTuple):
    sends: list[Phase]
    receives: list[Phase]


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
        self.geometry, self.rank = geometry, rank
        self._tuning, self._sms = tuning, sms
        self._endpoint = {
            "state": buffer,
            "status": status,
            "timeout_ns": round(min(timeout * 1e9, _LONGEST_TIMEOUT_NS)),
            "start": START,
            "rank": rank,
        }
        self.network = Network(geometry, tuning, self._endpoint, sms, nvshmem)
        self.path = partial(choose_path, geometry, tuning)
        # A dispatch's scratch follows the routing, so that a call needs no memory but its result.
        handle_bytes = geometry.routing_offsets["end"] + self._scratch_bytes(geometry.max_tokens)
        self.handle_spec = ArraySpec((handle_bytes // 4,), "int32")

    def dispatch(
        self,
        path: Path,
        form: ResultFormat,
        tokens: Tokens,
        arrays: Mapping[str, Address],
        routing: Address,
        direct: DirectMemory | None,
        zero_unused: bool,
    ) -> Steps:
        direct = direct if path.name == "direct" else None
        signature = self.dispatch_signature(path, form, direct, tokens.repeated)
        way = "to_relays" if path.name == "forwarded" else "to_peers"
        crossing = Crossing("dispatch", way, signature, routing)
        receive = self.dispatch_receive(path, form, arrays, routing, signature, zero_unused)
        return Steps(
            self._dispatch_sends(path, form, tokens, crossing, direct),
            [*self.network.await_tokens(crossing, form.payload), [receive, *self.network.quiet()]],
        )

    def dispatch_signature(
        self, path: Path, form: ResultFormat, direct: DirectMemory | None, repeated: Address
    ) -> dict[str, Address]:
        facts = self.geometry, form.payload, path.exact, direct and direct.number, bool(repeated)
        origin = repeated + ORIGIN_OFFSET if repeated else 0
        return {"dispatch": origin, "kind": _signature("dispatch", *facts)}

    def _scratch_bytes(self, rows: int) -> int:
        """What the sends of a dispatch of so many tokens need."""
        waves = self.network.waves_for(rows)
        is_counted = rows > self._tuning.count_above or waves > 1
        return 4 * self.geometry.bins * self._blocks_for(rows) * waves if is_counted else 0

    def _dispatch_sends(
        self,
        path: Path,
        form: ResultFormat,
        tokens: Tokens,
        crossing: Crossing,
        direct: DirectMemory | None,
    ) -> list[Phase]:
        in_place = _in_place(path, form)
        kernel = constants.dispatch_send(self.geometry, self._tuning, form.payload, in_place)
        is_counted = self._scratch_bytes(tokens.rows)
        scratch = crossing.routing + self.geometry.routing_offsets["end"] if is_counted else 0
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
            keep_rows=path.fetched,
            reply_per_expert=path.exact,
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
        path: Path,
        form: ResultFormat,
        arrays: Mapping[str, Address],
        routing: Address,
        signature: dict[str, Address],
        zero_unused: bool,
    ) -> Launch:
        """With no `arrays` it only works out the rows needed, into the routing's first word."""
        in_place = _in_place(path, form)
        kernel = constants.dispatch_receive(self.geometry, self._tuning, form.payload, in_place)
        return kernel.launch(
            self._blocks_for(self.geometry.most_arrivals) if arrays else 1,
            self=self._endpoint,
            out={
                **{field: arrays.get(field, 0) for field in RESULT_FIELDS},
                "layout": _row_layout(form.rows, form.rows.capacity),
                "scale_column_stride": form.scale_column_stride,
            },
            routing={"base": routing},
            count_only=not arrays,
            zero_unused=zero_unused,
            signature=signature,
        )

    def combine(
        self,
        path: Path,
        rows: Rows,
        y: Address,
        sums: Sums,
        routing: Address,
        direct: DirectMemory | None,
        is_split: bool,
    ) -> Steps:
        """`direct` is the result whose y this is, if any. In a call that `is_split`, the caller
        may reuse any other y after the send.
        """
        geometry, tuning, per_expert = self.geometry, self._tuning, path.exact
        direct = direct if path.name == "direct" else None
        drops_weights = not sums.weighted and rows.layout != "rank"
        signature = _signature("combine", per_expert, direct and direct.number, drops_weights)
        common = {"self": self._endpoint, "routing": {"base": routing}, "signature": signature}
        # An empty y may have no address, which the receive would take for none.
        leaves_own_rows = rows.layout == "rank" and rows.capacity > 0 and not (direct or is_split)
        blocks = self._blocks_for(geometry.most_arrivals)
        source = {"y": y, "capacity": rows.capacity, **common}
        if direct:
            send = self._plain("combine_offer").launch(1, **common)
        elif per_expert or rows.layout == "rank":
            kernel = constants.combine_copy(geometry, tuning, per_expert)
            send = kernel.launch(blocks, leaves_own_rows=leaves_own_rows, **source)
        else:
            kernel = constants.combine_sum(geometry, tuning)
            send = kernel.launch(blocks, is_weighted=sums.weighted, **source)

        bias, second_bias = sums.biases
        kernel = constants.combine_receive(
            geometry, tuning, per_expert, bool(direct), sums.weighted or not per_expert
        )
        receive = kernel.launch(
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
        way = "from_relays" if path.name == "forwarded" else "to_peers"
        return self._homeward(send, _crossing_home(way, signature, routing), receive)

    def combine_weights(
        self, rows: Rows, values: Address, count: int, out: Address, routing: Address
    ) -> Steps:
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
            _crossing_home("to_peers", signature, routing),
            receive.launch(
                self._blocks_for(count // tokens_a_block), out=out, rows=count, **common
            ),
        )

    def _homeward(self, send: Launch, crossing: Crossing, receive: Launch) -> Steps:
        sends = [send, *self.network.ship_replies(crossing)]
        receives = [*self.network.await_replies(crossing), [receive, *self.network.quiet()]]
        return Steps([sends], receives)

    def _plain(self, name: str) -> Kernel:
        return constants.plain_kernel(name, self.geometry, self._tuning)

    def _blocks_for(self, jobs: int) -> int:
        # A rank with no tokens still has to signal and to wait.
        return max(1, min(jobs, self._sms))


def _in_place(path: Path, form: ResultFormat) -> constants.InPlace:
    if path.name != "direct":
        return constants.InPlace()
    # Scales that are scattered or packed on arrival would cross the link in tiny writes.
    return constants.InPlace(True, form.scale_order == "row" and form.payload.cast != "ue8m0")


def _crossing_home(way: str, kind: int, routing: Address) -> Crossing:
    signature = {"dispatch": routing + DISPATCH_NUMBER_OFFSET, "kind": kind}
    return Crossing("combine", way, signature, routing)


def _row_layout(rows: Rows, capacity: int) -> dict[str, int]:
    return {"kind": LAYOUTS.index(rows.layout), "alignment": rows.alignment, "capacity": capacity}
