"""What the measurements share: random data made on the GPU, and the memory-copy floor."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from ...errors import Error
from ...graph import capture
from ...plan.sizes import VECTOR_BYTES, ceil_div
from ...runtime.libraries import cupy
from ..timing import median_microseconds

ROUNDS = 50
# Where a graph's own launch weighs much, the work is also timed as one step of many.
REPEATS = {"alone": 1, "in a row": 20}
_COPY_THREADS = 512
_FLUSH_BYTES = 256 << 20


class Figure(NamedTuple):
    """One line of the report. Times are in microseconds."""

    step: str
    time_us: float
    floor_us: float
    memory_bytes: int  # The fewest that the step can read and write.
    baseline_us: float | None = None
    link_bytes: int | None = None

    @staticmethod
    def heading() -> tuple[str, tuple[str, ...]]:
        legend = (
            "Median microseconds for all ranks together, in loopback on this GPU.\n"
            "Floor: a memory copy of the fewest bytes. Link: what would pass between GPUs."
        )
        return legend, ("time", "floor", "plain CuPy", "link MB")

    def cells(self) -> list[str]:
        megabytes = None if self.link_bytes is None else self.link_bytes / 1e6
        numbers = self.time_us, self.floor_us, self.baseline_us, megabytes
        return ["-" if number is None else f"{number:.1f}" for number in numbers]


@cache
def _uniform_bfloat16() -> Any:
    code = """
        unsigned long long h = (i + 1) * 0x9e3779b97f4a7c15ull + seed * 0xd1342543de82ef95ull;
        h = (h ^ h >> 32) * 0xd6e8feb86659fd93ull;
        bits = __float_as_uint(int(h >> 32) * (limit / 2147483648.0f)) >> 16;
    """
    return cupy.ElementwiseKernel("uint64 seed, float32 limit", "uint16 bits", code, "uniform")


def fill_randomly(array: Any, seed: int, limit: float = 1.0) -> Any:
    """With bfloat16, uniform within ±limit. cupy.random would need cuRAND installed."""
    _uniform_bfloat16()(seed, limit, array.view("uint16"))
    return array


def random_bfloat16(shape: tuple[int, ...], seed: int, limit: float = 1.0) -> Any:
    return fill_randomly(cupy.empty(shape, "bfloat16"), seed, limit)


def random_fp8(shape: tuple[int, ...], seed: int) -> Any:
    """The bytes of e4m3, uniform within ±448."""
    code = "code = bits >> 8 & 0x80 | max(((bits & 0x7fff) >> 4) - (120 << 3), 0)"
    narrow = cupy.ElementwiseKernel("uint16 bits", "uint8 code", code, "narrow")
    return narrow(random_bfloat16(shape, seed, 448).view("uint16"))


def l2_flusher() -> Callable[[], None]:
    """Each call of it reads so much that nothing else is left in the L2 cache."""
    code = """extern "C" __global__ void read_through(uint4* data) {
        if (data[(long long)blockIdx.x * blockDim.x + threadIdx.x].x) data->y = 1;
    }"""
    (kernel := cupy.RawKernel(code, "read_through")).compile()
    blocks = _FLUSH_BYTES // VECTOR_BYTES // _COPY_THREADS
    return partial(kernel, (blocks,), (_COPY_THREADS,), (cupy.zeros(_FLUSH_BYTES, "uint8"),))


@cache
def _copy() -> Any:
    # CUDA's own copy is as fast for round sizes only.
    code = """extern "C" __global__ void copy(const uint4* from, uint4* to, long long size) {
        const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
        if (i < size) to[i] = from[i];
    }"""
    return cupy.RawKernel(code, "copy")


def copy_floors(memory_bytes: Sequence[int], repeats: int = 1) -> list[float]:
    """The times of plain copies that read and write so many bytes, measured as the steps are."""
    graphs, arrays = [], []
    _copy().compile()
    for nbytes in memory_bytes:
        vectors = nbytes // (2 * VECTOR_BYTES)
        arrays.append([random_bfloat16((vectors, VECTOR_BYTES // 2), seed) for seed in (0, 1)])
        grid = (ceil_div(vectors, _COPY_THREADS),), (_COPY_THREADS,)
        with capture() as graph:
            for _ in range(repeats):
                _copy()(*grid, (*arrays[-1], cupy.int64(vectors)))
        graphs.append(graph)
    return median_microseconds([graph.launch for graph in graphs], ROUNDS)


def require(condition: Any, what: str) -> None:
    if not condition:
        raise Error(f"wrong result, so no figure: {what}")
