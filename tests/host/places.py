"""Where a program's work can be: on which framework's arrays, on which stream, in which graph."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import cupy_ep as ep
from cupy_ep.runtime.libraries import cupy
from cupy_ep.runtime.streams import as_stream
from tests import samples

from .support import occupy, to_gpu


def tokens(seed, count=8):
    return samples.values(np.random.default_rng(seed), (count, 256), "bfloat16")


def first_expert(count=8):
    return to_gpu(np.array([[0, -1]] * count).reshape(count, 2))


def echo(buffer, x, ids, **options):
    """Each token through one expert that does nothing. The dispatch's result is dropped."""
    got = buffer.dispatch(x, ids, **options)
    return buffer.combine(got.x, got.handle, **options)


def to_torch(torch, array):
    """In PyTorch's own memory, and ready on every stream."""
    shared = torch.from_dlpack(array)
    tensor = shared.clone()
    torch.cuda.synchronize()
    return tensor


def settled(array):
    """Either framework's array on the host, after all work."""
    cupy.cuda.Device().synchronize()
    return (array if isinstance(array, cupy.ndarray) else cupy.from_dlpack(array)).get()


def occupy_torch(torch, milliseconds):
    """Keeps PyTorch's current stream busy."""
    outer = cupy.cuda.get_current_stream()
    with as_stream(torch.cuda.current_stream(), cupy.cuda.runtime.getDevice()):
        occupy(milliseconds)
    outer.use()


def grab_free_memory(stream):
    """Arrays of sevens, on whatever the stream's pool has to give."""
    gc.collect()
    with stream:
        return [cupy.full(1 << size, 7, "uint8") for size in range(18, 8, -1) for _ in range(8)]


def all_sevens(arrays):
    return all((settled(array) == 7).all() for array in arrays)


def in_a_new_thread(function, *args, **options):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args, **options).result()


class Recording:
    """A context manager that captures as `capturer` does. Calling it replays."""

    CAPTURERS = ("cupy_ep", "cupy", "torch")

    def __init__(self, capturer, torch=None):
        self._context = getattr(self, f"_as_{capturer}")(torch)

    def __enter__(self):
        gc.collect()  # Collecting another library's graph or program would end a strict capture.
        self._context.__enter__()
        return self

    def __exit__(self, *exception):
        return self._context.__exit__(*exception)

    def __call__(self):
        self._replay()

    @contextlib.contextmanager
    def _as_cupy_ep(self, torch):
        with ep.capture() as graph:
            yield
        self._replay = graph.launch

    @contextlib.contextmanager
    def _as_cupy(self, torch):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
            try:
                yield
            finally:
                self._replay = stream.end_capture().launch

    @contextlib.contextmanager
    def _as_torch(self, torch):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield
        self._replay = graph.replay
