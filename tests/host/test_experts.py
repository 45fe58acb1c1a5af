import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from cupy_ep.runtime.devices import current_gpu
from cupy_ep.runtime.libraries import cupy
from tests import compare, samples

from .support import ClusterRanks, RoundTrip, part_to_gpu, poison, small_config, to_gpu

SHAPE = {"hidden": 144, "max_tokens": 48}
FP8 = {"is_fp8": True}


@pytest.mark.filterwarnings("ignore:.*CapacityError")
@pytest.mark.parametrize(
    "shape, intermediate, traits, options",
    [
        ({"hidden": 256, "max_tokens": 128}, 512, {}, {}),
        (SHAPE, 64, {}, {"layout": "batched", "quantize": "fp8"}),
        (SHAPE, 64, {}, {"quantize": "fp8", "scale_format": "ue8m0", "scale_order": "column"}),
        (SHAPE, 64, {}, {"capacity": 50}),
        ({"hidden": 8}, 8, {}, {"quantize": "fp8"}),
        ({"hidden": 136, "dtype": "float16"}, 200, {}, {"expert_alignment": 16, "quantize": "fp8"}),
        (SHAPE, 136, {"has_bias": True, "limit": 0.7}, {}),
        ({"hidden": 272, "max_tokens": 100}, 256, FP8, {"quantize": "fp8"}),
        (SHAPE | {"hidden": 656}, 16, FP8, {"quantize": "fp8", "scale_format": "ue8m0"}),
        (SHAPE | {"dtype": "float16"}, 32, FP8, {"quantize": "fp8", "layout": "batched"}),
        (SHAPE, 208, FP8 | {"has_bias": True, "limit": 0.7}, {}),
    ],
)
def test_swiglu_in_a_graph_follows_the_counts(gemm_path, shape, intermediate, traits, options):
    config = small_config(**shape)
    with ClusterRanks(config, 2) as ranks:
        trip = RoundTrip(ranks, [config.max_tokens, config.max_tokens * 3 // 5], **options)
        count = len(ranks.buffers[0].local_experts)
        on_host = samples.experts(trip.rng, config, count, intermediate, **traits)
        weights = vars(part_to_gpu(on_host))
        with ep.capture() as graph:
            y = ep.experts.swiglu(trip.dispatch().got[0], **weights)
        assert y.dtype == config.dtype
        for kind in ("first experts", "ragged", "none"):
            expected = trip.load(kind).expected[0]
            poison(y)
            graph.launch()
            result, used = y.get(), expected.source >= 0
            wanted = reference.swiglu(expected, **vars(on_host))
            compare.rows_are_near(result[used], wanted[used], traits.get("is_fp8"))
            assert (result[~used].view(np.uint8) == 0xFB).all()


@pytest.mark.gpu
@pytest.mark.parametrize("traits", [{}, FP8], ids=["bfloat16", "fp8"])
@pytest.mark.parametrize(
    "shape, intermediate",
    [
        ({"hidden": 2880, "num_experts": 70}, 80),
        ({"hidden": 2880, "num_experts": 2, "max_tokens": 300}, 2880),
        ({"hidden": 512, "max_tokens": 3000}, 1024),
    ],
)
def test_swiglu_with_many_tiles(gemm_path, shape, intermediate, traits):
    test_swiglu_in_a_graph_follows_the_counts(gemm_path, shape, intermediate, traits, {})


def test_blocks_may_claim_their_tiles(gemm_path, monkeypatch):
    monkeypatch.setattr("cupy_ep.plan.experts.CLAIM_ABOVE_ROWS", 0)
    test_swiglu_in_a_graph_follows_the_counts(gemm_path, SHAPE, 528, FP8, {})


@pytest.mark.parametrize("claims", [False, True])
@pytest.mark.parametrize("traits", [{}, FP8], ids=["bfloat16", "fp8"])
def test_pairs_of_blocks_give_the_bits_of_single_ones(device, traits, claims, monkeypatch):
    """Odd numbers of tiles leave pairs that share no weights, and a block with no tile."""
    if not current_gpu().hardware.has_wgmma:
        pytest.skip("needs sm_90")
    monkeypatch.setattr("cupy_ep.plan.experts.CLAIM_ABOVE_ROWS", 0 if claims else 1 << 30)
    rng, counts = np.random.default_rng(0), [3, 0, 130, 1, 260]
    ids = rng.permutation(np.repeat(range(len(counts)), counts))[:, None]
    config = ep.Config(len(counts), 1, 528, len(ids))
    x = to_gpu(samples.values(rng, (len(ids), config.hidden), "float32").astype("bfloat16"))
    weights = part_to_gpu(samples.experts(rng, config, len(counts), 528, **traits))
    router = ep.Router(np.zeros((len(counts), config.hidden), "bfloat16"), 1)
    results = []
    for rows in (0, 1 << 30):
        monkeypatch.setattr("cupy_ep.plan.experts.PAIR_ABOVE_ROWS", rows)
        with ep.LocalCluster(config, 1) as cluster:
            results.append(ep.MoE(cluster.buffers[0], router, weights)(x, to_gpu(ids)).get())
    assert 2 in {kernel.cluster_blocks for kernel in current_gpu()._functions}
    assert results[0].tobytes() == results[1].tobytes()


@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_nan_stays_in_its_row(gemm_path, alone, is_fp8):
    rng = np.random.default_rng(0)
    x = samples.values(rng, (3, alone.config.hidden), "float32").astype("bfloat16")
    x[1, 200] = np.nan
    got = alone.dispatch(to_gpu(x), to_gpu(np.array([[0, -1]] * 3)), capacity=3)
    weights = samples.experts(rng, alone.config, 8, 16, is_fp8=is_fp8, limit=7)
    y = ep.experts.swiglu(got, **vars(part_to_gpu(weights))).get().astype("float32")
    assert np.isnan(y).sum(axis=1).tolist() == [0, alone.config.hidden, 0]


def test_swiglu_names_bad_arguments(alone):
    rng = np.random.default_rng(0)
    x, ids = samples.batch(rng, alone.config, [8]).map(to_gpu).of_rank(0)[:2]
    got, plain = alone.dispatch(x, ids), part_to_gpu(samples.experts(rng, alone.config, 8, 16))
    gate_up, down = plain.gate_up, plain.down
    swiglu = ep.experts.swiglu
    with pytest.raises(ValueError, match="got the rank layout"):
        swiglu(alone.dispatch(x, ids, layout="rank"), gate_up, down)
    with pytest.raises(ValueError, match=r"down must have shape \[8, 256, any\]"):
        swiglu(got, gate_up, down[:4])
    with pytest.raises(ValueError, match=r"gate_up must have shape \[8, 32, 256\]"):
        swiglu(got, gate_up[:, :16], down)
    with pytest.raises(TypeError, match=r"got\.x must have dtype float16"):
        swiglu(got, gate_up.view("float16"), down.view("float16"))
    with pytest.raises(ValueError, match="must not overlap"):
        swiglu(got, gate_up, down, out=got.x)
    fp8 = vars(part_to_gpu(samples.experts(rng, alone.config, 8, 16, is_fp8=True)))
    with pytest.raises(TypeError, match="gate_up_scales must be given with FP8 weights"):
        swiglu(got, **fp8 | {"gate_up_scales": None})
    with pytest.raises(TypeError, match="down must have dtype float8_e4m3fn or uint8"):
        swiglu(got, gate_up, down, down_scales=fp8["down_scales"])
    with pytest.raises(ValueError, match=r"down_scales must have shape \[8, 2, 1\]"):
        swiglu(got, **fp8 | {"down_scales": fp8["gate_up_scales"]})
    with pytest.raises(ValueError, match="limit must be positive"):
        swiglu(got, gate_up, down, limit=0)
    out = cupy.empty_like(got.x)
    assert swiglu(got, gate_up, down, out=out) is out
