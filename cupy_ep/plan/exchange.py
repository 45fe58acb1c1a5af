"""The launches of one rank's dispatches and combines."""

import copy
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from .builds import COPY_BYTES, QUIET, Builds, InPlace, Replies
from .codes import Half, LayoutKind
from .direct import DirectMemory
from .formats import RESULT_FIELDS, ArraySpec, Payload, ResultFormat, Rows
from .kernels import Kernel, Launch, Phase
from .paths import Path, choose_path
from .sizes import DISPATCH_NUMBER_OFFSET, ORIGIN_OFFSET, Geometry, ceil_div
from .steps import (
    COMMON_STEPS,
    EVERYTHING,
    ONLY_HEADERS,
    Part,
    Schedule,
    Step,
    in_one_launch,
    in_rounds,
)
from .structs import START, Address
from .tokens import Tokens

# Eight of them still fit in the kernels' 64 bits.
_LONGEST_TIMEOUT_NS = 1 << 60
# The blocks that number a long dispatch's tokens.
_MOST_RUNS = 128
# See Totals in totals.cuh.
TOTALS = ("load", "source_ends", "source_matrix", "expert_ends", "source_runs")


class Labels(NamedTuple):
    """How a result in an arena differs from a Dispatched: see result.cuh and totals.cuh."""

    columns: int = 0
    ids_are_wide: bool = False
    alignment: int = 1
    counted: Address = 0


class Destination(NamedTuple):
    """Where a dispatch puts what arrives. With no `arrays` it only counts the rows."""

    form: ResultFormat
    arrays: Mapping[str, Address]
    handle: Address
    zeroing: int
    direct: DirectMemory | None = None
    agreed: tuple[int, ...] = ()  # Joins the call's signature, so must be the same on all ranks.
    layer_signature: Address = 0  # Likewise, but an int32 on the GPU.
    labels: Labels | None = None


class Sums(NamedTuple):
    """The home side of a combine."""

    rows: int
    out: Address
    biases: Sequence[Address]
    choices: Tokens | None  # Its weights take the place of the dispatch's.
    weighted: bool
    early_sums: Address  # Room for float32 sums that a start makes, and its wait finishes.
    biases_only_tokens: bool = False
    is_fp8: bool = False  # The replies, on the link.
    row_weights: Address = 0  # In place of the dispatch's. If exact, `choices` has them too.


class Sms(NamedTuple):
    """What a rank may use of its GPU."""

    waiting: int  # In a launch that may wait for peers, which may need SMs of the same GPU.
    in_rounds: int  # In a launch that never waits.
    most_sharers: int = 1  # Ranks whose rings share an L2 cache, on whichever GPU has the most.


@cache
def _digest(*facts: object) -> int:
    """Of what ranks must agree on in a call."""
    return zlib.crc32(repr(facts).encode())


class Planner:
    """Plans one rank's exchanges. Each step is a phase, so that other launches fit between them.

    Attributes:
        geometry: That of its calls. Its `max_tokens` may be below that of the kernels.
        handle_offsets: Where each part of a handle starts.
        counterparts: The kernels that the calls planned so far would need, whole or split in two.
    """

    def __init__(
        self, builds: Builds, rank: int, buffer: int, status: int, timeout: float, sms: Sms
    ) -> None:
        self.geometry, self.rank, self._builds, self._sms = builds.geometry, rank, builds, sms
        self.endpoint: dict[str, Any] = {
            "state": buffer,
            "status": status,
            "timeout_ns": round(min(timeout * 1e9, _LONGEST_TIMEOUT_NS)),
            "start": START,
            "rank": rank,
        }
        self.path = partial(choose_path, self.geometry)
        self.counterparts: set[Kernel] = set()
        self._own_tokens = self.geometry.max_tokens

    @property
    def handle_offsets(self) -> dict[str, int]:
        return self.geometry.handle_offsets(self._own_tokens)

    def handle_spec(self, capacity: int) -> ArraySpec:
        """A dispatch's scratch ends the handle, so that a call needs no memory but its result."""
        tokens = self._own_tokens
        runs = (tokens > self._builds.most_unnumbered) * self._runs(tokens)
        # In an arena a handle also serves calls with other windows, and on other SMs.
        runs = min(tokens, _MOST_RUNS) if self.geometry.arena else runs
        return ArraySpec((self._handle_bytes(capacity) // 4 + runs * self.geometry.bins,), "int32")

    def most_handle_bytes(self, capacity: int) -> int:
        """With its scratch, on any GPU."""
        runs = ceil_div(self.geometry.max_tokens, self._builds.most_unnumbered)
        return self._handle_bytes(capacity) + 4 * min(runs, _MOST_RUNS) * self.geometry.bins

    def narrowed(self, sms: int) -> "Planner":
        """For calls on no more than so many SMs."""
        narrow, own = copy.copy(self), self._sms
        narrow._sms = own._replace(waiting=min(own.waiting, sms), in_rounds=min(own.in_rounds, sms))
        return narrow

    def reshaped(self, shape: Geometry, max_tokens: int, own_tokens: int) -> "Planner":
        """For calls of another `shape` in the same arena. Neither count is compiled in."""
        other = copy.copy(self)
        other._builds, other._own_tokens = self._builds._replace(geometry=shape), own_tokens
        other.geometry = replace(shape, max_tokens=max_tokens)
        other.path, other.counterparts = partial(choose_path, shape), set()
        return other

    def kernels_for_any_length(self, is_cut: bool) -> list[Kernel]:
        """Those that its calls so far would need with more tokens. `is_cut` adds their halves."""
        numbering = map(self._builds.numbering, ("count_runs", "number_tokens"))
        return [*numbering, *((COPY_BYTES, *self.counterparts) if is_cut else ())]

    def plain_kernel(self, name: str) -> Kernel:
        return self._builds.plain(name)

    def quiet(self) -> Phase:
        """Takes the place of a receive that will never run."""
        is_needed = self._builds.nvshmem and self.geometry.nodes.has_network
        return [QUIET.launch(1, unused=0)] if is_needed else []

    def copy(self, to: Address, source: Address, nbytes: int) -> Launch:
        blocks = min(ceil_div(nbytes + 1, 16 * COPY_BYTES.threads), self._sms.in_rounds)
        return COPY_BYTES.launch(blocks, **{"to": to, "from": source, "bytes": nbytes})

    def dispatch_steps(
        self, schedule: Schedule, path: Path, payload: Payload, rows: int, pauses: bool
    ) -> tuple[list[Step], list[Step]]:
        """The steps to enqueue first, and the rest.

        If the call is split, or `pauses` for other work between them, the first wait for no peer.
        """
        geometry, forwards = self.geometry, path.name == "forwarded"
        if schedule.rounds:
            first, *rest = in_rounds(geometry, schedule.rounds, forwards)
            return [Step(sent=ONLY_HEADERS)] * (path.name == "direct") + [first], rest
        if not (schedule.is_split or pauses):
            return [in_one_launch(forwards)], []
        rest_step = Step.receiving(EVERYTHING, forwards)
        if rows <= geometry.window:
            return [Step(sent=Part(0, geometry.window))], [rest_step]
        ring = self._ring(schedule, path, payload.slot(geometry).nbytes)
        return [Step(sent=Part(0, ring))], [rest_step._replace(sent=Part(ring, EVERYTHING.end))]

    def number_tokens(self, tokens: Tokens, to: Destination) -> Phase:
        """Goes before a dispatch's first step."""
        if tokens.rows <= self._builds.most_unnumbered:
            return []
        capacity = to.form.rows.capacity if to.arrays else 0
        blocks, counts = self._runs(tokens.rows), to.handle + self._handle_bytes(capacity)
        routing, handle = tokens.routing, self._handle(to.handle, capacity)
        return [
            self._builds.numbering("count_runs").launch(blocks, ids=routing["ids"], counts=counts),
            self._builds.numbering("number_tokens").launch(
                blocks, self=self.endpoint, routing=routing, counts=counts, handle=handle
            ),
        ]

    def dispatch(
        self,
        schedule: Schedule,
        path: Path,
        steps: Sequence[Step],
        tokens: Tokens,
        to: Destination,
        *,
        opens: bool,
        closes: bool,
    ) -> list[Phase]:
        """`opens` and `closes` say whether `steps` has the call's first launch, and its last."""
        geometry, form, labels = self.geometry, to.form, to.labels or Labels()
        direct = to.direct if path.name == "direct" else None
        ring = self._ring(schedule, path, form.payload.slot(geometry).nbytes)
        facts = geometry, ring, form.payload, path.exact, direct and direct.number, to.agreed
        params = {
            "self": self.endpoint,
            "signature": {
                "dispatch": tokens.repeated + ORIGIN_OFFSET
                if tokens.repeated
                else to.layer_signature,
                "kind": _digest("dispatch", *facts, bool(tokens.repeated)),
            },
            "tokens": {
                "x": tokens.x,
                "scales": tokens.scales,
                "global_scale": {
                    "on_gpu": tokens.global_scale_on_gpu,
                    "otherwise": tokens.global_scale,
                },
                "routing": tokens.routing,
                "counts": {"data": tokens.counts, "are_wide": tokens.counts_are_wide},
                "keep_repeats": tokens.keep_repeats,
                "are_numbered": tokens.rows > self._builds.most_unnumbered,
            },
            "targets": {
                "results": direct.table if direct else 0,
                "scales_offset": direct.layout.scales_offset if direct else 0,
                "layout": _row_layout(form.rows, direct.layout.capacity if direct else 0),
            },
            "out": {
                **{field: to.arrays.get(field, 0) for field in RESULT_FIELDS},
                "layout": _row_layout(form.rows, form.rows.capacity),
                "columns": {"actual": labels.columns},
                "ids_are_wide": labels.ids_are_wide,
                "source_stride": 0 if to.labels else geometry.max_tokens,
                "scale_column_stride": form.scale_column_stride,
                "scales_are_tiled": form.scale_order == "tile",
            },
            "handle": self._handle(to.handle, form.rows.capacity if to.arrays else 0),
            "totals": {name: to.arrays.get(name, 0) for name in TOTALS}
            | {"alignment": labels.alignment},
            "counted": labels.counted,
            "zeroing": to.zeroing,
        }
        build = partial(self._builds.dispatch, payload=form.payload, in_place=_in_place(path, form))
        self.counterparts.update(map(build, COMMON_STEPS))
        phases: list[Phase] = []
        for number, step in enumerate(steps):
            if step.sent.begin >= max(tokens.rows, 1):
                phases.append([])  # A round for other ranks' tokens.
                continue
            most = geometry.max_tokens if step.received.runs or step.relayed.runs else tokens.rows
            most = most if max(part.end for part in step) else 0
            blocks = self._blocks(schedule, max(most, 1) * geometry.num_ranks)
            edges = opens and number == 0, closes and number == len(steps) - 1
            phases.append(
                [build(step).launch(blocks, step=self._step(step, ring, blocks, *edges), **params)]
            )
        return phases

    def combine(
        self,
        schedule: Schedule,
        path: Path,
        rows: Rows,
        y: Address,
        sums: Sums,
        handle: Address,
        direct: DirectMemory | None,
    ) -> list[Phase]:
        """`direct` is the result whose y this is, if any."""
        geometry, direct = self.geometry, direct if path.name == "direct" else None
        ring = self._ring(schedule, path, geometry.reply_bytes(sums.is_fp8))
        drops_weights = not sums.weighted and rows.layout != "rank"
        replies_as = geometry.hidden, geometry.dtype, path.exact, drops_weights, sums.is_fp8
        facts = "combine", ring, direct and direct.number, *replies_as
        choices = sums.choices or Tokens(
            sums.rows,
            0,
            0,
            weights=handle + self.handle_offsets["weights"],
            weight_columns=geometry.top_k,
        )
        params = self._homeward(handle, rows.capacity, facts) | {
            "sums": {
                "out": sums.out,
                "bias": sums.biases[0],
                "second_bias": sums.biases[1],
                "routing": choices.routing,
                "rows": sums.rows,
                "biases_only_tokens": sums.biases_only_tokens,
            }
        }
        pieces = sums.rows * ceil_div(geometry.row_bytes, 1024)
        if direct:
            schedule = schedule._replace(rounds=min(schedule.rounds, 1))
            params |= {"y_of": direct.table + 8 * geometry.num_ranks}
            params |= {"capacity": direct.layout.capacity}
            build: Callable[[Step], Kernel] = self._builds.combine_direct
        else:
            # The caller of a start may reuse y before the wait, and FP8 rounds every row alike.
            leaves_own_rows = rows.layout == "rank" and not (schedule.is_split or sums.is_fp8)
            is_weighted = sums.weighted and rows.layout != "rank"
            outputs = {"y": y, "capacity": rows.capacity, "is_weighted": is_weighted}
            params |= {
                "outputs": outputs
                | {"leaves_own_rows": leaves_own_rows, "weights": sums.row_weights}
            }
            params |= {"early_sums": sums.early_sums}
            # A cast needs its rows in registers, and sums have the deeper queue for that.
            are_sums = not path.exact and (rows.layout != "rank" or sums.is_fp8)
            replies = Replies(are_sums, path.exact, sums.is_fp8, bool(sums.row_weights))
            build = partial(self._builds.combine, replies=replies)
        self.counterparts.update(map(build, COMMON_STEPS))

        steps, phases = self._homeward_steps(schedule, path), []
        halves = [Half.START, Half.WAIT] if schedule.is_split else [Half.BOTH_HALVES] * len(steps)
        if schedule.is_deferred and not direct:
            steps = [Step(sent=Part(0, geometry.window)), *steps]
            halves = [Half.START_IF_SHORT, Half.START_IF_LONG, Half.WAIT]
        for number, step in enumerate(steps):
            jobs = max(step.received.runs * pieces, geometry.num_ranks)
            if not direct:
                params["half"] = halves[number]
                if step.sent.runs or step.relayed.runs:
                    jobs = max(jobs, geometry.most_arrivals)
            blocks = self._blocks(schedule, jobs)
            when = self._step(step, ring, blocks, number == 0, number == len(steps) - 1)
            phases.append([build(step).launch(blocks, step=when, **params)])
        return phases

    def combine_weights(
        self,
        schedule: Schedule,
        path: Path,
        rows: Rows,
        values: Address,
        count: int,
        out: Address,
        handle: Address,
        columns: int = 0,
        sums_ranks: bool = False,
    ) -> list[Phase]:
        geometry, kernel = self.geometry, self._builds.combine_weights()
        launch = partial(
            kernel.launch,
            blocks := self._blocks(schedule, geometry.max_tokens),
            **self._homeward(handle, rows.capacity, ("combine_weights",)),
            values=values,
            capacity=rows.capacity,
            by_rank=rows.layout == "rank",
            out=out,
            rows=count,
            columns={"actual": columns},
            sums_ranks=sums_ranks,
        )
        steps = self._homeward_steps(schedule, path)
        return [
            [
                launch(
                    step=self._step(
                        step, geometry.window, blocks, number == 0, number == len(steps) - 1
                    )
                )
            ]
            for number, step in enumerate(steps)
        ]

    def _homeward_steps(self, schedule: Schedule, path: Path) -> list[Step]:
        """Of a combine, or of one for the weights."""
        geometry, forwards = self.geometry, path.name == "forwarded"
        if schedule.rounds:
            return in_rounds(geometry, schedule.rounds, forwards)
        if not schedule.is_split:
            return [in_one_launch(forwards)]
        # See Half in combine.cu.
        may_be_long = geometry.max_tokens > geometry.window and path.name != "direct"
        start = in_one_launch(forwards) if may_be_long else Step(sent=Part(0, geometry.window))
        return [start, Step.receiving(EVERYTHING, forwards)]

    def _homeward(self, handle: Address, capacity: int, facts: tuple[Any, ...]) -> dict[str, Any]:
        return {
            "self": self.endpoint,
            "signature": {"dispatch": handle + DISPATCH_NUMBER_OFFSET, "kind": _digest(*facts)},
            "handle": self._handle(handle, capacity),
        }

    def _handle(self, address: Address, capacity: int) -> dict[str, Address]:
        return {part: address + offset for part, offset in self.handle_offsets.items()} | {
            "most_tokens": self.geometry.max_tokens,
            "most_arrivals": self.geometry.arrivals_in_handle(capacity),
        }

    def _handle_bytes(self, capacity: int) -> int:
        return self.geometry.handle_bytes(capacity, self._own_tokens)

    def _ring(self, schedule: Schedule, path: Path, slot_bytes: int) -> int:
        """The slots that a long call uses: few enough to stay in the L2 cache."""
        geometry = self.geometry
        if schedule.rounds or path.name == "direct" or not geometry.is_p2p_only:
            return geometry.window
        token_bytes = min(geometry.top_k, geometry.num_ranks) * slot_bytes * self._sms.most_sharers
        return min(geometry.window, max(2, self._builds.tuning.ring_bytes // token_bytes))

    def _step(
        self, step: Step, ring: int, blocks: int, opens: bool, closes: bool
    ) -> dict[str, Any]:
        parts = {name: part._asdict() for name, part in step._asdict().items()}
        # A sender's job and a receiver's have to fit in the ring together.
        batch = max(1, min(ring // (self._builds.tuning.jobs_in_ring * blocks), ring // 2))
        return parts | {"opens": opens, "closes": closes, "ring": ring, "batch": batch}

    def _blocks(self, schedule: Schedule, jobs: int) -> int:
        # A rank with no tokens still has to send its headers and to wait.
        return max(1, min(jobs, self._sms.in_rounds if schedule.rounds else self._sms.waiting))

    def _runs(self, rows: int) -> int:
        return min(ceil_div(rows, self._builds.most_unnumbered), self._sms.in_rounds, _MOST_RUNS)


def _in_place(path: Path, form: ResultFormat) -> InPlace:
    if path.name != "direct":
        return InPlace()
    # Scales that are scattered or packed on arrival would cross the link in tiny writes.
    return InPlace(True, form.scale_order == "row" and form.payload.cast != "ue8m0")


def _row_layout(rows: Rows, capacity: int) -> dict[str, int]:
    kind = LayoutKind[f"{rows.layout.upper()}_LAYOUT"]
    batch_rows = rows.shape[-1] if rows.layout == "batched" else 0
    # With these, a product and a shift divide every row number exactly.
    shift = 31 + max(batch_rows - 1, 0).bit_length()
    return {
        "kind": kind,
        "alignment": rows.alignment,
        "capacity": capacity,
        "most_arrivals": rows.shape[0] if rows.layout == "indexed" else 0,
        "batch_rows": batch_rows,
        "batch_multiplier": batch_rows and ceil_div(1 << shift, batch_rows),
        "batch_shift": shift,
    }
