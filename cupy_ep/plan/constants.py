"""The constants that each exchange kernel is compiled with. The token count is never one."""

from functools import cache
from typing import NamedTuple

from .formats import LAYOUTS, Payload
from .kernels import Kernel
from .sizes import CACHE_LINE_BYTES, ITEM_BYTES, SCALE_CHANNELS, Geometry

# The codes in a Status.
BAD_EXPERT, BAD_TOKEN_COUNT = 1, 2
TIMED_OUT, OTHER_CALL = 1, 2
PHASES = ("dispatch", "combine")


class Tuning(NamedTuple):
    """The choices that change a kernel's speed and never its result."""

    # One block fills an SM, so a limit on blocks is a limit on SMs.
    threads: int = 1024
    blocks_per_sm: int = 1
    # Vectors that a lane copies at a time.
    copy_units: int = 4
    # Vectors of a sum that a lane holds, and rows that it has in flight.
    send_sum: tuple[int, int] = (2, 2)
    receive_sum: tuple[int, int] = (1, 6)


def element_constants(dtype: str) -> dict[str, int]:
    return {"kElementBytes": ITEM_BYTES[dtype], "kIsBfloat16": dtype == "bfloat16"}


def _shared_constants(geometry: Geometry, tuning: Tuning) -> dict[str, int]:
    return {
        "kThreads": tuning.threads,
        "kBlocksPerSm": tuning.blocks_per_sm,
        "kRanks": geometry.num_ranks,
        "kExperts": geometry.num_experts,
        "kMostLocalExperts": geometry.most_local_experts,
        "kTopK": geometry.top_k,
        "kHidden": geometry.hidden,
        "kMaxTokens": geometry.max_tokens,
        "kRowBytes": geometry.row_bytes,
        "kCacheLineBytes": CACHE_LINE_BYTES,
        "kFlagsOffset": geometry.flags_offset,
        "kInboxOffset": geometry.inbox_offset,
        "kMailboxes": geometry.mailboxes,
        "kMailboxBytes": geometry.mailbox_bytes,
        "kBadExpert": BAD_EXPERT,
        "kBadTokenCount": BAD_TOKEN_COUNT,
        "kTimedOut": TIMED_OUT,
        "kOtherCall": OTHER_CALL,
        **element_constants(geometry.dtype),
        **{f"k{phase.title()}": code for code, phase in enumerate(PHASES)},
        **{f"kRouting{part.title()}Offset": at for part, at in geometry.routing_offsets.items()},
    }


@cache
def dispatch_kernels(geometry: Geometry, tuning: Tuning, payload: Payload) -> tuple[Kernel, Kernel]:
    slot = payload.slot(geometry)
    constants = {
        **_shared_constants(geometry, tuning),
        **{f"k{layout.title()}Layout": code for code, layout in enumerate(LAYOUTS)},
        "kCopyUnits": tuning.copy_units,
        "kHeaderBytes": geometry.header_bytes,
        "kSlotBytes": slot.nbytes,
        "kPayloadBytes": slot.payload_bytes,
        "kScalesOffset": slot.scales_offset,
        "kScaleBytes": slot.scale_bytes,
        "kTicketOffset": slot.ticket_offset,
    }
    send = {
        "kInputBytes": geometry.row_bytes if payload.cast else payload.row_bytes,
        "kQuantize": payload.cast is not None,
        "kScaleChannels": SCALE_CHANNELS,
        "kPowerOfTwoScales": payload.cast in ("power_of_two", "ue8m0"),
    }
    receive = {"kResultScaleBytes": payload.scale_bytes, "kPackScales": payload.cast == "ue8m0"}
    return Kernel("dispatch_send", constants | send), Kernel(
        "dispatch_receive", constants | receive
    )


@cache
def combine_kernels(
    geometry: Geometry, tuning: Tuning, reply_per_expert: bool
) -> tuple[Kernel, Kernel]:
    def kernel(name: str, units: int, rows: int) -> Kernel:
        own = {"kReplyPerExpert": reply_per_expert, "kSumUnits": units, "kSumRows": rows}
        return Kernel(name, _shared_constants(geometry, tuning) | own)

    return kernel("combine_send", *tuning.send_sum), kernel("combine_receive", *tuning.receive_sum)
