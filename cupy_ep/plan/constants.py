"""Each exchange kernel with the constants that it is compiled for. No token count is among them."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from .formats import LAYOUTS, Payload
from .kernels import Kernel
from .nodes import Nodes
from .sizes import (
    CACHE_LINE_BYTES,
    ITEM_BYTES,
    SCALE_CHANNELS,
    VECTOR_BYTES,
    Geometry,
    Slot,
    ceil_div,
    control_offsets,
    round_up,
)
from .tuning import MOST_WAVES, SumTuning, Tuning

# The codes in a Status.
BAD_EXPERT, BAD_TOKEN_COUNT, STALE_HANDLE, TOO_FEW_ROWS, OTHER_START = 1, 2, 3, 4, 5
TIMED_OUT, OTHER_CALL, GAVE_UP, CUT_OFF, NAMED = 1, 2, 3, 4, 5
PHASES = ("dispatch", "combine")

# How a call crosses the network.
WAYS = ("to_peers", "to_relays", "from_relays")

JUNCTION = Kernel("junction", {"kThreads": 32})
QUIET = Kernel("quiet", {"kThreads": 32}, links_nvshmem=True)


class InPlace(NamedTuple):
    """What a dispatch's send writes straight into the result, and not into a slot."""

    rows: bool = False
    scales: bool = False


def element_constants(dtype: str) -> dict[str, int]:
    return {"kElementBytes": ITEM_BYTES[dtype], "kIsBfloat16": dtype == "bfloat16"}


def routing_constants(num_ranks: int, num_experts: int, top_k: int) -> dict[str, int]:
    return {"kRanks": num_ranks, "kExperts": num_experts, "kTopK": top_k}


def _named(pattern: str, values: Mapping[str, int]) -> dict[str, int]:
    return {pattern.format(name.title().replace("_", "")): at for name, at in values.items()}


def _codes(pattern: str, names: Sequence[str]) -> dict[str, int]:
    return _named(pattern, {name: code for code, name in enumerate(names)})


def node_constants(nodes: Nodes, forwards: bool) -> dict[str, int]:
    sizes = {"kRanks": nodes.num_ranks, "kRanksPerNode": nodes.size}
    return sizes | {"kForward": forwards} | _codes("k{}", WAYS)


def _call_constants(num_ranks: int) -> dict[str, int]:
    offsets = control_offsets(num_ranks)
    return {
        "kFlagsOffset": offsets["flags"],
        "kSignalsOffset": offsets["signals"],
        "kWaitsOffset": offsets["waits"],
        "kTimedOut": TIMED_OUT,
        "kOtherCall": OTHER_CALL,
        "kGaveUp": GAVE_UP,
        "kCutOff": CUT_OFF,
        "kNamed": NAMED,
        **_codes("k{}", PHASES),
    }


@cache
def network_kernel(name: str, nodes: Nodes, nvshmem: bool) -> Kernel:
    """These know no shape, so a link against NVSHMEM, which takes seconds, serves every config."""
    own = {"kThreads": 256, "kMostWaves": MOST_WAVES}
    common = _call_constants(nodes.num_ranks) | node_constants(nodes, forwards=False)
    return Kernel(name, own | common, links_nvshmem=nvshmem and nodes.has_network)


def linked_kernels(nodes: Nodes) -> list[Kernel]:
    kernels = [*(network_kernel(name, nodes, True) for name in ("ship", "collect")), QUIET]
    return kernels if nodes.has_network else []


def _exchange_kernel(name: str, geometry: Geometry, tuning: Tuning, **own: int) -> Kernel:
    constants = {
        "kThreads": tuning.threads,
        "kMostLocalExperts": geometry.most_local_experts,
        "kHidden": geometry.hidden,
        "kMaxTokens": geometry.max_tokens,
        "kWaveTokens": tuning.wave_tokens_of(geometry),
        "kRowBytes": geometry.row_bytes,
        "kCacheLineBytes": CACHE_LINE_BYTES,
        # Whether rows are the first to leave the L2 cache again: see cache.cuh.
        "kEvictsLoads": False,
        "kEvictsStores": False,
        "kExact": geometry.exact,
        "kMostRepliesToOne": geometry.most_replies_to_one,
        "kMailboxes": geometry.mailboxes,
        "kMailboxBytes": geometry.mailbox_bytes,
        "kOutboxes": geometry.nodes.most_far_peers,
        "kOutboxBytes": geometry.outbox_bytes,
        "kRelayBoxes": geometry.nodes.most_clients,
        "kRelaysSum": geometry.relays_sum,
        "kMasks": geometry.masks,
        "kFollowsCollect": not geometry.is_close_knit,
        "kStaleHandle": STALE_HANDLE,
        "kTooFewRows": TOO_FEW_ROWS,
        "kOtherStart": OTHER_START,
        "kBadExpert": BAD_EXPERT,
        "kBadTokenCount": BAD_TOKEN_COUNT,
        **_call_constants(geometry.num_ranks),
        **node_constants(geometry.nodes, geometry.forwards),
        **routing_constants(geometry.num_ranks, geometry.num_experts, geometry.top_k),
        **element_constants(geometry.dtype),
        **_codes("k{}Layout", LAYOUTS),
        **_named("k{}Offset", geometry.buffer_offsets),
        **_named("kRouting{}Offset", geometry.routing_offsets),
    }
    return Kernel(name, constants | own)


def _stages(row_bytes: int, tuning: Tuning, more_bytes: int = 0) -> dict[str, int]:
    """A stage and a barrier for each warp, if rows of this size can be copied in bulk."""
    if not (row_bytes and tuning.stage_bytes) or row_bytes % VECTOR_BYTES:
        return {"kStageBytes": 0, "kSharedBytes": more_bytes}
    chunks = ceil_div(row_bytes, tuning.stage_bytes)
    stage = round_up(ceil_div(row_bytes, chunks), CACHE_LINE_BYTES)
    return {"kStageBytes": stage, "kSharedBytes": tuning.threads // 32 * (stage + 8) + more_bytes}


def _message(geometry: Geometry, payload: Payload, in_place: InPlace) -> dict[str, int]:
    whole = payload.slot(geometry)
    slot = Slot(
        0 if in_place.rows else whole.payload_bytes,
        0 if in_place.scales else whole.scale_bytes,
        whole.ticket_bytes,
    )
    return {
        "kDirect": in_place.rows,
        "kScalesInSlot": not in_place.scales,
        "kPayloadBytes": whole.payload_bytes,
        "kScaleBytes": whole.scale_bytes,
        "kHeaderBytes": geometry.header_bytes,
        "kSlotBytes": slot.nbytes,
        "kScalesOffset": slot.scales_offset,
        "kTicketOffset": slot.ticket_offset,
    }


@cache
def plain_kernel(name: str, geometry: Geometry, tuning: Tuning) -> Kernel:
    """One that moves no rows, and so depends on nothing else."""
    return _exchange_kernel(name, geometry, tuning)


@cache
def dispatch_send(
    geometry: Geometry, tuning: Tuning, payload: Payload, in_place: InPlace
) -> Kernel:
    first_rows_bytes = 4 * geometry.bins if in_place.rows else 0
    return _exchange_kernel(
        "dispatch_send",
        geometry,
        tuning,
        **_message(geometry, payload, in_place),
        **_stages(0 if payload.cast else payload.row_bytes, tuning, first_rows_bytes),
        kInputBytes=geometry.row_bytes if payload.cast else payload.row_bytes,
        kMostBlocksAToken=tuning.blocks_a_token if payload.cast else 1,
        kEvictsLoads=True,
        kQuantize=payload.cast is not None,
        kScaleChannels=SCALE_CHANNELS,
        kPowerOfTwoScales=payload.cast in ("power_of_two", "ue8m0"),
    )


@cache
def dispatch_receive(
    geometry: Geometry, tuning: Tuning, payload: Payload, in_place: InPlace
) -> Kernel:
    return _exchange_kernel(
        "dispatch_receive",
        geometry,
        tuning,
        **_message(geometry, payload, in_place),
        **_stages(payload.row_bytes, tuning),
        kResultScaleBytes=payload.scale_bytes,
        kEvictsStores=True,
        kPackScales=payload.cast == "ue8m0",
    )


@cache
def dispatch_relay(geometry: Geometry, tuning: Tuning, payload: Payload) -> Kernel:
    message, stages = (
        _message(geometry, payload, InPlace()),
        _stages(payload.slot(geometry).ticket_offset, tuning),
    )
    return _exchange_kernel("dispatch_relay", geometry, tuning, **message, **stages)


def _sum_kernel(
    name: str, geometry: Geometry, tuning: Tuning, sums: SumTuning, **own: int
) -> Kernel:
    own |= {"kSumUnits": sums.units, "kSumRows": sums.rows, "kSpanPieces": sums.span}
    own |= {"kThreads": sums.threads}
    return _exchange_kernel(name, geometry, tuning, **own)


@cache
def combine_sum(geometry: Geometry, tuning: Tuning) -> Kernel:
    evicts = geometry.max_tokens <= tuning.cached_tokens
    own = {"kWeighted": True, "kEvictsLoads": evicts, "kFixedRounds": tuning.fixed_rounds}
    return _sum_kernel("combine_sum", geometry, tuning, tuning.send_sum, **own)


@cache
def combine_relay(geometry: Geometry, tuning: Tuning) -> Kernel:
    own = {"kWeighted": False, "kEvictsLoads": True, "kFollowsCollect": False}
    return _sum_kernel("combine_relay", geometry, tuning, tuning.receive_sum, **own)


@cache
def combine_copy(geometry: Geometry, tuning: Tuning, per_expert: bool) -> Kernel:
    own = {"kReplyPerExpert": per_expert, "kFixedRounds": tuning.fixed_rounds}
    stages = _stages(geometry.row_bytes, tuning)
    return _exchange_kernel("combine_copy", geometry, tuning, **own, **stages)


@cache
def combine_receive(
    geometry: Geometry, tuning: Tuning, per_expert: bool, direct: bool, weighted: bool = True
) -> Kernel:
    flags = {"kReplyPerExpert": per_expert, "kWeighted": per_expert and weighted, "kDirect": direct}
    flags |= {"kEvictsLoads": direct, "kEvictsStores": True}
    return _sum_kernel("combine_receive", geometry, tuning, tuning.receive_sum, **flags)
