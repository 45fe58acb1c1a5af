"""The choices that change a kernel's speed and never its result."""

from typing import NamedTuple

# A receive holds its SMs while it waits. These stay free for the work that a peer may be waiting
# for in turn, such as another buffer's send.
SPARE_SMS = 4


def sm_budget(device_sms: int, ranks_at_once: int, limit: int | None) -> int:
    """The SMs that each of the ranks that run together on one GPU may occupy."""
    share = max(1, (device_sms - SPARE_SMS) // ranks_at_once)
    return share if limit is None else min(share, limit)


class SumTuning(NamedTuple):
    units: int  # Vectors of the sum that a lane holds.
    rows: int  # Rows that a lane has in flight.


class TeamWarps(NamedTuple):
    """The warps of a team that is alone in its launch, and of two that share one."""

    lone_senders: int
    lone_receivers: int
    senders: int
    receivers: int


class Tuning(NamedTuple):
    """A kernel has at most one block for each SM that it may use."""

    dispatch_warps: TeamWarps = TeamWarps(16, 20, 9, 8)
    combine_warps: TeamWarps = TeamWarps(14, 15, 8, 7)
    mapper_warps: int = 2
    network_warps: int = 4  # Of each team, in a buffer that has RDMA peers.
    shared_bytes: int = 227 << 10  # Of a block.
    # Each warp's shared memory for the TMA, at most. With 0, rows go through registers.
    stage_bytes: int = 7168
    # With more tokens than this, a dispatch numbers them in kernels of their own.
    number_above: int = 256
    # What all rings on one GPU may take of its L2 cache in a long call. Ranks must agree.
    ring_bytes: int = 40 << 20
    # A long call's jobs are so small that a ring holds this many for each block.
    jobs_in_ring: int = 2
    send_sum: SumTuning = SumTuning(4, 4)
    home_sum: SumTuning = SumTuning(2, 8)

    @classmethod
    def for_architecture(cls, architecture: int) -> "Tuning":
        if 90 <= architecture < 120:
            return cls()
        # Older GPUs have no TMA, and sm_120 has too little shared memory for the stages.
        return cls(shared_bytes=99 << 10, stage_bytes=0, send_sum=SumTuning(2, 4))
