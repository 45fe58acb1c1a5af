import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cupy_ep as ep


def skew(placement, load):
    by_rank = placement.load_by_rank(load)
    return by_rank.max() / by_rank.mean()


@given(st.lists(st.integers(0, 10**12) | st.just(0), min_size=1, max_size=40), st.data())
def test_any_load_gets_a_whole_placement(load, data):
    extra = data.draw(st.integers(0, 50))
    ranks = data.draw(st.integers(1, len(load) + extra))
    options = {"extra": extra, "ranks_per_node": data.draw(st.none() | st.integers(1, 9))}
    placement = ep.balance(load, ranks, **options)
    assert (len(placement.experts), placement.experts.dtype) == (len(load) + extra, "int32")
    assert set(placement.experts) == set(range(len(load)))
    assert np.isclose(placement.load_by_rank(load).sum(), sum(load))
    assert pickle.loads(pickle.dumps(placement)) == ep.balance(np.array(load), ranks, **options)


@pytest.mark.parametrize(
    "load",
    [1 / np.arange(1, 3841), np.random.default_rng(0).lognormal(size=256), np.eye(1, 3840)[0]],
    ids=["falling", "random", "one expert"],
)
def test_the_largest_cluster_is_evened_out(load):
    assert skew(ep.balance(load, 256, extra=4096 - len(load), ranks_per_node=8), load) <= 1.01


def test_an_even_load_moves_nothing():
    assert ep.balance(np.full(24, 7), 8).experts.tolist() == [*range(24)]


def test_experts_stay_on_a_node_that_has_its_share():
    load = np.random.default_rng(0).lognormal(size=(4, 64))
    load = (load / load.sum(axis=1, keepdims=True)).ravel()
    placement = ep.balance(load, 32, extra=32, ranks_per_node=8)
    assert skew(placement, load) <= 1.05
    assert (placement.experts // 64 == np.arange(288) // 72).all()
    assert (ep.balance(load, 32, extra=32).experts // 64 == np.arange(288) // 72).mean() < 0.9


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: ep.balance([1, -1], 2), "load must be finite and not negative, got -1"),
        (lambda: ep.balance([1, np.nan], 2), "load must be finite"),
        (lambda: ep.balance([[1, 2]], 2), "load must have one axis"),
        (lambda: ep.balance(["a"], 1), "load must be numbers"),
        (lambda: ep.balance([1, 2], 3), "num_ranks"),
        (lambda: ep.balance([1, 2], 2, extra=4095), "extra"),
        (lambda: ep.balance([1, 2], 2, ranks_per_node=0), "ranks_per_node"),
        (lambda: ep.Placement([0, 2, 2], 1), "lacks 1"),
        (lambda: ep.Placement([0, 1, -1], 1), "an id in experts"),
        (lambda: ep.Placement([0.0, 1.0], 1), "experts must be integers"),
        (lambda: ep.Placement([0, 1], 2).load_by_rank([1]), "load must have 2 entries"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
