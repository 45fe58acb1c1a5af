"""What the kernels record when input is bad, a peer is missing or ranks disagree."""

import numpy as np
import pytest

import cupy_ep as ep
from tests import samples

from .cluster import Cluster, Combine, Dispatch
from .toolchain import needs_compiler

pytestmark = needs_compiler

CONFIG = ep.Config(11, 4, 136, 7, dtype="float16", timeout=2.5)
TOKENS = [7, 3, 5]


@pytest.fixture(params=range(4))
def seed(request):
    return request.param


@pytest.fixture
def rng(seed):
    return np.random.default_rng(seed)


@pytest.fixture
def cluster():
    return Cluster(CONFIG, len(TOKENS))


def dispatch(cluster, rng, ranks=None, **options):
    batch = samples.batch(rng, CONFIG, TOKENS)
    return Dispatch(cluster, batch, **options).play(batch, ranks)


@pytest.mark.parametrize("bad", [-2, 11, 2**32 + 1, -(2**63)])
def test_a_bad_id_is_skipped_and_reported_once(cluster, rng, seed, bad):
    batch = samples.batch(rng, CONFIG, TOKENS, "ragged")
    batch.topk_idx[1][2, 3] = bad
    Combine(Dispatch(cluster, batch).play(batch)).play(rng)
    cluster.run(seed)
    error = cluster.error(1)
    assert isinstance(error, ep.RoutingError)
    assert f"got {bad}," in str(error)
    assert [cluster.error(rank) for rank in cluster.ranks] == [None] * 3


def test_a_token_count_past_the_rows_is_clamped_and_reported(cluster, rng, seed):
    batch = samples.batch(rng, CONFIG, TOKENS, live=True)
    batch.num_tokens[0][0], batch.num_tokens[2][0] = 8, -1
    Combine(Dispatch(cluster, batch).play(batch)).play(rng)
    cluster.run(seed)
    assert "num_tokens" in str(cluster.error(0))
    assert cluster.error(1) is None
    assert "got -1" in str(cluster.error(2))


def test_too_little_capacity_reports_the_rows_needed(cluster, rng, seed):
    call = dispatch(cluster, rng, capacity=2, expert_alignment=4)
    cluster.run(seed)
    for rank, whole in enumerate(call.batch.reference_dispatch(CONFIG, expert_alignment=4)):
        error = cluster.error(rank)
        assert isinstance(error, ep.CapacityError)
        assert str(error).endswith(f"capacity={whole.offsets[-1]}")


def test_a_lost_peer_is_named_and_costs_one_wait(cluster, rng, seed):
    call = dispatch(cluster, rng)
    Combine(call).play(rng, ranks=[0, 2])
    cluster.run(seed, clock_runs=True)
    for rank in (0, 2):
        error = cluster.error(rank)
        assert isinstance(error, ep.PeerTimeoutError)
        assert error.ranks == [1]
        assert "call 2 (combine)" in str(error)

    # With the clock stopped, any further wait for rank 1 would be a deadlock.
    untouched = cluster.machine.heaps[1].copy()
    later = dispatch(cluster, rng, ranks=[0, 2])
    Combine(later).play(rng, ranks=[0, 2])
    cluster.run(seed)
    np.testing.assert_array_equal(cluster.machine.heaps[1], untouched)
    for got in later.results:
        senders = got["source"][got["source"] >= 0] // CONFIG.max_tokens
        assert set(senders) == {0, 2}


def test_a_late_reader_of_a_direct_y_is_told_that_its_peers_went_on(cluster, rng, seed):
    call = Combine(dispatch(cluster, rng, layout="rank", direct=True))
    cluster.run(seed)
    # The later plays overwrite what the first left for rank 1.
    for _ in range(3):
        call.play(rng, ranks=[0, 2])
    cluster.run(seed, clock_runs=True)
    call.play(rng, ranks=[1])
    cluster.run(seed)
    error = cluster.error(1)
    assert isinstance(error, ep.PeerTimeoutError)
    assert error.ranks == [0, 2]
    assert "gave up waiting for this rank" in str(error)


def test_ranks_that_quantize_differently_are_told(cluster, rng, seed):
    dispatch(cluster, rng, ranks=[0, 1])
    dispatch(cluster, rng, ranks=[2], quantize="fp8")
    cluster.run(seed)
    assert "rank 2 made a different call" in str(cluster.error(0))
    assert "ranks 0, 1 made a different call" in str(cluster.error(2))


def test_ranks_that_reply_in_different_formats_are_told(cluster, rng, seed):
    call = dispatch(cluster, rng)
    Combine(call).play(rng, ranks=[0, 1])
    Combine(call, quantize="fp8").play(rng, ranks=[2])
    cluster.run(seed)
    assert all(isinstance(cluster.error(rank), ep.ConfigMismatchError) for rank in cluster.ranks)


def test_a_dispatch_against_a_combine_is_told(cluster, rng, seed):
    Combine(dispatch(cluster, rng)).play(rng, ranks=[0])
    dispatch(cluster, rng, ranks=[1, 2])
    cluster.run(seed)
    assert all(isinstance(cluster.error(rank), ep.ConfigMismatchError) for rank in cluster.ranks)


def test_handles_of_different_dispatches_are_told(cluster, rng, seed):
    first, second = dispatch(cluster, rng), dispatch(cluster, rng)
    Combine(first).play(rng, ranks=[0])
    Combine(second).play(rng, ranks=[1, 2])
    cluster.run(seed)
    assert all(isinstance(cluster.error(rank), ep.ConfigMismatchError) for rank in cluster.ranks)


def test_an_unfilled_handle_sends_nothing(cluster, rng, seed):
    combine = Combine(dispatch(cluster, rng, ranks=[])).play(rng, ranks=cluster.ranks)
    cluster.run(seed)
    assert not any(out.any() for out in combine.results)
