"""Repeated eager calls with out=, which skip the checks that they have passed before."""

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import buffer as buffer_module
from cupy_ep import reference
from cupy_ep.runtime import ranges
from cupy_ep.runtime.libraries import cupy
from tests import compare, samples

from .support import ClusterRanks, fetch, occupy, poison, small_config, to_gpu

pytestmark = pytest.mark.gpu


@pytest.fixture
def long_ways(monkeypatch):
    taken, run = [], buffer_module._run
    monkeypatch.setattr(buffer_module, "_run", lambda *args: taken.append(1) or run(*args))
    return taken


@pytest.mark.parametrize("framework", ["cupy", "torch"])
@pytest.mark.parametrize("tokens", [0, 8, 300])
def test_new_arrays_in_every_call(framework, tokens, long_ways):
    convert = pytest.importorskip("torch").from_dlpack if framework == "torch" else lambda a: a
    config, rng, kept = small_config(max_tokens=300), np.random.default_rng(0), []
    with ClusterRanks(config, 1) as ranks:
        (buffer,) = ranks.buffers
        got = buffer.empty_dispatched(quantize="fp8")
        for _ in range(6):
            batch = samples.batch(rng, config, [tokens], "ragged", live=True)
            (expected,) = batch.reference_dispatch(config, quantize="fp8")
            y, bias = samples.expert_outputs(rng, config, expected), batch.x[0][::-1].copy()
            out = to_gpu(np.zeros_like(bias))
            arrays = (*batch.of_rank(0)[:3], batch.num_tokens[0], y, bias)
            kept.append([*(convert(to_gpu(array)) for array in arrays), convert(out)])
            x, ids, weights, live, own_y, own_bias, own_out = kept[-1]
            poison(got.x)
            assert buffer.dispatch(x, ids, weights, quantize="fp8", num_tokens=live, out=got) is got
            assert buffer.combine(own_y, got.handle, bias=own_bias, out=own_out) is own_out
            compare.dispatch(fetch(got), expected)
            compare.combines(
                [out.get()], reference.combine(config, [y], [expected.handle], bias=[bias])
            )
    assert len(long_ways) == 4


def test_a_repeat_is_refused_what_a_first_call_is(alone):
    x, ids = cupy.ones((8, 256), "bfloat16"), cupy.zeros((8, 2), "int32")
    got, out = alone.empty_dispatched(), cupy.empty_like(x)
    for _ in range(3):
        alone.combine(alone.dispatch(x, ids, out=got).x, got.handle, out=out)
    with pytest.raises(ValueError, match="must not overlap"):
        alone.dispatch(got.x[:8], ids, out=got)
    with pytest.raises(ValueError, match="must not overlap"):
        alone.combine(got.x, got.handle, out=got.x[8:16])
    with pytest.raises(ValueError, match="layout must be"):
        alone.dispatch(x, ids, out=got, layout=["rank"])
    alone.dispatch(x[:4], ids[:4], out=got)
    with pytest.raises(ValueError, match=r"out must have shape \[4, 256\]"):
        alone.combine(got.x, got.handle, out=out)
    pending = alone.start_dispatch(x, ids)
    with pytest.raises(ep.Error, match="not waited for"):
        alone.dispatch(x, ids, out=got)
    pending.wait()
    alone.close()
    with pytest.raises(ep.Error, match="closed"):
        alone.dispatch(x, ids, out=got)


def test_a_repeat_follows_other_streams_and_can_be_captured(alone, long_ways):
    x, ids = cupy.ones((8, 256), "bfloat16"), cupy.zeros((8, 2), "int32")
    got, (first, second) = (
        alone.empty_dispatched(),
        (cupy.cuda.Stream(non_blocking=True) for _ in range(2)),
    )
    for _ in range(2):
        alone.dispatch(x, ids, out=got)
    alone.check()
    with first:
        occupy(100)
        x[...] = 2
        alone.dispatch(x, ids, out=got, stream=second)
    alone.check()
    assert (len(long_ways), float(got.x[0, 0].get())) == (2, 2)

    with ep.capture() as graph:
        alone.dispatch(x, ids, out=got)
    x[...] = 3
    graph.launch()
    assert float(got.x[0, 0].get()) == 3


def test_calls_carry_nvtx_ranges(alone, monkeypatch):
    marks = []
    monkeypatch.setattr(ranges.nvtx, "RangePush", marks.append)
    monkeypatch.setattr(ranges.nvtx, "RangePop", lambda: marks.append("end"))
    got = alone.dispatch(cupy.ones((8, 256), "bfloat16"), cupy.zeros((8, 2), "int32"))
    with pytest.raises(TypeError):
        alone.combine(got.x, None)
    assert marks == ["cupy_ep.dispatch", "end", "cupy_ep.combine", "end"]
