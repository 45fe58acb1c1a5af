"""The narrow formats of a dispatch and of a combine."""

import ml_dtypes
import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from tests import compare, samples

from .support import ClusterRanks, RoundTrip, fetch, handles, small_config, to_gpu


def extremes(rows):
    limits = ml_dtypes.finfo(rows.dtype)
    rows[0], rows[1], rows[2] = 0, limits.smallest_subnormal * 5, limits.max
    rows[3, ::2], rows[4, 5], rows[5, -3], rows[6, :2] = -0.0, np.nan, -np.inf, (np.inf, np.nan)
    rows[7] *= 2**-9


@pytest.mark.parametrize(
    "changes, options",
    [
        ({}, {"quantize": "mxfp8", "expert_alignment": 4}),
        ({}, {"quantize": "nvfp4", "global_scale": 37.3, "layout": "rank", "direct": True}),
        ({"dtype": "float16", "hidden": 72}, {"quantize": "nvfp4", "layout": "batched"}),
        ({"dtype": "float32", "reduction": "exact"}, {"quantize": "mxfp8"}),
        ({"hidden": 2880}, {"quantize": "nvfp4"}),
    ],
)
def test_replays_give_the_references_bits(changes, options):
    config = small_config(**{"hidden": 144, "top_k": 3, "max_tokens": 20} | changes)
    with ClusterRanks(samples.with_window(config, 2, 8), 2) as ranks:
        trip = RoundTrip(ranks, [20, 3], replies="fp8", **options)
        trip.load("ragged").run().verify()
        with ep.capture() as graph:
            trip.run()
        trip.load(change=lambda batch: extremes(batch.x[0]))
        graph.launch()
        trip.verify()
        ranks.check()


@pytest.mark.parametrize("quantize", ["mxfp8", "nvfp4"])
def test_every_bfloat16_is_cast_as_in_the_reference(alone, quantize):
    bits = np.arange(1 << 16, dtype="uint16")
    ids = to_gpu(np.tile([0, -1], (128, 1)))
    for x in np.concatenate([bits, np.random.default_rng(0).permutation(bits)]).reshape(
        4, 128, 256
    ):
        x = x.view("bfloat16")
        got = fetch(alone.dispatch(to_gpu(x), ids, quantize=quantize, capacity=128))
        codes, scales = getattr(reference, f"quantize_{quantize}")(x)
        compare.same_bits(got["scales"], scales)
        compare.same_bits(got["x"], codes)


@pytest.mark.parametrize("layout", ["expert", "rank"])
def test_a_bad_reply_spoils_no_other_token(ranks, layout):
    trip = RoundTrip(ranks, [12, 12], layout=layout).load("first experts").dispatch()
    extremes(trip.host_y[0])
    out = ranks.combine([*map(to_gpu, trip.host_y)], handles(trip.got), quantize="fp8")
    with np.errstate(all="ignore"):
        wanted = reference.combine(
            ranks.config, trip.host_y, handles(trip.expected), quantize="fp8"
        )
    ours = out[0].get().astype("float32")
    np.testing.assert_allclose(ours, wanted[0].astype("float32"), rtol=2**-7)
    assert np.isnan(ours[4:7]).any(axis=1).all()
    assert np.isfinite(ours[7:]).all()
    compare.combine(out[1].get(), wanted[1])


def test_a_replay_reads_a_global_scale_on_the_gpu_again(alone):
    x = samples.values(np.random.default_rng(0), (5, 256), "bfloat16")
    inputs, scale = (to_gpu(x), to_gpu(np.tile([0, -1], (5, 1)))), to_gpu(np.ones(1, "float32"))
    with ep.capture() as graph:
        got = alone.dispatch(*inputs, quantize="nvfp4", global_scale=scale, capacity=5)
    for factor in (300.0, 0.7, 0.0, np.nan):
        scale.set(np.array([factor], "float32"))
        graph.launch()
        ours = reference.dequantize(fetch(got)["x"], fetch(got)["scales"])
        wanted = (
            reference.dequantize(*reference.quantize_nvfp4(x, factor)) if factor > 0 else np.nan
        )
        np.testing.assert_array_equal(ours, wanted)


def test_a_long_start_keeps_its_global_scale():
    x = samples.values(np.random.default_rng(0), (20, 144), "bfloat16")
    config = samples.with_window(small_config(hidden=144, top_k=3, max_tokens=20), 1, 8)
    inputs, scale = (to_gpu(x), to_gpu(np.tile([0, -1, -1], (20, 1)))), to_gpu(np.float32([30]))
    with ep.LocalCluster(config, 1) as cluster:
        pending = cluster.buffers[0].start_dispatch(
            *inputs, quantize="nvfp4", global_scale=scale, capacity=20
        )
        scale[...] = 1
        compare.same_bits(fetch(pending.wait())["scales"], reference.quantize_nvfp4(x, 30)[1])


def test_bad_arguments_are_named(alone):
    inputs = to_gpu(np.ones((2, 256), "bfloat16")), to_gpu(np.zeros((2, 2), "int32"))
    for words, options in (
        ("global_scale needs quantize='nvfp4'", {"quantize": "mxfp8", "global_scale": 2.0}),
        ("global_scale must", {"quantize": "nvfp4", "global_scale": 0}),
        ("global_scale must", {"quantize": "nvfp4", "global_scale": inputs[0]}),
        ("needs quantize='fp8'", {"quantize": "mxfp8", "scale_format": "ue8m0"}),
        ("needs float32 or int32 scales", {"quantize": "nvfp4", "scale_order": "column"}),
    ):
        with pytest.raises((TypeError, ValueError), match=words):
            alone.dispatch(*inputs, **options)
    got = alone.dispatch(*inputs, quantize="mxfp8")
    weights = (to_gpu(np.ones(shape, "bfloat16")) for shape in ((8, 32, 256), (8, 256, 16)))
    with pytest.raises((TypeError, ValueError), match="no GEMM takes MXFP8"):
        ep.experts.swiglu(got, *weights)
    with pytest.raises(ValueError, match="quantize must be"):
        alone.combine(got.x, got.handle, quantize="nvfp4")
