"""Pictures of statistics and of placements. They need matplotlib, which the [plot] extra brings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .compilers import untraced
from .errors import Error
from .placement import Placement
from .plan.balancing import rank_of_slots
from .results import Statistics

__all__ = ["draw_placement", "draw_statistics"]


def new_figure(width: float, height: float) -> Any:
    """Not through pyplot, so that it needs no display."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise Error("drawing needs matplotlib: install cupy_ep with the [plot] extra") from error
    return Figure(figsize=(width, height), layout="constrained")


@untraced
def draw_statistics(by_rank: Sequence[Statistics]) -> Any:
    """A matplotlib figure of the traffic between ranks and of each expert's load.

    Args:
        by_rank: Every rank's `buffer.statistics()`, in order. They can be pickled to gather them.
    """
    if not by_rank or not all(isinstance(own, Statistics) for own in by_rank):
        raise TypeError(f"by_rank must be a list of every rank's statistics, got {by_rank!r}")
    if len(by_rank) != (size := len(by_rank[0].tokens_per_source)):
        raise ValueError(f"by_rank must have {size} entries, one a rank, got {len(by_rank)}")
    figure = new_figure(11, 4)
    traffic, load = figure.subplots(1, 2, width_ratios=(2, 3))

    tokens = np.stack([_on_host(own.tokens_per_source) for own in by_rank], axis=1)
    figure.colorbar(traffic.imshow(tokens, vmin=0), label="tokens")
    traffic.set(title="Traffic", xlabel="to rank", ylabel="from rank")

    first = 0
    for rank, own in enumerate(by_rank):
        counts = _on_host(own.tokens_per_expert)
        load.bar(first + np.arange(len(counts)), counts, width=1, color=f"C{rank % 2}")
        first += len(counts)
    load.set(title="Load (the colour changes with the rank)", xlabel="expert", ylabel="tokens")
    for axes in (traffic, load):
        axes.locator_params(integer=True)
    return figure


@untraced
def draw_placement(load: Any, placement: Placement, before: Placement | None = None) -> Any:
    """A matplotlib figure of each rank's load, without the placement and with it.

    Args:
        load: The tokens for each expert.
        placement: As from `balance`.
        before: An earlier placement. By default the experts are in order.
    """
    if not all(isinstance(one, Placement) for one in (placement, before or placement)):
        raise TypeError(f"placement and before must be Placements, got {placement!r}, {before!r}")
    after, ranks = placement.load_by_rank(load), placement.num_ranks
    in_order = np.bincount(rank_of_slots(placement.num_experts, ranks), load, ranks)
    figure = new_figure(11, 4)
    sides = {"Before": before.load_by_rank(load) if before else in_order, "After": after}
    for axes, (name, tokens) in zip(figure.subplots(1, 2, sharey=True), sides.items(), strict=True):
        axes.bar(np.arange(len(tokens)), tokens)
        axes.axhline(tokens.mean(), color="black", linewidth=1)
        ratio = tokens.max() / tokens.mean() if tokens.any() else 1
        title = f"{name}: the busiest rank has {ratio:.2f} times the mean"
        axes.set(title=title, xlabel="rank", ylabel="tokens")
        axes.locator_params(integer=True)
    return figure


def _on_host(array: Any) -> Any:
    return array.get() if hasattr(array, "get") else array
