"""The scope of every ordering instruction in the emitted PTX, which the simulator cannot see."""

import re

import pytest

from cupy_ep.cli.bench.cases import CASES
from cupy_ep.plan import kernels
from cupy_ep.runtime.libraries import checked, nvrtc
from tests.conftest import needs_nvrtc

from .test_builds import kernels_of

pytestmark = needs_nvrtc

ACQUIRE, RELEASE, FENCE = "ld.acquire.sys", "st.release.sys", "membar.sys"
# Between the blocks of one kernel. The last block's release then covers them all.
COUNT = "atom.acq_rel.gpu"
ORDERING = re.compile(r"\b(?:\w+\.(?:acquire|release|acq_rel|relaxed|sc)|membar)\.\w+")

SENDS, WAITS = {COUNT, RELEASE}, {ACQUIRE}
NEEDED = {
    "dispatch_announce": SENDS,
    "dispatch_send": SENDS,
    "dispatch_relay": SENDS,
    "dispatch_receive": WAITS,
    "combine_offer": SENDS,
    "combine_relay": WAITS,
    "combine_copy": SENDS,
    "combine_sum": SENDS,
    "combine_receive": WAITS,
    "weights_send": SENDS,
    "weights_receive": WAITS,
    "ship": {RELEASE},
    "collect": {ACQUIRE, RELEASE, FENCE},
}

NARROWINGS = [
    ("common/ptx.cuh", ACQUIRE, "ld.acquire.gpu"),
    ("common/ptx.cuh", ACQUIRE, "ld.relaxed.sys"),
    ("common/ptx.cuh", RELEASE, "st.release.cta"),
    ("common/ptx.cuh", RELEASE, "st.volatile"),
    ("common/ptx.cuh", COUNT, "atom.acq_rel.cta"),
    ("exchange/call.cuh", "__threadfence_system", "__threadfence"),
    ("exchange/exchange.cuh", "__threadfence_system", "__threadfence_block"),
    ("network/network.cuh", "__threadfence_system", "__threadfence"),
    ("exchange/flags.cuh", "ptx::load_acquire_system(flag)", "*(volatile const u64*)flag"),
    (
        "exchange/flags.cuh",
        "ptx::store_release_system(flag_in(buffer, source), ",
        "*flag_in(buffer, source) = (",
    ),
]


def ptx_of(kernel):
    (name, source), *headers = [(k.encode(), v.encode()) for k, v in kernel.files.items()]
    names, texts = map(list, zip(*headers, strict=True))
    program = checked(nvrtc.nvrtcCreateProgram(source, name, len(headers), texts, names))
    checked((*nvrtc.nvrtcCompileProgram(program, 2, [b"-arch=compute_90", b"-std=c++17"]), None))
    text = bytearray(checked(nvrtc.nvrtcGetPTXSize(program)))
    nvrtc.nvrtcGetPTX(program, text)
    return text.decode()


def faults():
    """A line for each kernel that lacks an instruction, or has a weaker one."""
    for case in ("decode-direct", "nodes-2x4-prefill-forward"):
        for kernel in kernels_of(CASES[case], 90):
            # Anew, since a kernel keeps the files that it has read.
            text = ptx_of(kernels.Kernel(kernel.name, kernel.constants))
            found = {name.replace("fence.sc", "membar") for name in ORDERING.findall(text)}
            weaker = found - {ACQUIRE, RELEASE, FENCE, COUNT}
            if wrong := weaker | NEEDED.get(kernel.name, set()) - found:
                yield f"{kernel.name} of {case}: {sorted(wrong)}"


def test_every_flag_is_released_and_acquired_at_system_scope():
    assert [*faults()] == []


@pytest.mark.parametrize("file, old, new", NARROWINGS)
def test_a_narrower_scope_is_caught(file, old, new, monkeypatch):
    sources = dict(kernels.read_sources())
    assert old in sources[file]
    sources[file] = sources[file].replace(old, new)
    monkeypatch.setattr(kernels, "read_sources", lambda: sources)
    assert next(faults(), None)
