"""Every kernel under compute-sanitizer. It runs one at a time, so no rank may wait for another."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep.plan import experts as experts_plan
from cupy_ep.plan.gemm import Hardware
from cupy_ep.plan.kernels import kernel_files
from cupy_ep.runtime.devices import current_gpu
from cupy_ep.runtime.libraries import cupy
from tests import compare, samples
from tests.host.deep_ep import batches, test_elastic, test_normal
from tests.host.support import ClusterRanks, RoundTrip, handles, small_config
from tests.host.test_arrays import strided
from tests.host.test_ops import check_training_ops
from tests.samples import with_window

pytestmark = pytest.mark.gpu


def run_layers(config):
    """Both kinds of router, and both paths of the GEMM."""
    experts_plan.CLAIM_ABOVE_ROWS = 20  # For the first rank's routed experts.
    rng, gpu = np.random.default_rng(0), current_gpu()
    weight = samples.on_grid(rng, (config.num_experts, config.hidden), 2**-5, "bfloat16")
    x = [samples.on_grid(rng, (count, config.hidden), 2**-2, "bfloat16") for count in (20, 3)]
    experts, shared = (
        samples.experts(rng, config, n, 48, is_fp8=True, has_bias=True) for n in (7, 1)
    )
    for hardware, dtype in ((gpu.hardware, "bfloat16"), (Hardware.of(89, gpu.sms), "float32")):
        gpu.hardware, parts = hardware, (ep.Router(weight.astype(dtype), 3), experts, shared)
        with ep.LocalCluster(config, 2) as cluster:
            for out, tokens in zip(
                ep.MoE(cluster, *parts)([*map(cupy.asarray, x)]), x, strict=True
            ):
                compare.rows_are_near(out.get(), ep.reference.moe(tokens, *parts), is_fp8=True)
            cluster.check()


def run_pairs_of_blocks():
    """Their rings wrap. Not in FP8, where all lanes read the scales and one arrives for them, which
    racecheck cannot follow.
    """
    rng, gpu, config = np.random.default_rng(0), current_gpu(), ep.Config(1, 1, 264, 260)
    gpu.hardware = Hardware.of(gpu.architecture, 4)
    x = samples.on_grid(rng, (260, config.hidden), 2**-2, "bfloat16")
    parts = ep.Router(x[:1], 1), samples.experts(rng, config, 1, 264)
    with ep.LocalCluster(config, 1) as cluster:
        out = ep.MoE(cluster.buffers[0], *parts)(cupy.asarray(x))
        compare.rows_are_near(out.get(), ep.reference.moe(x, *parts), is_fp8=False)


def run_deep_ep(group):
    """Its exchanges take their shape with each call, and are built apart from the others."""
    batch, most = batches.Batch(group, 0, [9]), (batches.MOST, batches.EXPERTS)
    buffer = batches.v1_buffer(group, enable_shrink=True, timeout=600)
    test_normal.round_trip(buffer, batch)
    rows = buffer.dispatch(batch.x, **batches.layout_of(buffer, batch.ids))[0]
    batches.same(rows, batch.all_x[batch.arrives])

    x, waits = strided(batch.all_x), cupy.zeros(1, "int64")
    buffer.low_latency_dispatch(x, batch.ids, *most, None, waits, use_nvfp4=True)
    buffer.low_latency_clean_mask_buffer()
    buffer.low_latency_query_mask_buffer(cupy.empty(1, "int32"))
    batches.same(batches.low_latency_round_trip(buffer, batch), batch.scaled_sums())
    buffer.destroy()

    buffer = test_elastic.elastic_buffer(group)
    test_elastic.round_trip(buffer, batch, do_expand=True)
    buffer.destroy()


def run_every_kernel():
    cupy.cuda.set_allocator(None)  # A pool would hide an access past the end of an array.
    shape = {"num_experts": 7, "top_k": 3, "hidden": 144, "num_sms": 2, "timeout": 600}

    with ClusterRanks(with_window(small_config(**shape, max_tokens=260), 2, 96), 2) as ranks:
        RoundTrip(ranks, [260, 3], layout="rank", traits={"given": "fp8"}).load().run().verify()
        RoundTrip(ranks, [9, 3], layout="rank", direct=True).load().run().verify()
        trip = RoundTrip(ranks, [9, 0], quantize="fp8", expert_alignment=4, capacity=40)
        trip.load("ragged").run().verify()
        RoundTrip(ranks, [9, 3], quantize="mxfp8", replies="fp8").load().run().verify()
        RoundTrip(
            ranks, [9, 3], layout="rank", quantize="nvfp4", replies="fp8"
        ).load().run().verify()
        ep.balance(range(7), 2, extra=3).assign(trip.inputs.topk_idx[0])
        ranks.combine_weights([got.topk_weights for got in trip.got], handles(trip.got))
        weights = (cupy.asarray(np.ones(s, "bfloat16")) for s in ((4, 32, 144), (4, 144, 16)))
        ep.experts.swiglu(trip.got[0], *weights)
        ep.get_dispatch_layout(trip.inputs.topk_idx[0], 7, 2)
        ranks.check()

    for changes in ({"forward": True}, {"reduction": "exact", "on_timeout": "mask"}):
        config = small_config(**shape, max_tokens=20, ranks_per_node=2, **changes)
        with ClusterRanks(with_window(config, 3, 4), 3) as ranks:
            RoundTrip(ranks, [20, 2, 5]).load("ragged").run().verify()
            ranks.check()

    # A rank's own tokens take turns in its ring too, in one launch and with credits.
    with ClusterRanks(with_window(small_config(**shape, max_tokens=20), 1, 4), 1) as ranks:
        (buffer,), trip = ranks.buffers, RoundTrip(ranks, [20], quantize="fp8").load("ragged")
        inputs, (got,) = [own[0] for own in trip.inputs[:3]], trip.got
        buffer.start_dispatch(*inputs, quantize="fp8", out=got).wait()
        trip.verify_dispatch()
        buffer.dispatch(*inputs, quantize="fp8", out=got)
        buffer.combine(trip.y[0], got.handle, out=trip.out[0])
        trip.verify()
        check_training_ops(buffer, "expert", "fp8")
        ranks.check()

    run_layers(small_config(**shape, max_tokens=20))
    run_pairs_of_blocks()
    with ep.init() as group:
        run_deep_ep(group)

    # These two touch no memory. Only a concurrent cluster's graph has one, and NVSHMEM the other.
    launched = {kernel.name for kernel in current_gpu()._functions} | {"junction", "quiet"}
    assert launched == set(kernel_files())


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    program = f"import {__name__} as this; this.run_every_kernel()"
    # cuda.bindings asks the driver for functions that it may not have: each refusal would count.
    options = f"--tool {tool} --error-exitcode 9 --report-api-errors no --print-limit 20"
    result = subprocess.run(
        ["compute-sanitizer", *options.split(), sys.executable, "-c", program],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "SUMMARY: 0 " in result.stdout, result.stdout
