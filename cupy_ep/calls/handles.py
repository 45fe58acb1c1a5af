"""How many tokens a handle holds, which the host needs for the shape of a combine.

A dispatch into an earlier result changes that number when it runs, not when it is captured.
"""

from typing import Any

from ..plan.sizes import ROWS_OF_X_OFFSET
from ..results import Handle
from ..runtime.submission import Submission
from .endpoint import Endpoint


def check_handle(name: str, handle: Any, endpoint: Endpoint) -> None:
    if not isinstance(handle, Handle):
        raise TypeError(f"{name} must be a dispatch's handle, got {type(handle).__name__}")
    if handle.facts.buffer != endpoint.identity:
        raise ValueError(f"{name} must come from this buffer, got one from another")


def note_dispatch(handle: Handle, tokens: int, work: Submission) -> None:
    handle._latest = tokens
    if work.capture is None:
        if handle.facts.num_tokens != tokens:
            note_run(handle, tokens)
    elif work.capture.is_ours:
        work.capture.fills[handle] = tokens
    else:
        handle._unseen |= {tokens}


def note_run(handle: Handle, tokens: int) -> None:
    handle._latest = tokens
    if handle.facts.num_tokens != tokens:
        handle.facts = handle.facts._replace(num_tokens=tokens)


def tokens_in(handle: Any, endpoint: Endpoint, work: Submission, per_token: Any) -> int:
    """`per_token` is None, or an array that the caller passed with a row for each token."""
    check_handle("handle", handle, endpoint)
    # A graph is made for the dispatch before it, and its kernels report a handle that has more.
    tokens = handle._latest if work.capture else handle.facts.num_tokens
    if handle._unseen and not work.capture:
        tokens = _after_unseen_replays(handle, work, per_token)
    if tokens is None:
        raise ValueError("handle must come from a dispatch, got one that is still empty")
    return tokens


def _after_unseen_replays(handle: Handle, work: Submission, per_token: Any) -> int | None:
    possible = {*handle._unseen, handle.facts.num_tokens} - {None}
    if len(possible) == 1:
        return possible.pop()
    if (stated := next(iter(getattr(per_token, "shape", ())), None)) in possible:
        return stated
    # Another framework's graphs refill it with different numbers, so only the GPU knows.
    work.gpu.synchronize("reading a handle that other graphs refill")
    address = work.address_of("handle", handle.array)
    tokens = work.gpu.read_int(address + ROWS_OF_X_OFFSET) if address else None
    return tokens if tokens in possible else None
