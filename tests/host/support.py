"""Moves samples to the GPU and back, and runs them on any kind of ranks."""

import dataclasses
import gc

import ml_dtypes
import numpy as np

import cupy_ep as ep
from cupy_ep import reference
from cupy_ep.runtime.devices import current_gpu
from cupy_ep.runtime.libraries import cupy
from tests import compare, samples
from tests.simulator.cuda import tasks

FIELDS = ("x", "scales", *compare.LABELS)


def small_config(**changes):
    defaults = {"num_experts": 8, "top_k": 2, "hidden": 256, "max_tokens": 128, "timeout": 30}
    return ep.Config(**defaults | changes)


def return_memory():
    gc.collect()
    current_gpu().synchronize("a test")
    cupy.get_default_memory_pool().free_all_blocks()


def to_gpu(array):
    if array.dtype == ml_dtypes.float8_e4m3fn:
        return ep.Fp8Array(cupy.asarray(array.view(np.uint8)))
    return cupy.asarray(array)


def part_to_gpu(part):
    """A Router or Experts."""
    arrays = {name: to_gpu(one) for name, one in vars(part).items() if isinstance(one, np.ndarray)}
    return dataclasses.replace(part, **arrays)


def to_host(array):
    if isinstance(array, ep.Fp8Array):
        return array.bytes.get().view(ml_dtypes.float8_e4m3fn)
    return array.get()


def overwrite(array, values):
    if isinstance(array, ep.Fp8Array):
        array, values = array.bytes, values.view(np.uint8)
    array.set(values)


def poison(array):
    array = getattr(array, "bytes", array)
    whole = array if array.flags.c_contiguous else array.base
    if whole.nbytes:
        whole.data.memset_async(0xFB, whole.nbytes)


def handles(results):
    return [got.handle for got in results]


def arrays_of(got):
    return {name: getattr(got, name) for name in FIELDS if getattr(got, name) is not None}


def fetch(got):
    return {name: to_host(array) for name, array in arrays_of(got).items()}


def occupy(milliseconds, blocks=1):
    """Keeps the current stream, and one SM a block, busy."""
    if tasks.gpus:
        cupy.cuda.get_current_stream().queue.enqueue(milliseconds / 1e3)
        return
    code = """extern "C" __global__ void occupy(unsigned long long ns) {
        unsigned long long start, now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
        do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < ns);
    }"""
    cupy.RawKernel(code, "occupy")((blocks,), (1024,), (np.uint64(milliseconds * 1e6),))


class ClusterRanks:
    """All ranks, in a LocalCluster."""

    def __init__(self, config, size, schedule="lockstep"):
        self.config, self.size, self.here = config, size, range(size)
        self._cluster = ep.LocalCluster(config, size, schedule=schedule)

    def __getattr__(self, name):
        return getattr(self._cluster, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._cluster.__exit__(*exception)


class ProcessRanks:
    """This process's rank of a group, behind the same interface: every list has one entry."""

    def __init__(self, config, group):
        self.config, self.size, self.here = config, group.size, [group.rank]
        self.buffers = [ep.Buffer(group, config)]
        self.check = self.buffers[0].check

    def __getattr__(self, name):
        def call(*lists, **options):
            options = {k: v[0] if isinstance(v, list) else v for k, v in options.items()}
            return [getattr(self.buffers[0], name)(*(v and v[0] for v in lists), **options)]

        return call

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.buffers[0].__exit__(*exception)


class RoundTrip:
    """A dispatch and a combine on fixed arrays, to run eagerly or to capture.

    `load` puts new values in and poisons the results; `verify` compares them with the reference.
    Every process draws the same values from the same seed, and uses its own ranks' share.
    """

    def __init__(
        self,
        ranks,
        tokens,
        seed=0,
        *,
        traits=None,
        scale_order="row",
        direct=False,
        replies=None,
        **options,
    ):
        self.ranks, self.tokens, self.options, self._replies = ranks, tokens, dict(options), replies
        options.pop("global_scale", None)
        self._traits, self._order = traits or {}, scale_order
        self.rng = np.random.default_rng(seed)
        self.batch = samples.batch(self.rng, ranks.config, tokens, **self._traits)
        self.inputs = samples.Batch(*(a and self.mine(a) for a in self.batch)).map(to_gpu)
        self.got = ranks.empty_dispatched(
            self.inputs.x,
            scales=self.inputs.scales,
            scale_order=scale_order,
            direct=direct,
            **options,
        )
        hidden, dtype = ranks.config.hidden, ranks.config.dtype
        self.y = [cupy.empty((*got.source.shape, hidden), dtype) for got in self.got]
        self._direct = direct
        self.out = [cupy.empty((len(x), hidden), dtype) for x in self.inputs.x]

    def mine(self, by_rank):
        return [by_rank[rank] for rank in self.ranks.here]

    def load(self, kind="uniform", change=lambda batch: None):
        config = self.ranks.config
        self.batch = samples.batch(self.rng, config, self.tokens, kind, **self._traits)
        change(self.batch)
        self.expected = self.batch.reference_dispatch(config, **self.options)
        self.host_y = [samples.expert_outputs(self.rng, config, got) for got in self.expected]
        for arrays, values in zip((*self.inputs, self.y), (*self.batch, self.host_y), strict=True):
            for pair in zip(arrays or (), self.mine(values) if values else (), strict=True):
                overwrite(*pair)
        for got, out in zip(self.got, self.out, strict=True):
            for array in (out, *arrays_of(got).values()):
                poison(array)
        return self

    def dispatch(self):
        x, ids, weights, scales, live = self.inputs
        options = {"scales": scales, "num_tokens": live, "scale_order": self._order, **self.options}
        self.ranks.dispatch(x, ids, weights, out=self.got, **options)
        return self

    def combine(self):
        y = self.y
        if self._direct:
            # As experts would, after the dispatch: until then peers may be reading the last y.
            y = [got.y for got in self.got]
            for target, source in zip(y, self.y, strict=True):
                target[...] = source
        self.ranks.combine(y, handles(self.got), quantize=self._replies, out=self.out)
        return self

    def run(self):
        return self.dispatch().combine()

    def verify_dispatch(self):
        compare.dispatches([fetch(got) for got in self.got], self.mine(self.expected))

    def verify(self):
        self.verify_dispatch()
        expected = reference.combine(
            self.ranks.config, self.host_y, handles(self.expected), quantize=self._replies
        )
        compare.combines([out.get() for out in self.out], self.mine(expected))
