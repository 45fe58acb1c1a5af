import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from cupy_ep.runtime.libraries import cupy
from tests import samples

from .support import ClusterRanks, RoundTrip, poison, small_config, to_gpu


def weights(rng, config, count, intermediate):
    shapes = (count, 2 * intermediate, config.hidden), (count, config.hidden, intermediate)
    return [(rng.standard_normal(shape) / shape[2] ** 0.5).astype(config.dtype) for shape in shapes]


@pytest.mark.filterwarnings("ignore:.*CapacityError")
@pytest.mark.parametrize(
    "shape, intermediate, options",
    [
        ({}, 512, {}),
        ({}, 512, {"layout": "batched", "quantize": "fp8"}),
        ({}, 512, {"quantize": "fp8", "scale_format": "ue8m0", "scale_order": "column"}),
        ({}, 512, {"capacity": 150}),
        ({"hidden": 8}, 8, {"quantize": "fp8"}),
        ({"hidden": 136, "dtype": "float16"}, 200, {"expert_alignment": 16, "quantize": "fp8"}),
    ],
)
def test_swiglu_in_a_graph_follows_the_counts(shape, intermediate, options):
    config = small_config(**shape)
    with ClusterRanks(config, 2) as ranks:
        trip = RoundTrip(ranks, [128, 75], **options)
        on_host = weights(trip.rng, config, len(ranks.buffers[0].local_experts), intermediate)
        gate_up, down = map(to_gpu, on_host)
        with ep.capture() as graph:
            y = ep.experts.swiglu(trip.dispatch().got[0], gate_up, down)
        for kind in ("uniform", "first experts", "ragged", "none"):
            expected = trip.load(kind).expected[0]
            poison(y)
            graph.launch()
            result, used = y.get(), expected.source >= 0
            wanted = reference.swiglu(expected, *on_host)[used].astype("float32")
            error = np.linalg.norm(result[used].astype("float32") - wanted, axis=1)
            assert (error <= 2**-7 * np.linalg.norm(wanted, axis=1)).all()
            assert (result[~used].view(np.uint8) == 0xFB).all()


@pytest.mark.gpu
def test_swiglu_with_wide_rows_and_many_experts():
    test_swiglu_in_a_graph_follows_the_counts({"hidden": 2880, "num_experts": 70}, 72, {})


def test_swiglu_names_bad_arguments(alone):
    rng = np.random.default_rng(0)
    x, ids = samples.batch(rng, alone.config, [8]).map(to_gpu).of_rank(0)[:2]
    got, (gate_up, down) = alone.dispatch(x, ids), map(to_gpu, weights(rng, alone.config, 8, 16))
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
    out = cupy.empty_like(got.x)
    assert swiglu(got, gate_up, down, out=out) is out
