"""Turns what the kernels recorded in a Status into exceptions."""

from collections.abc import Iterable
from typing import Any

from ..errors import CapacityError, ConfigMismatchError, Error, PeerTimeoutError, RoutingError
from .codes import BadInput, Loss, Phase
from .sizes import Geometry

# The causes first, since they make other ranks lose peers in turn.
_PROBLEMS = {
    Loss.OTHER_CALL: (
        "in {call}, {peers} made a different call. All ranks must make the same dispatches and "
        "combines, with the same quantization and the same handles"
    ),
    Loss.TIMED_OUT: "{peers} did not reach {call} within {timeout:g} s",
    Loss.GAVE_UP: "{peers} gave up waiting for this rank, so the result of {call} may be wrong",
    Loss.CUT_OFF: "{peers} could not take part in {call}, because of a rank that is lost",
}


def lost_ranks(status: Any) -> list[int]:
    return [peer for peer, reason in enumerate(status.lost) if reason] if status.any_lost else []


def mark_named(status: Any, peers: Iterable[int]) -> None:
    for peer in peers:
        status.lost[peer] = status.lost[peer] or Loss.NAMED
        status.any_lost = 1


def forget_losses(status: Any) -> None:
    status.any_lost = status.cancelled = 0
    status.lost[:] = [0] * len(status.lost)


def lost_peer_error(status: Any, rank: int, geometry: Geometry, timeout: float) -> Error | None:
    """The error stays in the status, since the ranks are no longer in step."""
    if not status.any_lost:
        return None
    reasons = status.lost[:]
    errors = [Loss.OTHER_CALL] if geometry.masks else _PROBLEMS
    reason = next((reason for reason in errors if reason in reasons), None)
    if reason is None:
        return None
    peers = [peer for peer, theirs in enumerate(reasons) if theirs == reason]
    first = min(peers, key=status.lost_in_call.__getitem__)
    call = f"call {status.lost_in_call[first]} ({Phase(status.lost_in_phase[first]).name.lower()})"
    if geometry.relays_sum and status.lost_in_phase[first] == Phase.COMBINE:
        # A relay's whole node is under suspicion, whichever news of each rank came first.
        node, at = geometry.nodes.neighbours(first), status.lost_in_call
        peers = sorted(
            {*peers, *(peer for peer in node if reasons[peer] and at[peer] == at[first])}
        )
    named = f"rank{'s' * (len(peers) > 1)} {', '.join(map(str, peers))}"
    problem = _PROBLEMS[reason].format(peers=named, call=call, timeout=timeout)
    message = f"rank {rank}: {problem}; this buffer is of no use until all ranks reset() it"
    return (
        ConfigMismatchError(message)
        if reason == Loss.OTHER_CALL
        else PeerTimeoutError(message, peers)
    )


def take_input_error(status: Any, rank: int, geometry: Geometry) -> Error | None:
    """Clears the record: the buffer stays usable."""
    bad_input, value, needed = status.bad_input, status.bad_value, status.rows_needed
    status.bad_input = status.rows_needed = 0
    overflow = f"a dispatch dropped rows: it needed capacity={needed}"
    if not bad_input:
        return CapacityError(f"rank {rank}: {overflow}") if needed else None
    if bad_input == BadInput.BAD_EXPERT:
        problem = (
            f"topk_idx must hold -1 or ids from 0 to {geometry.num_experts - 1}, got {value}, "
            "which was skipped"
        )
    elif bad_input == BadInput.STALE_HANDLE:
        problem = "handle must be from a dispatch since the last reset(), so a combine gave zeros"
    elif bad_input == BadInput.TOO_FEW_ROWS:
        problem = (
            f"a combine was made for fewer rows than the {value} tokens that its handle held "
            "when it ran, and left the rest out"
        )
    elif bad_input == BadInput.OTHER_START:
        problem = (
            "a wait() ran that did not directly follow its own start, so its result is wrong: "
            "replay their graphs in turn, with no other call on the buffer between them"
        )
    else:
        problem = f"num_tokens must be from 0 to the rows of x, got {value}, which was clamped"
    return RoutingError(f"rank {rank}: {problem}" + (f"; also, {overflow}" if needed else ""))
