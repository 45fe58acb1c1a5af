"""The choices that change a kernel's speed and never its result."""

from typing import NamedTuple

from .sizes import Geometry, ceil_div

MOST_WAVES = 8

# A receive holds its SMs while it waits. These stay free for the work that a peer may be waiting
# for in turn, such as another buffer's send.
SPARE_SMS = 4


def sm_budget(device_sms: int, ranks_at_once: int, limit: int | None) -> int:
    """The SMs that each of the ranks that run together on one GPU may occupy."""
    share = max(1, (device_sms - SPARE_SMS) // ranks_at_once)
    return share if limit is None else min(share, limit)


class SumTuning(NamedTuple):
    threads: int
    units: int  # Vectors of the sum that a lane holds.
    rows: int  # Rows that a lane has in flight.
    span: int  # Pieces that a warp sums for each look at the routing.


class Tuning(NamedTuple):
    """A kernel has at most one block for each SM that it may use."""

    threads: int = 512
    # Each warp's shared memory for bulk copies, at most. With 0, rows go through registers.
    stage_bytes: int = 7168
    # With more tokens than this, a dispatch counts them in a kernel of its own.
    count_above: int = 256
    # With more tokens than this, a send keeps its rows and the receivers fetch them. That saves a
    # copy through memory, and costs a round trip over the link.
    keep_above: int = 256
    # With a larger max_tokens the replies outgrow the L2 cache, so making way for them only costs.
    cached_tokens: int = 512
    # The most blocks that cast one token, when there are fewer tokens than SMs.
    blocks_a_token: int = 8
    # The jobs that each warp of a combine's send takes before it has to ask for more.
    fixed_rounds: int = 4
    # With a network, the tokens that are packed, put or forwarded at a time. Ranks must agree.
    wave_tokens: int = 1024
    send_sum: SumTuning = SumTuning(640, 4, 2, 1)
    receive_sum: SumTuning = SumTuning(512, 2, 8, 1)

    @classmethod
    def for_architecture(cls, architecture: int) -> "Tuning":
        # Older GPUs have no copy engine, and sm_120 has too little shared memory for the stages.
        return cls() if 90 <= architecture < 120 else cls(threads=1024, stage_bytes=0)

    def wave_tokens_of(self, geometry: Geometry) -> int:
        if not geometry.nodes.has_network:
            return geometry.max_tokens
        return max(self.wave_tokens, ceil_div(geometry.max_tokens, MOST_WAVES))
