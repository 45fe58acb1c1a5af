"""Each exchange kernel with the constants that it is compiled for. No token count is among them."""

from functools import cache
from typing import NamedTuple

from .formats import Payload
from .kernels import Kernel
from .nodes import Nodes
from .sizes import (
    CACHE_LINE_BYTES,
    ITEM_BYTES,
    MAX_RANKS,
    VECTOR_BYTES,
    Geometry,
    Slot,
    ceil_div,
    round_up,
)
from .steps import Step
from .tuning import SumTuning, TeamWarps, Tuning

JUNCTION = Kernel("junction", {"kThreads": 32})
COPY_BYTES = Kernel("copy_bytes", {"kThreads": 1024})
CLEAR_COUNTS = Kernel("clear_counts", {"kThreads": 256})
GATHER_ITEMS = Kernel("gather_items", {"kThreads": 256})
TAKE_WAITS = Kernel("take_waits", {"kThreads": MAX_RANKS})
QUIET = Kernel("quiet", {"kThreads": 32}, links_nvshmem=True)

_CELL_BYTES = 16


class InPlace(NamedTuple):
    """What a dispatch's send writes straight into the result, and not into a slot."""

    rows: bool = False
    scales: bool = False


class Replies(NamedTuple):
    """What a combine makes of the rows of `y`: see reply_rows.cuh and reply.cuh."""

    are_sums: bool
    row_for_each_expert: bool = False
    are_fp8: bool = False
    has_row_weights: bool = False


class Teams(NamedTuple):
    """The threads of each team of a block."""

    announcers: int
    senders: int
    relays: int
    receivers: int
    mappers: int = 0

    @classmethod
    def of_warps(cls, senders: int, relays: int, receivers: int) -> "Teams":
        return cls(32 * (senders > 0), 32 * senders, 32 * relays, 32 * receivers)

    @property
    def block_threads(self) -> int:
        """See call.cuh for the warps that are in no team."""
        return sum(self) + 32 * ((self.announcers == 0) + (self.receivers == 0))


def element_constants(dtype: str) -> dict[str, int]:
    return {"kElementBytes": ITEM_BYTES[dtype], "kIsBfloat16": dtype == "bfloat16"}


def tally_constants(nodes: Nodes, num_experts: int, top_k: int, most_tokens: int) -> dict[str, int]:
    """For a kernel whose shared memory is one Tally."""
    bins = num_experts + nodes.num_ranks
    tokens = min(256 if bins <= 512 else 128 if bins <= 2048 else 32, round_up(most_tokens, 32))
    return {
        "kRanks": nodes.num_ranks,
        "kRanksPerNode": nodes.size,
        "kExperts": num_experts,
        "kTopK": top_k,
        "kPadsChoices": False,
        "kTallyTokens": tokens,
        "kSharedBytes": round_up(4 * bins * (1 + tokens // 32), 16) + 2 * tokens * top_k,
    }


class Builds(NamedTuple):
    """The kernels of a buffer. Without `nvshmem` a put is a copy."""

    geometry: Geometry
    tuning: Tuning
    nvshmem: bool

    @property
    def most_unnumbered(self) -> int:
        """The most tokens that a send numbers by itself."""
        return min(_tally(self)["kTallyTokens"], self.tuning.number_above, self.geometry.window)

    def numbering(self, name: str) -> Kernel:
        return _numbering(self, name)

    def plain(self, name: str) -> Kernel:
        """One with no teams and no shared memory, and a thread for each rank there can be."""
        return _plain(self, name)

    def dispatch(self, step: Step, payload: Payload, in_place: InPlace) -> Kernel:
        teams = self._teams(step, self.tuning.dispatch_warps, self.geometry.forwards)
        mappers = 32 * self.tuning.mapper_warps * (teams.receivers > 0)
        return _dispatch(self, teams._replace(mappers=mappers), payload, in_place)

    def combine(self, step: Step, replies: Replies) -> Kernel:
        teams = self._teams(step, self.tuning.combine_warps, self.geometry.relays_sum)
        return _combine(
            self, teams, replies._replace(are_sums=replies.are_sums or not teams.senders)
        )

    def combine_direct(self, step: Step) -> Kernel:
        warps = self.tuning.combine_warps.lone_receivers
        teams = Teams(32 * step.sent.runs, 0, 0, 32 * warps * step.received.runs)
        return _plain_exchange(self, "combine_direct", teams)

    def combine_weights(self) -> Kernel:
        warps = self.tuning.network_warps
        return _plain_exchange(self, "combine_weights", Teams.of_warps(warps, 0, warps))

    def _teams(self, step: Step, warps: TeamWarps, forwards: bool) -> Teams:
        # A link with NVSHMEM takes seconds, so there one kernel serves every step.
        if self.geometry.nodes.has_network:
            each = self.tuning.network_warps
            return Teams.of_warps(each, each * forwards, each)
        if step.sent.runs and step.received.runs:
            return Teams.of_warps(warps.senders, 0, warps.receivers)
        return Teams.of_warps(
            warps.lone_senders * step.sent.runs, 0, warps.lone_receivers * step.received.runs
        )


def _tally(builds: Builds) -> dict[str, int]:
    geometry = builds.geometry
    return tally_constants(
        geometry.nodes, geometry.num_experts, geometry.top_k, geometry.max_tokens
    )


def _buffer_constants(builds: Builds) -> dict[str, int]:
    geometry, tuning = builds.geometry, builds.tuning
    return {
        **_tally(builds),
        **element_constants(geometry.dtype),
        "kHidden": geometry.hidden,
        "kMaxTokens": geometry.max_tokens,
        "kWindow": geometry.window,
        "kMostWindow": geometry.most_window,
        "kCountedExperts": geometry.counted_experts,
        "kPadsChoices": geometry.arena is not None,
        "kWritesTotals": geometry.arena is not None,
        "kMasks": geometry.masks,
        "kHasRelays": geometry.forwards,
        "kMostClients": geometry.forwards * geometry.nodes.most_clients,
        "kLinks": geometry.links,
        "kHeaderBytes": geometry.header_bytes,
        "kMailboxBytes": geometry.mailbox_bytes,
        "kStatisticsOffset": geometry.buffer_offsets["statistics"],
        "kLinksOffset": geometry.buffer_offsets["links"],
        "kOutboxesOffset": geometry.buffer_offsets["outboxes"],
        "kBufferBytes": geometry.buffer_bytes,
        "kDenseTokens": geometry.dense_tokens,
        "kHandleHeadBytes": geometry.handle_offsets(0)["experts"],
        "kReplyBytes": geometry.row_bytes,
        "kRepliesAreFp8": False,
        "kStageBytes": tuning.stage_bytes,
        "kHomeSumUnits": tuning.home_sum.units,
        "kHomeSumRows": tuning.home_sum.rows,
    }


@cache
def _numbering(builds: Builds, name: str) -> Kernel:
    threads = 32 * builds.tuning.dispatch_warps.lone_senders
    return Kernel(name, _buffer_constants(builds) | {"kThreads": threads})


@cache
def _plain(builds: Builds, name: str) -> Kernel:
    kernel = _exchange(builds, name, Teams(0, 0, 0, MAX_RANKS - 32), 0)
    return Kernel(name, {**kernel.constants, "kSharedBytes": 0}, kernel.links_nvshmem)


def _exchange(builds: Builds, name: str, teams: Teams, more_bytes: int, **own: int) -> Kernel:
    """`more_bytes` is the shared memory that its stages need beside their cells."""
    geometry = builds.geometry
    # An upper bound, which the kernel checks. A relay has cells on both sides, and for headers.
    others = filter(None, teams._replace(relays=0, mappers=0))
    cells = sum(max(threads, geometry.num_ranks) for threads in others)
    small_parts = 32 * geometry.num_ranks + 8 * CACHE_LINE_BYTES
    if teams.relays:
        links = geometry.nodes.most_relay_links
        cells += 2 * max(teams.relays, geometry.nodes.size) + max(teams.relays, links)
        small_parts += 8 * links
    constants = {
        "kThreads": teams.block_threads,
        "kAnnouncers": teams.announcers,
        "kSenders": teams.senders,
        "kRelays": teams.relays,
        "kMappers": teams.mappers,
        "kReceivers": teams.receivers,
        "kForwards": teams.relays > 0,
        "kSharedBytes": _CELL_BYTES * cells + small_parts + more_bytes,
    }
    links_nvshmem = builds.nvshmem and geometry.nodes.has_network
    return Kernel(name, _buffer_constants(builds) | constants | own, links_nvshmem)


def _stage_bytes(tuning: Tuning, threads: int, row_bytes: int) -> int:
    """What a team's RowCopy takes."""
    if not (threads and tuning.stage_bytes):
        return 0
    chunk = ceil_div(row_bytes, ceil_div(row_bytes, tuning.stage_bytes))
    warps = threads // 32
    return warps * round_up(chunk, CACHE_LINE_BYTES) + round_up(8 * warps, CACHE_LINE_BYTES)


def _queue_bytes(sums: SumTuning, threads: int, row_bytes: int) -> int:
    """What a team's SumRows takes for its rows in flight."""
    if not threads:
        return 0
    warps, piece = threads // 32, 32 * VECTOR_BYTES * sums.units
    idle_warps = warps % min(warps, ceil_div(row_bytes, piece))
    return (warps - idle_warps) * piece * sums.rows


def _terms_bytes(geometry: Geometry, teams: Teams) -> int:
    """See SumRows::Shared, which has more than a TermTable."""
    cells = max(min(teams.senders, 2048 // geometry.top_k), geometry.num_ranks)
    return ((8 * geometry.top_k + 4) * cells + VECTOR_BYTES) * (teams.senders > 0)


@cache
def _plain_exchange(builds: Builds, name: str, teams: Teams) -> Kernel:
    return _exchange(builds, name, teams, _terms_bytes(builds.geometry, teams))


@cache
def _dispatch(builds: Builds, teams: Teams, payload: Payload, in_place: InPlace) -> Kernel:
    geometry, tuning, ranks = builds.geometry, builds.tuning, builds.geometry.num_ranks
    whole = payload.slot(geometry)
    slot = Slot(
        0 if in_place.rows else whole.payload_bytes,
        0 if in_place.scales else whole.scale_bytes,
        whole.metadata_bytes,
    )
    nbytes = _stage_bytes(tuning, 0 if payload.cast else teams.senders, payload.row_bytes)
    nbytes += _stage_bytes(tuning, teams.relays, slot.filled_bytes)
    nbytes += _tally(builds)["kSharedBytes"] + in_place.rows * (4 * geometry.bins + 8 * ranks)
    if teams.receivers:
        nbytes += 4 * (ranks + 1) * (geometry.most_local_experts + 2)
    return _exchange(
        builds,
        "dispatch",
        teams,
        nbytes,
        kDirect=in_place.rows,
        kScalesInSlot=not in_place.scales,
        kInputBytes=geometry.row_bytes if payload.cast else payload.row_bytes,
        kPayloadBytes=whole.payload_bytes,
        kScaleBytes=whole.scale_bytes,
        kSlotBytes=slot.nbytes,
        kCasts=payload.cast is not None,
        kCastPieces=2 if 0 < teams.senders < 14 * 32 else 1,
        kPowerOfTwoScales=payload.cast in ("power_of_two", "ue8m0"),
        kIsMxfp8=payload.cast == "mxfp8",
        kIsNvfp4=payload.cast == "nvfp4",
        kResultScaleBytes=payload.scale_bytes,
        kPackScales=payload.cast == "ue8m0",
    )


@cache
def _combine(builds: Builds, teams: Teams, replies: Replies) -> Kernel:
    tuning, row_bytes = builds.tuning, builds.geometry.row_bytes
    # With hundreds of ranks, a small GPU has room for fewer bytes in flight.
    shallower = [tuning.send_sum._replace(rows=n) for n in range(tuning.send_sum.rows, 0, -1)]
    for sums in (*shallower, SumTuning(1, 1)):
        if replies.are_sums:
            nbytes = _queue_bytes(sums, teams.senders, row_bytes)
        else:
            nbytes = _stage_bytes(tuning, 0 if replies.are_fp8 else teams.senders, row_bytes)
        kernel = _exchange(
            builds,
            "combine",
            teams,
            nbytes + _terms_bytes(builds.geometry, teams),
            kSumsRows=replies.are_sums,
            kRowForEachExpert=replies.row_for_each_expert,
            kHasRowWeights=replies.has_row_weights,
            kRepliesAreFp8=replies.are_fp8,
            kReplyBytes=builds.geometry.reply_bytes(replies.are_fp8),
            kSendSumUnits=sums.units,
            kSendSumRows=sums.rows,
        )
        if kernel.shared_bytes <= tuning.shared_bytes:
            break
    return kernel
