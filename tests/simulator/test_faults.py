"""A rank stops at a random point, wakes up late, or sends nonsense."""

import dataclasses
from itertools import chain

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from cupy_ep.plan.status import lost_ranks
from cupy_ep.plan.steps import SPLIT_CALL
from tests import compare, samples

from .cluster import Cluster, Combine, Dispatch
from .machine import Stall
from .toolchain import Edit, needs_compiler

pytestmark = needs_compiler

TOKENS = [6, 3, 5, 6]
TIMEOUT = 4.5
NEVER = 2**63
DEADLINE_NS = 5 * 10**9
SEEDS = range(16)

RAISING = {
    "one node": ({}, {}),
    "direct": ({}, {"direct": True, "layout": "rank"}),
    "flat": ({"ranks_per_node": 2, "forward": False}, {}),
    "forwarded": ({"ranks_per_node": 2, "forward": True}, {}),
    "one node, long": ({"window": 2}, {}),
    "flat, long": ({"ranks_per_node": 2, "forward": False, "window": 2}, {}),
    "forwarded, long": ({"ranks_per_node": 2, "forward": True, "window": 2}, {}),
}
MASKING = {
    "one node": {},
    "exact": {"reduction": "exact"},
    "exact, two nodes": {"reduction": "exact", "ranks_per_node": 2},
}
MASKING_MIDWAY = {"one node": {}, "exact, two nodes": MASKING["exact, two nodes"]}


def four_ranks(sms=2, window=6, **changes):
    config = ep.Config(9, 3, 16, 6, timeout=TIMEOUT, **changes)
    return Cluster(samples.with_window(config, 4, window), 4, sms=sms)


class Layers:
    """A graph of one layer, replayed. Nothing is compared."""

    def __init__(self, cluster, seed, **options):
        self.cluster, self.rng = cluster, np.random.default_rng(seed)
        self.dispatch = Dispatch(cluster, self._batch(), **options)
        self.combine = Combine(self.dispatch)

    def _batch(self):
        return samples.batch(self.rng, self.cluster.config, TOKENS)

    def play(self, count, ranks):
        """For each layer its batch, the dispatch's results, the ys and the combine's results."""
        played = []
        for _ in range(count):
            dispatch = self.dispatch.play(self._batch(), ranks)
            combine = self.combine.play(self.rng, ranks)
            played.append((dispatch.batch, dispatch.results, combine.ys, combine.results))
        return played


def stop_a_rank(layers, seed, count, until_ns):
    """Returns that rank, the others, and what was played."""
    cluster, late = layers.cluster, seed % 4
    played = layers.play(count, cluster.ranks)
    # The rank has to stop before it ends, and a long layer can take it as few as 210 turns.
    most_turns = 1024 if cluster.geometry.window == 6 else 200 * count
    turns = int(2 ** layers.rng.uniform(3, np.log2(most_turns)))
    cluster.run(seed, clock_runs=True, stall=Stall(late, turns, until_ns))
    return late, [rank for rank in cluster.ranks if rank != late], played


@pytest.mark.parametrize("case", RAISING)
def test_the_others_finish_and_name_a_rank_that_stops(case):
    changes, options = RAISING[case]
    first_calls = set()
    for seed in SEEDS:
        cluster = four_ranks(**changes)
        late, others, _ = stop_a_rank(Layers(cluster, seed, **options), seed, 12, NEVER)
        for rank in others:
            error = cluster.error(rank)
            assert isinstance(error, ep.PeerTimeoutError), f"seed {seed}"
            # Through a relay, its whole node is under suspicion.
            is_named = late in error.ranks if "forwarded" in case else error.ranks == [late]
            assert is_named, f"seed {seed}: {error}"
            first_calls.add(cluster.statuses[rank].lost_in_call[late])
    assert len(first_calls) > 3, "the rank always stopped at much the same point"


@pytest.mark.parametrize("case", RAISING)
def test_sixty_layers_spend_one_timeout_on_a_lost_rank(case):
    changes, options = RAISING[case]
    cluster = four_ranks(sms=1, **changes)  # The one block keeps the statistics.
    Layers(cluster, 0, **options).play(60, [0, 1, 2])
    cluster.run(0, clock_runs=True)
    for rank in (0, 1, 2):
        assert 3 in cluster.error(rank).ranks
        assert "call 1 (dispatch)" in str(cluster.error(rank))
        assert TIMEOUT <= cluster.waits(rank).sum(axis=0).max() < 2 * TIMEOUT


def unnoticed_wrong_results(seed, *edits):
    """A rank announces a direct dispatch just as the others' time for it is up."""
    config, rng = ep.Config(9, 3, 16, 6, timeout=TIMEOUT), np.random.default_rng(seed)
    cluster = Cluster(config, 4, sms=2, edits=edits)
    batch = samples.batch(rng, config, TOKENS)
    dispatch = Dispatch(cluster, batch, direct=True, layout="rank").play(batch, cluster.ranks)
    cluster.run(seed, clock_runs=True, stall=Stall(seed % 4, 1, DEADLINE_NS))
    wrong = []
    for rank, got in enumerate(dispatch.results):
        try:
            compare.dispatch(got, dispatch.expected[rank], f"rank {rank}")
        except AssertionError:
            wrong += [] if cluster.error(rank) else [rank]
    return wrong


def test_a_direct_send_that_lost_a_peer_fools_nobody():
    assert not any(unnoticed_wrong_results(seed) for seed in range(40))
    unchecked = Edit("send_tokens.cuh", "lanes_where(misses_one) ? kRanks : 0", "0")
    assert any(unnoticed_wrong_results(seed, unchecked) for seed in range(40))


def reference_from(sources, config, batch):
    ids = [
        own if rank in sources else np.full_like(own, -1) for rank, own in enumerate(batch.topk_idx)
    ]
    return batch._replace(topk_idx=ids).reference_dispatch(config, layout="batched")


def check_masked_layer(config, late, others, batch, got, ys, out):
    """Each result is the reference's, with or without the late rank's tokens and experts."""
    handles = []
    for rank, own in enumerate(got):
        sources = {*own["source"][own["source"] >= 0] // config.max_tokens}
        expected = reference_from(sources if rank == late else sources | {*others}, config, batch)
        compare.dispatch(own, expected[rank], f"rank {rank}")
        handles.append(expected[rank].handle)

    # The reference takes every rank's choices from the first handle.
    choices = batch.reference_dispatch(config)[0].handle.choices
    handles = [dataclasses.replace(handle, choices=choices) for handle in handles]
    silent = [np.zeros_like(y) if rank == late else y for rank, y in enumerate(ys)]
    sums = [reference.combine(config, y, handles) for y in (ys, silent)]
    for rank in others:
        assert any(np.array_equal(out[rank], e[rank]) for e in sums), f"rank {rank}'s combine"


@pytest.mark.parametrize("case", MASKING)
@pytest.mark.parametrize("until_ns", [NEVER, DEADLINE_NS], ids=["dead", "wakes at the deadline"])
def test_the_others_mask_a_rank_that_stops_and_stay_right(case, until_ns):
    masked = 0
    for seed in SEEDS:
        cluster = four_ranks(on_timeout="mask", **MASKING[case])
        layers = Layers(cluster, seed, layout="batched")
        late, others, played = stop_a_rank(layers, seed, 6, until_ns)
        for rank in others:
            assert cluster.error(rank) is None
            assert set(lost_ranks(cluster.statuses[rank])) <= {late}, f"seed {seed}"
            masked += len(lost_ranks(cluster.statuses[rank]))
        for layer in played:
            check_masked_layer(cluster.config, late, others, *layer)

        cluster.reset()
        layers.play(2, None)
        cluster.run(seed)
    assert masked > len(SEEDS)


def tokens_of(got):
    """Each row that holds a token, by its expert and its source."""
    return {
        (expert, int(got["source"][expert, row])): got["x"][expert, row].tobytes()
        for expert, row in zip(*np.nonzero(got["source"] >= 0), strict=True)
    }


def check_layer_masked_midway(config, late, others, batch, got, ys, out):
    """A rank has all of a source's tokens or none, and a token all of a rank's share or none."""
    whole = batch.reference_dispatch(config, layout="batched")
    for rank in others:
        ours, every = tokens_of(got[rank]), tokens_of(vars(whole[rank]))
        without = {key: row for key, row in every.items() if key[1] // config.max_tokens != late}
        assert ours in (every, without), f"rank {rank}'s tokens"
        unused = got[rank]["source"] < 0
        assert not got[rank]["topk_weights"][unused].any()
        assert np.isfinite(out[rank].astype("float32")).all(), f"rank {rank}'s sums"
    if all(np.array_equal(own["source"], e.source) for own, e in zip(got, whole, strict=True)):
        silent = [np.zeros_like(y) if rank == late else y for rank, y in enumerate(ys)]
        sums = [reference.combine(config, y, [e.handle for e in whole]) for y in (ys, silent)]
        for rank in others:
            is_right = [(out[rank] == e[rank]).all(axis=1) for e in sums]
            assert np.logical_or(*is_right).all(), f"rank {rank}'s combine"


@pytest.mark.parametrize("case", MASKING_MIDWAY)
def test_a_rank_that_stops_in_a_long_call_is_masked(case):
    voided = 0
    for seed in range(32):
        cluster = four_ranks(on_timeout="mask", window=2, **MASKING_MIDWAY[case])
        layers = Layers(cluster, seed, layout="batched")
        late, others, played = stop_a_rank(layers, seed, 6, NEVER)
        for rank in others:
            assert cluster.error(rank) is None
            assert lost_ranks(cluster.statuses[rank]) == [late], f"seed {seed}"
            voided += cluster.states[rank].missed_in[late] > 0
        for layer in played:
            check_layer_masked_midway(cluster.config, late, others, *layer)

        cluster.reset()
        layers.play(2, None)
        cluster.run(seed)
    assert voided, "no rank stopped between a dispatch's header and its last token"


def test_a_handle_from_before_a_reset_gives_zeros_and_an_error():
    cluster = four_ranks()
    layers = Layers(cluster, 0)
    layers.play(1, None)
    cluster.run(0)
    cluster.reset()
    stale = layers.combine.play(layers.rng, cluster.ranks)
    cluster.run(0)
    assert not any(out.any() for out in stale.results)
    assert all("since the last reset()" in str(cluster.error(rank)) for rank in cluster.ranks)


def test_the_load_adds_up_over_replays():
    cluster = four_ranks()
    played = Layers(cluster, 0).play(3, None)
    cluster.run(0)
    chosen = np.concatenate([ids.ravel() for batch, *_ in played for ids in batch.topk_idx])
    for rank, heap in enumerate(cluster.machine.heaps):
        experts = cluster.geometry.local_experts(rank)
        load = np.ndarray(
            4 + len(experts),
            np.int64,
            heap,
            cluster.geometry.buffer_offsets["statistics"] + 2 * 4 * 8,
        )
        came = [[np.isin(ids, experts).any(axis=1).sum() for ids in b.topk_idx] for b, *_ in played]
        assert load[:4].tolist() == np.sum(came, axis=0).tolist()
        assert load[4:].tolist() == np.bincount(chosen, minlength=9)[experts].tolist()


@pytest.mark.parametrize(
    "changes",
    [{"reduction": "exact"}, {"ranks_per_node": 2, "forward": True}],
    ids=["exact", "relayed"],
)
def test_nonsense_from_peers_stays_in_bounds(changes):
    """test_sanitizers.py runs this again, where any access out of bounds is caught."""
    for seed in range(10):
        cluster = four_ranks(**changes)
        layers = Layers(cluster, seed, capacity=20, schedule=SPLIT_CALL)
        dispatch, machine = layers.dispatch, cluster.machine
        dispatch.launches = [[*chain(*plan.sends)] for plan in dispatch.plans]
        dispatch.play(layers._batch(), cluster.ranks)
        cluster.run(seed)

        for rank, plan in enumerate(dispatch.plans):
            words = cluster.links(rank)[:, -2 * cluster.geometry.mailbox_bytes :].view(np.int32)
            nonsense = layers.rng.choice(
                [0, 1, 2, 5, 7, 1 << 18 | 1, -1, 2**31 - 1, -(2**31)], words.shape
            )
            words[:] = np.where(layers.rng.random(words.shape) < 0.3, nonsense, words)
            machine.launch(rank, *chain(*plan.receives))
        layers.combine.play(layers.rng, cluster.ranks)
        cluster.run(seed)
        for got in dispatch.outputs:
            assert ((got["offsets"][:-1] + got["counts"] <= 20) & (got["counts"] >= 0)).all()
        # The buffer is none the worse.
        Layers(cluster, seed).play(1, None)
        cluster.run(seed)
