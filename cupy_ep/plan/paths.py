"""The way that a call's rows take between the ranks."""

from typing import NamedTuple

from .sizes import Geometry


class Path(NamedTuple):
    """What `Buffer.path` returns.

    Attributes:
        name: "staged" or "direct" on one node, "flat" or "forwarded" on several.
        reason: Why, as a phrase for people to read.
        fetched: Whether receivers read this rank's rows from its memory, as in a direct combine.
        exact: Whether a combine brings a row home for each expert, and not one for each rank.
    """

    name: str
    reason: str
    fetched: bool
    exact: bool


def choose_path(
    geometry: Geometry,
    call: str,
    layout: str,
    *,
    is_direct: bool = False,
    is_split: bool = False,
    is_fp8: bool = False,
) -> Path:
    """`call` is "dispatch", "combine" or "combine_weights". It `is_direct` if its `out`, or its
    `y`, is a direct result's, and `is_split` if its send must not wait. A combine `is_fp8` if
    it casts.
    """
    name = "staged"
    if geometry.nodes.has_network:
        name, reason = _across_nodes(geometry, call)
    elif call == "combine_weights":
        reason = "combine_weights is never direct"
    elif not is_direct:
        reason = "out is no direct result" if call == "dispatch" else "y is no direct result's y"
    elif geometry.masks:
        reason = "with on_timeout='mask' no rank touches another's result"
    elif call == "dispatch" and is_split:
        reason = "start_dispatch must not wait for the peers' counts"
    elif is_fp8:
        reason = "only the rank that has a row can cast it before it crosses the link"
    elif call == "combine" and layout != "rank":
        reason = "outside the rank layout, summing a rank's experts first sends fewer bytes"
    else:
        name, reason = "direct", "the result lies in symmetric memory"

    fetched = name == "direct" and call == "combine"
    # In the rank layout the caller has already summed a rank's experts.
    return Path(name, reason, fetched, exact=geometry.exact and layout != "rank")


def _across_nodes(geometry: Geometry, call: str) -> tuple[str, str]:
    if not geometry.forwards:
        return "flat", "the ranks are on several nodes, and the buffer does not forward"
    if call == "combine_weights":
        return "flat", "combine_weights is never forwarded"
    if call == "combine" and not geometry.relays_sum:
        return "flat", "an exact reduction cannot have a relay's rounding"
    return "forwarded", "the ranks are on several nodes, and the buffer forwards"
