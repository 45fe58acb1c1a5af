"""What every rank of a DeepEP program sends, and what it must get."""

import contextlib
from unittest import mock

import ml_dtypes
import numpy as np
from numpy.testing import assert_array_equal

from cupy_ep import deep_ep
from cupy_ep.runtime.devices import Gpu
from cupy_ep.runtime.libraries import cupy
from tests.host.support import to_gpu, to_host

HIDDEN, EXPERTS, TOP_K, MOST = 256, 8, 3, 16
BFLOAT16 = ml_dtypes.bfloat16


class Batch:
    """All ranks' tokens, from one seed. Small integers, so that sums are exact."""

    def __init__(self, group, seed, tokens, top_k=TOP_K, hidden=HIDDEN):
        rng, total = np.random.default_rng(seed), sum(tokens)
        self.rank, self.size, self.local = group.rank, group.size, EXPERTS // group.size
        self.all_x = rng.integers(-4, 5, (total, hidden)).astype(BFLOAT16)
        ids = np.argsort(rng.random((total, EXPERTS)))[:, :top_k]
        self.all_ids = np.where(rng.random(ids.shape) < 0.2, -1, ids)
        self.all_weights = rng.integers(1, 3, ids.shape).astype("float32")
        self.home = np.repeat(np.arange(len(tokens)), tokens)
        self.token = np.concatenate([np.arange(count) for count in tokens])
        self.is_own = self.home == self.rank
        self.x, self.ids, self.weights = (
            to_gpu(whole[self.is_own]) for whole in (self.all_x, self.all_ids, self.all_weights)
        )
        self.is_local = self.all_ids // self.local == self.rank
        self.arrives = self.is_local.any(1)
        self.local_ids = np.where(self.is_local, self.all_ids % self.local, -1)[self.arrives]
        self.counts = np.bincount(self.local_ids[self.local_ids >= 0], minlength=self.local)
        self.source_ends = np.bincount(self.home[self.arrives], minlength=self.size).cumsum()

    def chose(self, local_expert):
        return (self.all_ids == self.rank * self.local + local_expert).any(1)

    def own_times(self, factors):
        """This rank's tokens, with a factor for each token of all ranks."""
        return (self.all_x * factors[:, None].astype("float32"))[self.is_own].astype(BFLOAT16)

    @property
    def copies(self):
        """The ranks that each token goes to."""
        return sum((self.all_ids // self.local == rank).any(1) for rank in range(self.size))

    def scaled_sums(self, without=None):
        """If expert e multiplies by e + 1."""
        is_there = self.all_ids // self.local != without
        return self.own_times((self.all_weights * (self.all_ids + 1) * is_there).sum(1))

    def scaled(self, rows):
        """Batched rows, through such experts."""
        factors = self.rank * self.local + 1 + np.arange(self.local, dtype="float32")
        with np.errstate(all="ignore"):
            return to_gpu((to_host(rows) * factors[:, None, None]).astype(BFLOAT16))


def same(got, expected):
    got = got if isinstance(got, np.ndarray) else to_host(got)
    assert got.shape == expected.shape
    assert_array_equal(got.astype("float64"), expected.astype("float64"))


def v1_buffer(group, most=MOST, hidden=HIDDEN, **options):
    normal = deep_ep.Config().get_nvl_buffer_size_hint(2 * hidden, group.size)
    rdma = deep_ep.Buffer.get_low_latency_rdma_size_hint(most, hidden, group.size, EXPERTS)
    return deep_ep.Buffer(group, normal, rdma, low_latency_mode=True, **options)


def layout_of(buffer, ids, experts=EXPERTS):
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, experts)
    return {
        "num_tokens_per_rank": per_rank,
        "num_tokens_per_rdma_rank": per_node,
        "is_token_in_rank": in_rank,
        "num_tokens_per_expert": per_expert,
    }


def normal_dispatch(buffer, batch, **options):
    routing = {"topk_idx": batch.ids, "topk_weights": batch.weights} | layout_of(buffer, batch.ids)
    return buffer.dispatch(batch.x, **routing | options)


def low_latency_round_trip(buffer, batch, most=MOST):
    rows, _, handle, *_ = buffer.low_latency_dispatch(
        batch.x, batch.ids, most, EXPERTS, use_fp8=False
    )
    return buffer.low_latency_combine(batch.scaled(rows), batch.ids, batch.weights, handle)[0]


def synchronize():
    cupy.cuda.Device().synchronize()


@contextlib.contextmanager
def without_the_group(group):
    """Inside it, a use of the ranks' communicator fails. So would new symmetric memory."""
    with mock.patch.object(group._ranks.comm, "all_gather", side_effect=AssertionError("a gather")):
        yield


@contextlib.contextmanager
def without_new_kernels():
    load = Gpu.load

    def load_known(gpu, kernel):
        assert kernel in gpu._functions, f"{kernel.name} is new"
        return load(gpu, kernel)

    with mock.patch.object(Gpu, "load", load_known):
        yield


def run_all(group, *programs):
    """Processes are slow to start, so each set of them runs several programs."""
    for program in programs:
        program(group)
