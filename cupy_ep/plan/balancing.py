"""Chooses the expert for each slot, so that the ranks' loads are even.

Experts start on the ranks that they have without a placement, since a token's experts are often
neighbours. They then trade places only as far as they must, and within their node if that suffices.
"""

from typing import Any

import numpy as np

from .sizes import experts_of

_Array = np.ndarray[Any, Any]

# The busiest rank's load over the mean at which trading stops, and a node's at which it stays home.
_EVEN_ENOUGH, _NODE_EVEN_ENOUGH = 1.01, 1.005
# What a copy is worth if it takes load from a node that could keep it.
_AWAY_FROM_HOME = 0.5


def rank_of_slots(num_slots: int, num_ranks: int) -> _Array:
    sizes = [len(experts_of(rank, num_ranks, num_slots)) for rank in range(num_ranks)]
    return np.repeat(np.arange(num_ranks), sizes)


def balanced(load: _Array, num_ranks: int, extra: int, ranks_per_node: int) -> _Array:
    load = load / load.max() if load.any() else np.ones(len(load))
    load *= num_ranks / load.sum()  # So that a rank's fair share is 1.
    node_of = np.arange(num_ranks) // ranks_per_node
    shares = load / (copies := _copies(load, extra, node_of))
    experts, rank_of = _at_home(shares, copies, node_of), rank_of_slots(copies.sum(), num_ranks)
    # Each trade lowers a rank's load, and the bound only keeps the time short.
    for _ in range(len(experts)):
        if not _trade(experts, shares[experts], rank_of, node_of):
            break
    return experts


def _copies(load: _Array, extra: int, node_of: _Array) -> _Array:
    """Each spare slot goes to the expert whose copies have the most to do, up to one a rank."""
    num_ranks, copies = len(node_of), np.ones(len(load), int)
    homes = node_of[rank_of_slots(len(load), num_ranks)]
    spare = np.bincount(node_of[rank_of_slots(len(load) + extra, num_ranks)])
    spare -= np.bincount(homes, minlength=len(spare))
    must_shed = np.bincount(homes, load, len(spare)) > np.bincount(node_of) * _NODE_EVEN_ENOUGH
    for _ in range(extra):
        need = load / copies * np.where((spare > 0) | must_shed, 1, _AWAY_FROM_HOME)[homes]
        copies[expert := np.where(copies < num_ranks, need, -copies).argmax()] += 1
        spare[homes[expert]] -= 1
    return copies


def _at_home(shares: _Array, copies: _Array, node_of: _Array) -> _Array:
    """A further copy goes to the idlest rank with a spare slot: on its node, if that has time."""
    num_ranks, homes = len(node_of), rank_of_slots(len(shares), len(node_of))
    held = [[*experts_of(rank, num_ranks, len(shares))] for rank in range(num_ranks)]
    spare = np.bincount(rank_of_slots(copies.sum(), num_ranks)) - [*map(len, held)]
    loads = np.bincount(homes, shares, num_ranks)
    further = np.repeat(np.arange(len(shares)), copies - 1)
    for expert in further[np.argsort(-shares[further], kind="stable")]:
        is_near = node_of == node_of[homes[expert]]
        has_time = loads[is_near].sum() + shares[expert] <= is_near.sum() * _NODE_EVEN_ENOUGH
        is_wanted = (spare > 0) & is_near & has_time
        rank = np.where(is_wanted if is_wanted.any() else spare > 0, loads, np.inf).argmin()
        held[rank].append(expert)
        spare[rank] -= 1
        loads[rank] += shares[expert]
    return np.concatenate(held)


def _trade(experts: _Array, shares: _Array, rank_of: _Array, node_of: _Array) -> bool:
    """Swaps one of the busiest rank's slots for the one that helps most. Whether it did."""
    loads = np.bincount(rank_of, shares)
    if loads[busiest := loads.argmax()] <= _EVEN_ENOUGH:
        return False
    (own,) = np.nonzero(rank_of == busiest)
    own = own[np.argsort(shares[own], kind="stable")]
    # For each other slot, the two of `own` that come closest to evening out the two ranks.
    gaps = loads[busiest] - loads[rank_of]
    above = np.searchsorted(shares[own], shares + gaps / 2)
    partners = own[np.clip([above - 1, above], 0, len(own) - 1)]
    moved = shares[partners] - shares
    gains = np.minimum(moved, gaps - moved)

    is_near = node_of == node_of[busiest]
    is_first_choice = is_near if loads[is_near].mean() <= _NODE_EVEN_ENOUGH else ~is_near
    for allowed in (gains * is_first_choice[rank_of], gains):
        side, slot = np.unravel_index(allowed.argmax(), allowed.shape)
        if allowed[side, slot] > 1e-9:
            pair = [slot, partners[side, slot]]
            experts[pair] = experts[pair[::-1]]
            return True
    return False
