"""Turns what the kernels recorded in a Status into exceptions."""

from collections.abc import Iterable
from typing import Any

from ..errors import CapacityError, ConfigMismatchError, Error, PeerTimeoutError, RoutingError
from .codes import BadInput, Loss, Phase
from .sizes import MAX_TOP_K, Geometry

# The causes first, since they make other ranks lose peers in turn.
_PROBLEMS = {
    Loss.OTHER_CALL: (
        "in {call}, {peers} made a different call. All ranks must make the same dispatches and "
        "combines, with the same quantization and the same handles, or call the same layers"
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
    remedy = "all ranks reset() it"
    if geometry.arena:
        problem += ", or else one has refused its arguments" * (reason == Loss.OTHER_CALL)
        remedy = "all ranks clean their masks" if geometry.masks else "all ranks make a new one"
    message = f"rank {rank}: {problem}; this buffer is of no use until {remedy}"
    return (
        ConfigMismatchError(message)
        if reason == Loss.OTHER_CALL
        else PeerTimeoutError(message, peers)
    )


def take_input_error(status: Any, rank: int, geometry: Geometry) -> Error | None:
    """Clears the record: the buffer stays usable."""
    bad_input, value, needed = status.bad_input, status.bad_value, status.rows_needed
    status.bad_input = status.rows_needed = 0
    limit = "num_worst_tokens" if geometry.arena else "capacity"
    overflow = f"a dispatch dropped rows: it needed {limit}={needed}"
    if not bad_input:
        return CapacityError(f"rank {rank}: {overflow}") if needed else None
    if bad_input == BadInput.BAD_EXPERT:
        last = "num_experts - 1" if geometry.arena else geometry.num_experts - 1
        problem = f"topk_idx must hold -1 or ids from 0 to {last}, got {value}, which was skipped"
    elif bad_input == BadInput.STALE_HANDLE:
        event = "masks were last cleared" if geometry.arena else "last reset()"
        problem = f"handle must be from a dispatch since the {event}, so a combine gave zeros"
    elif bad_input == BadInput.TOO_FEW_COLUMNS:
        problem = f"topk_idx must have room for the peers' choices, but one had {value} columns"
    elif bad_input == BadInput.EXPERT_NOT_SENT:
        problem = f"a combine's topk_idx must name only experts that its dispatch did, got {value}"
    elif bad_input == BadInput.TOO_MANY_RANKS:
        problem = f"is_token_in_rank must send a token to at most {MAX_TOP_K} ranks, got {value}"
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
