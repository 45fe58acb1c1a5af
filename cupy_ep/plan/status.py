"""Turns what the kernels recorded in a Status into exceptions."""

from typing import Any

from ..errors import CapacityError, ConfigMismatchError, Error, PeerTimeoutError, RoutingError
from .constants import BAD_EXPERT, CUT_OFF, GAVE_UP, OTHER_CALL, PHASES, TIMED_OUT
from .sizes import Geometry


def lost_peer_error(status: Any, rank: int, timeout: float) -> Error | None:
    """The error stays in the status, since the ranks are no longer in step."""
    if not status.any_lost:
        return None
    call = f"call {status.lost_in_call} ({PHASES[status.lost_in_phase]})"
    reasons = list(status.lost)
    if others := [peer for peer, reason in enumerate(reasons) if reason == OTHER_CALL]:
        return ConfigMismatchError(
            f"rank {rank}: in {call}, {_ranks(others)} made a different call. All ranks must make "
            "the same dispatches and combines, with the same quantization and the same handles; "
            "this buffer cannot be used again"
        )
    if peers := [peer for peer, reason in enumerate(reasons) if reason == TIMED_OUT]:
        problem = f"did not reach {call} within {timeout:g} s"
    elif peers := [peer for peer, reason in enumerate(reasons) if reason == GAVE_UP]:
        problem = f"gave up waiting for this rank, so the result of {call} may be wrong"
    else:
        peers = [peer for peer, reason in enumerate(reasons) if reason == CUT_OFF]
        problem = f"could not be reached in {call}, since a rank on the way there has lost a peer"
    return PeerTimeoutError(
        f"rank {rank}: {_ranks(peers)} {problem}; this buffer cannot be used again", peers
    )


def take_input_error(status: Any, rank: int, geometry: Geometry) -> Error | None:
    """Clears the record: the buffer stays usable."""
    bad_input, value, needed = status.bad_input, status.bad_value, status.rows_needed
    status.bad_input = status.rows_needed = 0
    overflow = f"a dispatch dropped rows: it needed capacity={needed}"
    if not bad_input:
        return CapacityError(f"rank {rank}: {overflow}") if needed else None
    if bad_input == BAD_EXPERT:
        problem = (
            f"topk_idx must hold -1 or ids from 0 to {geometry.num_experts - 1}, got {value}, "
            "which was skipped"
        )
    else:
        problem = f"num_tokens must be from 0 to the rows of x, got {value}, which was clamped"
    return RoutingError(f"rank {rank}: {problem}" + (f"; also, {overflow}" if needed else ""))


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
