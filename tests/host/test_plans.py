"""Cached plans with new arrays, memory that is the caller's, and the path that a call takes."""

import dataclasses

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from cupy_ep.runtime.libraries import cupy, nvtx
from tests import compare, samples

from .places import first_expert, settled, to_torch, tokens
from .support import (
    ClusterRanks,
    RoundTrip,
    arrays_of,
    fetch,
    handles,
    poison,
    small_config,
    to_gpu,
)


@pytest.mark.parametrize("framework", ["cupy", "torch"])
@pytest.mark.parametrize("count", [0, 8, 300])
def test_new_arrays_in_every_call(framework, count, torch):
    convert = torch.from_dlpack if framework == "torch" else lambda array: array
    config, rng, kept = small_config(max_tokens=300), np.random.default_rng(0), []
    with ClusterRanks(config, 1) as ranks:
        (buffer,) = ranks.buffers
        got = buffer.empty_dispatched(quantize="fp8")
        for _ in range(4):
            batch = samples.batch(rng, config, [count], "ragged", live=True)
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
    got.source.shape = (2, -1)
    with pytest.raises(ValueError, match=r"out\.source must have shape"):
        alone.dispatch(x, ids, out=got)
    got.source.shape = (-1,)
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


def test_a_result_may_be_given_other_bytes(alone):
    x, ids, got = to_gpu(tokens(0)), first_expert(), alone.empty_dispatched(quantize="fp8")
    for _ in range(2):
        first = alone.dispatch(x, ids, quantize="fp8", out=got).x.bytes
    got.x.bytes = cupy.zeros_like(first)
    alone.dispatch(x, ids, quantize="fp8", out=got)
    compare.same_bits(settled(got.x.bytes)[:8], first[:8].get())


def test_an_empty_input_may_have_the_address_of_an_output(ranks):
    (busy, idle), got = ranks.buffers, ranks.empty_dispatched()
    other, ids = cupy.zeros_like(got[1].x), to_gpu(np.array([[7, -1]] * 8))
    for seed, nothing in enumerate((got[1].x[:0], got[1].x[:0], got[1].x[:0], other[:0])):
        sending = busy.start_dispatch(to_gpu(tokens(seed)), ids, out=got[0])
        idle.dispatch(nothing, ids[:0], out=got[1])
        sending.wait()
        compare.same_bits(got[1].x[:8].get(), tokens(seed))
    assert not other.get().any()


def test_a_tensor_without_memory_is_refused_as_any_argument(torch):
    with ep.LocalCluster(small_config(reduction="exact"), 1) as cluster:
        (buffer,) = cluster.buffers
        x, ids, weights = to_gpu(tokens(0)), first_expert(), cupy.ones((8, 2), "float32")
        got = buffer.dispatch(x, ids)
        gate_up, down = cupy.ones((8, 32, 256), "bfloat16"), cupy.ones((8, 256, 16), "bfloat16")
        quantized = {"x": cupy.ones((8, 256), "uint8"), "topk_idx": ids, "scales": weights}
        calls = [
            (buffer.dispatch, quantized | {"topk_weights": weights, "num_tokens": got.num_rows}),
            (
                lambda **arrays: buffer.dispatch(x, ids, out=dataclasses.replace(got, **arrays)),
                arrays_of(got),
            ),
            (
                lambda handle, **rest: buffer.combine(
                    **rest, handle=ep.Handle(handle, got.handle.facts)
                ),
                {
                    "y": got.x,
                    "handle": got.handle.array,
                    "topk_weights": weights,
                    "bias": x,
                    "out": x.copy(),
                },
            ),
            (
                lambda **arrays: buffer.combine_weights(**arrays, handle=got.handle),
                {"values": got.topk_weights, "out": weights},
            ),
            (
                lambda **arrays: ep.experts.swiglu(got, **arrays),
                {"gate_up": gate_up, "down": down, "out": got.x.copy()},
            ),
            (lambda topk_idx: ep.get_dispatch_layout(topk_idx, 8, 1), {"topk_idx": ids}),
        ]
        for call, arrays in calls:
            for name, array in arrays.items():
                (freed := to_torch(torch, array)).untyped_storage().resize_(0)
                with pytest.raises(ValueError, match=f"{name} must have memory"):
                    call(**arrays | {name: freed})
        compare.same_bits(buffer.combine(got.x, got.handle).get(), tokens(0))


@pytest.mark.parametrize("sync", [False, True])
def test_with_an_allocator_all_memory_is_the_callers(sync):
    arena, used = cupy.empty(8 << 20, "uint8"), [0]

    def carve(shape, dtype):
        start, nbytes = used[0], np.prod(shape, dtype=int) * np.dtype(dtype).itemsize
        used[0] += int(nbytes + -nbytes % 16)
        return arena[start : start + nbytes].view(dtype).reshape(shape)

    with ep.LocalCluster(small_config(max_tokens=300), 1) as cluster:
        (buffer,) = cluster.buffers
        x, ids = to_gpu(tokens(0, 300)), first_expert(300)
        gate_up, down = cupy.zeros((8, 32, 256), "bfloat16"), cupy.zeros((8, 256, 16), "bfloat16")
        with cupy.cuda.using_allocator(lambda nbytes: pytest.fail(f"{nbytes} bytes of CuPy's")):
            got = buffer.dispatch(x, ids, sync=sync, allocator=carve)
            y = ep.experts.swiglu(got, gate_up, down, allocator=carve)
            out = buffer.combine(y, got.handle, bias=x, allocator=carve)
            weights = buffer.combine_weights(got.topk_weights, got.handle, allocator=carve)
            layout = ep.get_dispatch_layout(ids, 8, 1, allocator=carve)
        compare.same_bits(out.get(), tokens(0, 300))
        assert weights.get().tolist() == [[1, 0]] * 300
        assert layout.tokens_per_expert.get().tolist() == [300] + [0] * 7

        with pytest.raises(ValueError, match=r"allocator must return a contiguous bfloat16\["):
            buffer.dispatch(x, ids, allocator=lambda shape, dtype: carve(shape, "int32"))
        with pytest.raises(ValueError, match="must not overlap"):
            buffer.dispatch(x, ids, allocator=lambda *spec: used.insert(0, 0) or carve(*spec))


def test_a_handle_is_its_array_and_its_facts(alone, torch):
    got = alone.dispatch(to_gpu(tokens(0)), first_expert())
    copy = ep.Handle(to_torch(torch, got.handle.array), got.handle.facts)
    assert hash(copy.facts) == hash(alone.dispatch(to_gpu(tokens(1)), first_expert()).handle.facts)
    poison(got.handle.array)
    compare.same_bits(settled(alone.combine(got.x, copy)), tokens(0))
    compare.same_bits(alone.dispatch(to_gpu(tokens(2)), handle=copy).x[:8].get(), tokens(2))
    with pytest.raises(ValueError, match="handle must have shape"):
        alone.combine(got.x, ep.Handle(got.handle.array[:8], copy.facts))


@pytest.mark.parametrize("reduction", ["partial", "exact"])
@pytest.mark.parametrize("layout", samples.LAYOUTS)
def test_zeroed_rows_and_an_unweighted_sum(reduction, layout):
    with ClusterRanks(small_config(reduction=reduction), 2) as ranks:
        trip = RoundTrip(ranks, [9, 20], layout=layout).load("ragged")
        ranks.dispatch(*trip.inputs[:3], zero_unused=True, out=trip.got)
        out = ranks.combine(trip.y, handles(trip.got), weighted=False)
        compare.dispatches([*map(fetch, trip.got)], trip.expected, zero_unused=True)
        plain = reference.combine(ranks.config, trip.host_y, handles(trip.expected), weighted=False)
        compare.combines([own.get() for own in out], plain)


def test_a_rank_with_no_room_for_rows_still_combines(ranks):
    RoundTrip(ranks, [8, 8], layout="rank", capacity=0).load().run().verify()
    for buffer in ranks.buffers:
        with pytest.raises(ep.CapacityError):
            buffer.check()


@pytest.mark.parametrize(
    "changes, layout, direct, names",
    [
        ({}, "rank", False, "staged staged staged"),
        ({}, "rank", True, "direct staged direct"),
        ({}, "expert", True, "direct staged staged"),
        ({"on_timeout": "mask"}, "rank", True, "staged staged staged"),
        ({"ranks_per_node": 2}, "rank", True, "flat flat flat"),
        ({"ranks_per_node": 2, "forward": True}, "rank", False, "forwarded forwarded forwarded"),
    ],
)
def test_a_path_is_told_and_nothing_is_sent(changes, layout, direct, names):
    with ClusterRanks(small_config(**changes), 4) as ranks:
        trip = RoundTrip(ranks, [8] * 4, layout=layout, direct=direct).load().dispatch()
        buffer, got, inputs = ranks.buffers[0], trip.got[0], trip.inputs.of_rank(0)[:2]
        paths = [buffer.path(call, *inputs, out=got) for call in ("dispatch", "start_dispatch")]
        paths.append(buffer.path("combine", got.y if direct else trip.y[0], got.handle))
        assert [path.name for path in paths] == names.split()
        assert all(path.reason for path in paths)
        with pytest.raises(ValueError, match="call must be"):
            buffer.path("close")
        trip.combine().verify()
        ranks.check()


def test_calls_carry_nvtx_ranges(alone, monkeypatch):
    marks = []
    monkeypatch.setattr(nvtx, "RangePush", marks.append)
    monkeypatch.setattr(nvtx, "RangePop", lambda: marks.append("end"))
    got = alone.dispatch(cupy.ones((8, 256), "bfloat16"), cupy.zeros((8, 2), "int32"))
    with pytest.raises(TypeError):
        alone.combine(got.x, None)
    assert marks == ["cupy_ep.dispatch", "end", "cupy_ep.combine", "end"]
