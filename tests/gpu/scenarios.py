"""Checks that hold wherever the ranks are. Each takes `connect(config)`, which makes the ranks.

test_scenarios.py runs them in a LocalCluster under both schedules, and in NVSHMEM processes.
"""

import ctypes

import ml_dtypes
import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from cupy_ep.runtime.libraries import cupy
from tests import compare, samples
from tests.host.support import RoundTrip, fetch, handles, occupy, small_config, to_gpu

# By the number of ranks that they need.
SCENARIOS = {1: [], 2: [], 3: [], 4: [], 8: []}


def on_ranks(*sizes):
    def register(scenario):
        for size in sizes:
            SCENARIOS[size].append(scenario)
        return scenario

    return register


def captured(run):
    with ep.capture() as graph:
        run()
    return graph


@on_ranks(1, 2, 3, 8)
def every_model(connect):
    for number, (hidden, experts, top_k) in enumerate(samples.MODEL_SHAPES):
        with connect(
            small_config(num_experts=experts, top_k=top_k, hidden=hidden, max_tokens=6)
        ) as ranks:
            tokens = [6 - rank % 3 for rank in range(ranks.size)]
            for index, layout in enumerate(samples.LAYOUTS):
                quantize = "fp8" if (number + index) % 2 else None
                trip = RoundTrip(ranks, tokens, layout=layout, quantize=quantize)
                trip.load("ragged" if layout == "expert" else "uniform").run().verify()
            ranks.check()


@on_ranks(2)
def replays_and_eager_calls_mix(connect):
    with connect(small_config()) as ranks:
        trip = RoundTrip(ranks, [8, 8])
        one_call, two_calls = captured(trip.dispatch), captured(trip.run)
        for _ in range(3):
            trip.load()
            one_call.launch()
            trip.verify_dispatch()
        for _ in range(2):
            trip.load()
            two_calls.launch()
            trip.verify()
            trip.load().dispatch().verify_dispatch()
        ranks.check()


@on_ranks(2)
def large_eager_calls_alternate_with_a_small_graph(connect):
    with connect(small_config(max_tokens=512)) as ranks:
        large = RoundTrip(ranks, [512, 512], layout="rank")
        small = RoundTrip(ranks, [4, 4], layout="batched", quantize="fp8")
        graph = captured(small.run)
        for _ in range(20):
            large.load().run().verify()
            small.load()
            graph.launch()
            small.verify()


@on_ranks(2)
def one_graph_serves_every_batch_size(connect):
    with connect(small_config()) as ranks:
        trip = RoundTrip(ranks, [128, 100], traits={"live": True}, expert_alignment=16)
        graph = captured(trip.run)
        for _ in range(8):
            trip.load("ragged")
            graph.launch()
            trip.verify()
        ranks.check()


@on_ranks(2)
def a_late_rank_is_waited_for(connect):
    with connect(small_config()) as ranks:
        trip = RoundTrip(ranks, [8, 8])
        graph = captured(trip.run)
        for _ in range(12):
            trip.load()
            if 1 in ranks.here:
                occupy(5)
            graph.launch()
            trip.verify()


def replay_and_check_on_the_gpu(ranks, ids, replays, direct=False):
    """Each replay scales the tokens anew. With experts that do nothing, the sums are exact."""
    config, rng = ranks.config, np.random.default_rng(1)
    ids = [ids[rank] for rank in ranks.here]
    base = [to_gpu(rng.integers(-4, 5, (len(own), config.hidden)).astype("float32")) for own in ids]
    copies = [to_gpu((own >= 0).sum(axis=1, keepdims=True).astype("float32")) for own in ids]
    wrong = [cupy.zeros(own.shape, bool) for own in base]
    topk_idx, done = [to_gpu(own) for own in ids], cupy.zeros(1, "float32")
    capacity = 2 * config.max_tokens * config.top_k
    by_rank = ranks.empty_dispatched(layout="rank", direct=direct)
    got = ranks.empty_dispatched(capacity=capacity, direct=direct)
    with ep.capture() as graph:
        done += 1
        values = [own * (done % 7 + 1) for own in base]
        x = [own.astype(config.dtype) for own in values]
        ranks.dispatch(x, topk_idx, out=by_rank)
        ranks.dispatch(x, topk_idx, out=got)
        # With this the number of calls is odd, so that the halves swap from replay to replay.
        out = ranks.combine([own.x for own in got], handles(got))
        for rank, own in enumerate(out):
            wrong[rank] |= own.astype("float32") != values[rank] * copies[rank]
        for _ in range(2 * direct):
            ranks.dispatch(x, topk_idx, out=by_rank)
            for own in by_rank:
                experts = (own.topk_idx >= 0).sum(axis=1, keepdims=True, dtype="float32")
                own.y[...] = own.x.astype("float32") * experts
            out = ranks.combine([own.y for own in by_rank], handles(by_rank))
            for rank, own in enumerate(out):
                wrong[rank] |= own.astype("float32") != values[rank] * copies[rank]
    for _ in range(replays):
        graph.launch()
    ranks.check()
    assert done.get() == replays
    assert not any(own.get().any() for own in wrong)


@on_ranks(2)
def the_call_number_wraps_around(connect):
    for blocks in (1, 64):
        config = small_config(num_sms=blocks)
        with connect(config) as ranks:
            start = ctypes.c_uint64(2**39 - 100)
            for buffer in ranks.buffers:
                state = buffer._endpoint.address
                cupy.cuda.runtime.memcpy(state, ctypes.addressof(start), 8, 1)
            rng = np.random.default_rng(0)
            ids = [samples.routing(rng, config, 128) for _ in range(2)]
            replay_and_check_on_the_gpu(ranks, ids, 10_000)


@on_ranks(4)
def long_messages_are_whole_when_their_flag_is(connect):
    with connect(small_config(num_experts=256, hidden=7168, max_tokens=1024)) as ranks:
        ids = [np.full((1024, 2), (0, 1) if rank == 0 else -1) for rank in range(4)]
        for direct in (False, True):
            replay_and_check_on_the_gpu(ranks, ids, 1000, direct)


@on_ranks(3)
def a_small_buffer_gives_the_bits_of_a_large_one(connect):
    for reduction, layouts in (("partial", ("rank", "expert")), ("exact", ("batched",))):
        whole = small_config(top_k=5, max_tokens=1100, reduction=reduction)
        results = []
        for config in (whole, samples.with_window(whole, 3, 6)):
            with connect(config) as ranks:
                trips = [RoundTrip(ranks, [1100, 0, 70], layout=layout) for layout in layouts]
                for trip in trips:
                    trip.load("ragged").run().verify()
                results.append([out.get().tobytes() for trip in trips for out in trip.out])
                ranks.check()
        assert results[0] == results[1]


@on_ranks(4)
def delays_never_change_a_byte(connect):
    with connect(small_config()) as ranks:
        trip = RoundTrip(ranks, [128] * 4, quantize="fp8").load().run()
        trip.verify()

        def results():
            arrays = [array for got in trip.got for array in fetch(got).values()]
            return [array.tobytes() for array in (*arrays, *(out.get() for out in trip.out))]

        first, delays = results(), np.random.default_rng(ranks.here[0])
        for _ in range(100):
            for call in (trip.dispatch, trip.combine):
                occupy(delays.random() / 4)
                call()
            assert results() == first


@on_ranks(2)
def idle_ranks_take_part(connect):
    with connect(small_config()) as ranks:
        for tokens in ([8, 0], [0, 8], [0, 0]):
            for layout in samples.LAYOUTS:
                RoundTrip(ranks, tokens, layout=layout).load().run().verify()
        ranks.check()


@on_ranks(2)
def bad_ids_are_skipped_and_reported(connect):
    with connect(small_config()) as ranks:
        trip = RoundTrip(ranks, [8, 8])
        for bad in (-1, -2, 8, 2**32 + 1):

            def spoil(batch, bad=bad):
                for ids in batch.topk_idx:
                    ids[3], ids[5, 0] = bad, bad

            trip.load(change=spoil).run().verify()
            assert not any(out[3].get().any() for out in trip.out)
            if bad != -1:
                with pytest.raises(ep.RoutingError, match=f"got {bad},"):
                    ranks.check()
            ranks.check()


@on_ranks(2)
def ids_may_be_int32_or_int64(connect):
    with connect(small_config()) as ranks:
        for ids in ("int32", "int64"):
            trip = RoundTrip(ranks, [8, 8], traits={"ids": ids})
            trip.load("ragged").run().verify()
        with pytest.raises(TypeError, match="topk_idx must have dtype int32 or int64, got float32"):
            ranks.dispatch(trip.inputs.x, [to_gpu(np.zeros((8, 2), "float32")) for _ in ranks.here])
        trip.load().run().verify()


@on_ranks(2)
def odd_shapes(connect):
    shapes = [{"hidden": hidden} for hidden in (8, 136, 2880, 3584, 8192, 16384)]
    shapes += [{"num_experts": 896, "top_k": top_k} for top_k in (1, 11, 16, 32)]
    for shape in shapes:
        with connect(small_config(max_tokens=16, **shape)) as ranks:
            for quantize in (None, "fp8"):
                RoundTrip(ranks, [8, 8], quantize=quantize).load().run().verify()


@on_ranks(2)
def extreme_values_survive_the_cast(connect):
    def extremes(batch):
        for x in batch.x:
            x[0], x[1], x[2] = 0, 1e-38, ml_dtypes.finfo(x.dtype).max
            x[3, ::2], x[4, 5], x[5, 200] = -0.0, np.nan, -np.inf

    with connect(small_config()) as ranks:
        trip = RoundTrip(ranks, [8, 8], quantize="fp8").load("first experts", extremes).run()
        trip.verify()
        if 0 in ranks.here:
            got = fetch(trip.got[0])
            assert np.isfinite(got["scales"][:3]).all()
            assert not got["x"][0].view(np.uint8).any()


@on_ranks(3)
def every_dtype_and_reduction(connect):
    for dtype, reduction in (("float16", "partial"), ("float32", "partial"), ("bfloat16", "exact")):
        with connect(
            small_config(dtype=dtype, reduction=reduction, top_k=5, max_tokens=300)
        ) as ranks:
            for layout, quantize in zip(samples.LAYOUTS, ("fp8", None, None), strict=True):
                trip = RoundTrip(ranks, [300, 7, 130], layout=layout, quantize=quantize)
                trip.load("ragged").run().verify()


@on_ranks(3)
def every_kind_of_scales(connect):
    with connect(small_config(hidden=1168, max_tokens=9)) as ranks:
        for options in (
            {"traits": {"given": "fp8"}, "layout": "rank"},
            {"traits": {"given": "fp8"}, "scale_order": "column", "expert_alignment": 4},
            {"traits": {"given": (584, 37)}, "layout": "batched"},
            {"quantize": "fp8", "scale_format": "power_of_two", "expert_alignment": 8},
            {
                "quantize": "fp8",
                "scale_format": "ue8m0",
                "scale_order": "column",
                "layout": "batched",
            },
        ):
            RoundTrip(ranks, [9, 2, 5], **options).load("ragged").run().verify()


@on_ranks(2)
def rows_past_the_capacity_are_dropped_and_reported(connect):
    with connect(small_config()) as ranks:
        for layout in ("expert", "rank"):
            trip = RoundTrip(ranks, [40, 40], layout=layout, capacity=5).load().run()
            trip.verify()
            whole = trip.batch.reference_dispatch(ranks.config, layout=layout)[ranks.here[0]]
            with pytest.raises(ep.CapacityError, match=f"capacity={whole.num_rows[0]}$"):
                ranks.check()
            ranks.check()


@on_ranks(1, 3, 8)
def direct_results_equal_staged_ones(connect):
    with connect(small_config(num_experts=19, top_k=4, hidden=4112, max_tokens=300)) as ranks:
        tokens = [300, 0, 17, 5, 40, 1, 9, 2][: ranks.size]
        for options in (
            {"layout": "rank", "traits": {"given": "fp8"}},
            {"layout": "rank", "quantize": "fp8", "scale_format": "ue8m0"},
            {"layout": "batched", "traits": {"given": "fp8"}},
            {"layout": "expert", "expert_alignment": 8, "capacity": 1600},
        ):
            trips = [RoundTrip(ranks, tokens, direct=d, **options) for d in (False, True)]
            for trip in trips:
                graph = captured(trip.run)
                trip.load("ragged")
                graph.launch()
                trip.verify()
            for staged, direct in zip(*(trip.out for trip in trips), strict=True):
                compare.same_bits(direct.get(), staged.get())
        ranks.check()


@on_ranks(2)
def direct_and_staged_calls_mix_under_delays(connect):
    with connect(small_config()) as ranks:
        trips = [RoundTrip(ranks, [128, 9], layout="rank", direct=d) for d in (True, False, True)]
        steps = [step for trip in trips for step in (trip.run, captured(trip.run).launch)]
        order, delays = np.random.default_rng(0), np.random.default_rng(ranks.here[0])
        for index in order.integers(0, len(steps), 40):
            trip = trips[index // 2].load("ragged")
            occupy(delays.random())
            steps[index]()
            trip.verify()
        ranks.check()


@on_ranks(3)
def a_number_for_each_row_comes_home(connect):
    with connect(small_config(top_k=5, max_tokens=300)) as ranks:
        for layout in samples.LAYOUTS:
            trip = RoundTrip(ranks, [300, 0, 31], layout=layout).load("ragged").dispatch()
            values = [samples.values(trip.rng, e.topk_weights.shape, "f4") for e in trip.expected]
            out = ranks.combine_weights([*map(to_gpu, trip.mine(values))], handles(trip.got))
            expected = reference.combine_weights(ranks.config, values, handles(trip.expected))
            for ours, theirs in zip(out, trip.mine(expected), strict=True):
                compare.same_bits(ours.get(), theirs)
