"""Several nodes, on a network that delivers late and out of order."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cupy_ep as ep
from cupy_ep.plan.traffic import Forecast, Traffic
from tests import compare, samples

from .cluster import TMA, Cluster, Combine, Dispatch
from .machine import SimulationError
from .toolchain import Edit, needs_compiler

pytestmark = needs_compiler

WAYS = pytest.mark.parametrize("forward", [False, True], ids=["flat", "forwarded"])

BEFORE_3_5 = Edit("nvshmem_calls.cu", ">= 305", "< 305")
NO_FENCE = Edit("nvshmem_calls.cu", "  fence(peer);\n", "")
BROKEN_RULES = {
    "no fence": (False, NO_FENCE),
    "no fence, forwarded": (True, NO_FENCE),
    "another peer's fence": (False, Edit("nvshmem_calls.cu", "  fence(peer);\n", "  fence(0);\n")),
    "no quiet at a call's end": (
        False,
        Edit("producer.cuh", "has_put && call.step", "false && call.step"),
    ),
    "no quiet, before 3.5": (False, BEFORE_3_5, Edit("nvshmem_calls.cu", "nvshmem_quiet();", ";")),
    "a wave's credit before it is read": (
        False,
        Edit("consumer.cuh", "+ read.size() != kWaveTokens) return;", "!= 0) return;"),
    ),
}


def run_8_nodes_of_8(seed, forward, *edits):
    config = ep.Config(100, 6, 16, 5, ranks_per_node=8, forward=forward)
    cluster, rng = Cluster(config, 64, sms=1, edits=edits), np.random.default_rng(seed)
    tokens = rng.integers(0, 6, 64)
    dispatch = Dispatch(cluster, samples.batch(rng, config, tokens), capacity=200)
    dispatch.play(samples.batch(rng, config, tokens))
    Combine(dispatch).play(rng)
    dispatch.play(samples.batch(rng, config, tokens, "ragged"))
    cluster.run(seed)


@WAYS
@pytest.mark.parametrize("seed, edits", [(0, ()), (1, ()), (2, (BEFORE_3_5,))])
def test_8_nodes_of_8(seed, forward, edits):
    run_8_nodes_of_8(seed, forward, *edits)


def run_in_waves(seed, forward, *edits):
    config = samples.with_window(ep.Config(8, 3, 16, 20, ranks_per_node=2, forward=forward), 4, 4)
    cluster = Cluster(config, 4, sms=2, tuning=TMA._replace(jobs_in_ring=2), edits=edits)
    rng = np.random.default_rng(seed)
    for tokens in ([20, 3, 0, 13], [2, 2, 2, 2]):
        dispatch = Dispatch(cluster, samples.batch(rng, config, tokens))
        for _ in range(2):
            Combine(dispatch.play(samples.batch(rng, config, tokens))).play(rng)
    cluster.run(seed)


@WAYS
def test_waves_take_turns_in_a_mailbox(forward):
    for seed in range(8):
        run_in_waves(seed, forward)


@pytest.mark.parametrize("rule", BROKEN_RULES)
def test_a_broken_rule_of_nvshmem_is_caught(rule):
    """As a wrong result; or as a deadlock, when a wave's signal overtakes the last one."""
    with pytest.raises(SimulationError, match=r"call \d|deadlock"):
        for seed in range(40):
            run_in_waves(seed, *BROKEN_RULES[rule])


def six_ranks(window=8, **changes):
    config = ep.Config(12, 4, 16, 8, **{"ranks_per_node": 2, "timeout": 2.5} | changes)
    return Cluster(samples.with_window(config, 6, window), 6, sms=2)


def dispatch(cluster, rng, ranks=None, **options):
    batch = samples.batch(rng, cluster.config, [8, 3, 0, 5, 8, 1])
    return Dispatch(cluster, batch, **options).play(batch, ranks)


@pytest.mark.parametrize(
    "changes",
    [
        {"forward": False},
        {"forward": True},
        {"forward": True, "reduction": "exact", "window": 2},
        {"forward": True, "window": 2},
    ],
    ids=str,
)
@given(
    seed=st.integers(0, 2**32),
    kind=st.sampled_from(["uniform", "ragged", "first experts"]),
    replies=st.sampled_from([None, "fp8"]),
)
def test_the_kernels_count_what_the_plan_predicts(changes, seed, kind, replies):
    cluster, rng = six_ranks(**changes), np.random.default_rng(seed)
    batch = samples.batch(rng, cluster.config, rng.integers(0, 9, 6), kind)
    call = Dispatch(cluster, batch).play(batch)
    forecast = Forecast(cluster.geometry, call.forms[0].payload, batch.topk_idx, bool(replies))
    cluster.run(seed)
    first = [*map(Traffic.counted_in, cluster.states)]
    assert first == [*map(forecast.dispatch.traffic_of, cluster.ranks)]
    Combine(call, quantize=replies).play(rng)
    cluster.run(seed)
    second = map(Traffic.since, map(Traffic.counted_in, cluster.states), first)
    assert [*second] == [*map(forecast.combine.traffic_of, cluster.ranks)]


def test_an_exact_reduction_keeps_its_bits_across_nodes():
    results = []
    for changes in ({"ranks_per_node": None}, {"forward": True}):
        cluster, rng = six_ranks(reduction="exact", **changes), np.random.default_rng(0)
        results.append(Combine(dispatch(cluster, rng)).play(rng).results)
        cluster.run(0)
    compare.same_bits(*map(np.concatenate, results))


@WAYS
@pytest.mark.parametrize("seed", range(3))
def test_every_rank_names_one_that_misses_a_dispatch(forward, seed):
    cluster, rng, others = six_ranks(forward=forward), np.random.default_rng(seed), [0, 1, 2, 4, 5]
    dispatch(cluster, rng, others)
    cluster.run(seed, clock_runs=True)
    assert [cluster.error(rank).ranks for rank in others] == [[3]] * 5


@WAYS
@pytest.mark.parametrize("seed", range(3))
def test_no_rank_takes_a_sum_for_good_that_lacks_a_share(forward, seed):
    cluster, rng, others = six_ranks(forward=forward), np.random.default_rng(seed), [0, 1, 2, 4, 5]
    Combine(dispatch(cluster, rng)).play(rng, others)
    cluster.run(seed, clock_runs=True)
    # Other nodes hear from that one only through their relays.
    named = [[2, 3], [2, 3], [3], [2, 3], [2, 3]] if forward else [[3]] * 5
    assert [cluster.error(rank).ranks for rank in others] == named


@WAYS
def test_a_different_call_on_another_node_is_told_to_all(forward):
    cluster, rng = six_ranks(forward=forward), np.random.default_rng(0)
    dispatch(cluster, rng, [0, 1, 2, 3])
    dispatch(cluster, rng, [4, 5], quantize="fp8")
    cluster.run(0)
    for rank in range(4):
        assert "ranks 4, 5 made a different call" in str(cluster.error(rank))
