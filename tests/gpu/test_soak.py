"""100,000 steps on 8 NVSHMEM processes, with every result checked on the GPU: see soak.cu."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep.runtime.libraries import cupy
from tests.samples import with_window

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu]

STEPS, WARM_UP_STEPS = 100_000, 2000
SHAPE = {"EXPERTS": 24, "TOP_K": 4, "HIDDEN": 128, "MAX_TOKENS": 272}
# Each one's window, which some of its steps go round several times, and its options.
BUFFERS = {
    "one node": (48, {}),
    "flat": (4, {"ranks_per_node": 2, "reduction": "exact", "on_timeout": "mask"}),
    "forwarded": (6, {"ranks_per_node": 4, "forward": True}),
}
# The buffer, the tokens, the number of combines, and the dispatch's format.
KINDS = [
    ("one node", 16, 1, {"capacity": 512, "quantize": "fp8", "scale_format": "power_of_two"}),
    ("one node", 272, 2, {"layout": "rank"}),
    ("one node", 32, 1, {"layout": "rank", "capacity": 256, "direct": True}),
    ("flat", 8, 2, {"capacity": 256}),
    ("forwarded", 16, 1, {"capacity": 512, "expert_alignment": 4}),
    ("forwarded", 4, 2, {"layout": "rank", "capacity": 32}),
]


class Step:
    """New tokens, a dispatch, the experts, and one or two combines."""

    def __init__(self, module, tally, rank, buffer, tokens, combines, options):
        self._module, self._tally, self._rank = module, tally, np.int32(rank)
        self._buffer, self._combines = buffer, combines
        self._got = got = buffer.empty_dispatched(**options)
        self._options = {name: value for name, value in options.items() if name != "direct"}
        self._x, self._out = (cupy.empty((tokens, SHAPE["HIDDEN"]), "bfloat16") for _ in range(2))
        self._ids, self._live = (
            cupy.empty((tokens, SHAPE["TOP_K"]), "int32"),
            cupy.empty(1, "int32"),
        )
        self._y = cupy.empty(got.x.shape, "bfloat16") if got.y is None else got.y

    def _launch(self, name, rows, *arguments):
        arguments = [
            np.uint64(0) if one is None else getattr(one, "bytes", one) for one in arguments
        ]
        threads = SHAPE["HIDDEN"] if rows else 1
        self._module.get_function(name)((rows or 1,), (threads,), (self._tally, *arguments))

    def __call__(self):
        buffer, got, tokens = self._buffer, self._got, len(self._x)
        self._launch("begin_step", 0, self._live, self._rank, np.int32(tokens))
        self._launch("make_tokens", tokens, self._x, self._ids, self._rank)
        buffer.dispatch(self._x, self._ids, num_tokens=self._live, out=got, **self._options)
        rows = got.x, got.scales, got.source, got.offsets, got.topk_idx, got.topk_weights
        first_expert = np.int32(buffer.local_experts.start)
        self._launch("run_experts", len(got.x), *rows, self._y, first_expert)
        for _ in range(self._combines):
            buffer.combine(self._y, got.handle, out=self._out)
            self._launch("check_sums", tokens, self._out, self._rank)


def memory_in_use():
    """In MiB: on the GPU, in CuPy's pool, and on the host."""
    free, total = cupy.cuda.runtime.memGetInfo()
    host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return np.array([total - free, cupy.get_default_memory_pool().total_bytes(), host]) / 2**20


def soak(group):
    code = Path(__file__).with_name("soak.cu").read_text()
    module = cupy.RawModule(code=code, options=tuple(f"-D{k}={v}" for k, v in SHAPE.items()))
    module.compile()
    tally = cupy.zeros(4, "uint64")
    buffers = {
        name: ep.Buffer(group, with_window(ep.Config(*SHAPE.values(), **options), 8, window))
        for name, (window, options) in BUFFERS.items()
    }
    steps = [Step(module, tally, group.rank, buffers[name], *rest) for name, *rest in KINDS]
    graphs = []
    for step in steps:
        with ep.capture() as graph:
            step()
        graphs.append(graph.launch)

    # All ranks take the same kinds of step. Each decides for itself whether to replay.
    kinds = np.random.default_rng(0).integers(0, len(KINDS), WARM_UP_STEPS + STEPS)
    are_eager = np.random.default_rng(group.rank).random(len(kinds)) < 0.1
    marks = []
    for part in np.split(np.arange(len(kinds)), [WARM_UP_STEPS]):
        for number in part:
            (steps if are_eager[number] else graphs)[kinds[number]]()
        for buffer in buffers.values():
            buffer.check()
            assert buffer.masked_ranks == []
        buffers["flat"].reset()  # As a barrier: the GPU's memory is all ranks'.
        marks.append((memory_in_use(), time.monotonic()))
        buffers["flat"].reset()
    counts = tally.get().tolist()

    # The checks can fail.
    steps[0]._launch("check_sums", 1, steps[0]._out, np.int32(0))
    assert tally.get()[3] == counts[3] + SHAPE["HIDDEN"]
    tokens = sum(KINDS[kind][1] * KINDS[kind][2] for kind in kinds)
    return counts, tokens, *(after - before for before, after in zip(*marks, strict=True))


def test_a_soak_finds_no_mismatch_and_no_growth():
    for (steps, rows, tokens, mismatches), all_tokens, growth, seconds in ep.spawn(soak, 8):
        print(f"{steps} steps, {rows} rows, {tokens} sums, {seconds:.0f} s, growth {growth} MiB")
        assert (steps, tokens, mismatches) == (WARM_UP_STEPS + STEPS, all_tokens, 0)
        assert rows > steps
        assert (growth <= [0, 0, 4]).all()
