"""Arrays from anywhere: strided, misaligned, behind a protocol, or another framework's."""

import os

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from cupy_ep.runtime.libraries import cupy
from tests import compare, samples

from .support import fetch, small_config, to_gpu


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array):
        self._array, self.dtype = array, array.dtype
        self.__cuda_array_interface__ = array.__cuda_array_interface__


def strided(array):
    return to_gpu(np.repeat(array, 2, axis=1))[:, ::2]


def reversed_rows(array):
    return to_gpu(array[::-1].copy())[::-1]


def misaligned(array):
    return to_gpu(np.concatenate([array.ravel()[:1], array.ravel()]))[1:].reshape(array.shape)


@pytest.fixture
def batch():
    return samples.batch(np.random.default_rng(0), small_config(), [8], "ragged")


@pytest.mark.parametrize("protocol", [lambda array: array, OnlyDlpack, OnlyInterface])
@pytest.mark.parametrize("upload", [to_gpu, strided, reversed_rows, misaligned])
def test_any_strides_through_any_protocol(alone, batch, protocol, upload):
    inputs = [protocol(upload(array)) for array in batch.of_rank(0)[:3]]
    with ep.capture() as graph:
        replayed = alone.dispatch(*inputs)
    graph.launch()
    for got in (replayed, alone.dispatch(*inputs)):
        compare.dispatches([fetch(got)], batch.reference_dispatch(alone.config))


def from_numpy(torch, array):
    if array.dtype == "bfloat16":
        return torch.from_numpy(array.view("int16")).cuda().view(torch.bfloat16)
    return torch.from_numpy(array).cuda()


@pytest.mark.gpu
def test_fp8_goes_to_pytorch_and_back_without_a_copy(alone, batch, torch):
    x, ids, weights = (from_numpy(torch, array) for array in batch.of_rank(0)[:3])
    got = alone.dispatch(x.requires_grad_(), ids, weights, quantize="fp8", layout="rank", sync=True)
    fp8 = torch.from_dlpack(got.x)
    assert (fp8.dtype, fp8.data_ptr()) == (torch.float8_e4m3fn, got.x.bytes.data.ptr)
    (expected,) = batch.reference_dispatch(
        alone.config, quantize="fp8", layout="rank", capacity=len(fp8)
    )
    np.testing.assert_array_equal(fp8.float().cpu(), expected.x.astype("float32"))

    again = alone.dispatch(
        fp8, got.topk_idx, scales=torch.from_dlpack(got.scales), layout="rank", sync=True
    )
    assert isinstance(again.x, ep.Fp8Array)
    compare.same_bits(fetch(again)["x"], expected.x)


@pytest.mark.gpu
def test_a_pytorch_graph_needs_no_warm_up(batch, torch):
    config, rng = small_config(max_tokens=78), np.random.default_rng(1)
    inputs = [from_numpy(torch, array) for array in batch.of_rank(0)[:3]]
    out, graph = torch.empty_like(inputs[0]), torch.cuda.CUDAGraph()
    with ep.LocalCluster(config, 1) as cluster:
        (buffer,) = cluster.buffers
        with torch.cuda.graph(graph):
            got = buffer.dispatch(*inputs)
            y = torch.from_dlpack(got.x) * 2
            assert buffer.combine(y, got.handle, out=out) is out
        del got, y
        for _ in range(3):
            batch = samples.batch(rng, config, [8], "ragged")
            for tensor, array in zip(inputs, batch.of_rank(0), strict=False):
                tensor.copy_(from_numpy(torch, array))
            graph.replay()
            (expected,) = batch.reference_dispatch(config)
            wanted = reference.combine(config, [expected.x + expected.x], [expected.handle])
            compare.combines([out.view(torch.int16).cpu().numpy().view("bfloat16")], wanted)


@pytest.mark.gpu
def test_work_goes_on_pytorchs_current_stream(alone, batch, torch):
    x, ids, weights = (from_numpy(torch, array) for array in batch.of_rank(0)[:3])
    got = alone.dispatch(torch.zeros_like(x), ids, weights)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        alone.dispatch(late.copy_(x), ids, weights, out=got)
    alone.check()
    compare.dispatches([fetch(got)], batch.reference_dispatch(alone.config))


@pytest.mark.gpu
def test_a_consumer_follows_the_stream_that_the_call_ran_on(alone, batch, torch):
    x, ids, weights = (from_numpy(torch, array) for array in batch.of_rank(0)[:3])
    got = alone.dispatch(x, ids, weights)
    torch.from_dlpack(got.counts).zero_().clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        alone.dispatch(x, ids, weights, out=got)
    with torch.cuda.stream(torch.cuda.Stream()):
        counts = torch.from_dlpack(got.counts[:]).cpu().numpy()
    np.testing.assert_array_equal(counts, batch.reference_dispatch(alone.config)[0].counts)


@pytest.mark.gpu
@pytest.mark.parametrize("capturer", ["cupy_ep", "torch"])
def test_a_capture_survives_bfloat16_and_fp8_there_and_back(alone, batch, torch, capturer):
    x, ids = (from_numpy(torch, array) for array in batch.of_rank(0)[:2])
    own, torchs = torch.zeros_like(x), torch.cuda.CUDAGraph()
    with ep.capture() if capturer == "cupy_ep" else torch.cuda.graph(torchs) as graph:
        got = alone.dispatch(own, ids, quantize="fp8", layout="rank", capacity=8)
        fp8, scales = torch.from_dlpack(got.x), torch.from_dlpack(got.scales)
        again = alone.dispatch(fp8, torch.from_dlpack(got.topk_idx), scales=scales, layout="rank")
        out = alone.combine(own, got.handle)
        tensor = torch.from_dlpack(out)
    assert (fp8.dtype, fp8.data_ptr()) == (torch.float8_e4m3fn, got.x.bytes.data.ptr)
    assert (tensor.dtype, tensor.data_ptr()) == (torch.bfloat16, out.data.ptr)
    own.copy_(x)
    torchs.replay() if capturer == "torch" else graph.launch()
    (expected,) = batch.reference_dispatch(alone.config, quantize="fp8", layout="rank")
    rows = int(expected.num_rows[0])
    compare.same_bits(fetch(again)["x"][:rows], expected.x[:rows])


@pytest.mark.gpu
def test_numba_arrays_go_in_and_out_without_a_copy():
    cuda = pytest.importorskip("numba.cuda")
    config = small_config(dtype="float16")
    batch, stream = samples.batch(np.random.default_rng(0), config, [8]), cuda.stream()
    inputs = [cuda.to_device(array, stream) for array in batch.of_rank(0)[:3]]
    out = cuda.device_array((8, config.hidden), "float16", stream=stream)
    with ep.LocalCluster(config, 1) as cluster:
        got = cluster.buffers[0].dispatch(*inputs)
        y = cuda.as_cuda_array(got.x)
        assert y.__cuda_array_interface__["data"][0] == got.x.data.ptr
        assert cluster.buffers[0].combine(y, got.handle, out=out) is out
    (expected,) = batch.reference_dispatch(config)
    compare.combines(
        [out.copy_to_host()], reference.combine(config, [expected.x], [expected.handle])
    )


@pytest.fixture
def jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax")


@pytest.mark.gpu
@pytest.mark.starts_jax
def test_fp8_and_bfloat16_go_to_jax_and_back_without_a_copy(alone, batch, jax):
    inputs = [jax.numpy.asarray(array) for array in batch.of_rank(0)[:3]]
    got = alone.dispatch(*inputs, quantize="fp8", layout="rank", sync=True)
    fp8, scales, ids = map(jax.dlpack.from_dlpack, (got.x, got.scales, got.topk_idx))
    assert (fp8.dtype, fp8.unsafe_buffer_pointer()) == ("float8_e4m3fn", got.x.bytes.data.ptr)
    again = alone.dispatch(fp8, ids, scales=scales, layout="rank", sync=True)
    compare.same_bits(fetch(again)["x"], np.asarray(fp8))

    out = alone.combine(fp8.astype("bfloat16"), got.handle)
    array = jax.dlpack.from_dlpack(out)
    assert (array.dtype, array.unsafe_buffer_pointer()) == ("bfloat16", out.data.ptr)
    assert np.asarray(array).any()


@pytest.mark.gpu
@pytest.mark.starts_jax
def test_jax_arrays_eagerly_and_in_a_capture(alone, batch, jax):
    inputs = jax.block_until_ready([jax.numpy.asarray(array) for array in batch.of_rank(0)[:3]])
    eager = alone.dispatch(*inputs)
    with ep.capture() as graph:
        replayed = alone.dispatch(*inputs)
    graph.launch()
    for got in (eager, replayed):
        compare.dispatches([fetch(got)], batch.reference_dispatch(alone.config))


def test_fp8_array_takes_only_cupy_bytes():
    with pytest.raises(TypeError, match="CuPy uint8"):
        ep.Fp8Array(cupy.empty(4, "float32"))
