"""The scope of every ordering instruction in the emitted PTX, which the simulator cannot see."""

import re
from collections import Counter

import pytest

from cupy_ep.cli.bench.cases import CASES
from cupy_ep.plan import kernels
from cupy_ep.runtime.libraries import checked, nvrtc
from tests.conftest import needs_nvrtc

from .test_builds import exchange_kernels

pytestmark = needs_nvrtc

ACQUIRE, RELEASE, FENCE = "ld.acquire.sys", "st.release.sys", "membar.sys"
# Between the blocks of one kernel.
COUNT = "atom.acq_rel.gpu"
# For words that guard no data.
PEEK = "ld.relaxed.sys"
ORDERING = re.compile(r"\b(?:\w+\.(?:acquire|release|acq_rel|relaxed|sc)|membar)\.\w+")

NARROWINGS = [
    ("arch/ordering.cuh", ACQUIRE, "ld.acquire.gpu"),
    ("arch/ordering.cuh", ACQUIRE, PEEK),
    ("arch/ordering.cuh", RELEASE, "st.release.cta"),
    ("arch/ordering.cuh", RELEASE, "st.volatile"),
    ("arch/ordering.cuh", COUNT, "atom.acq_rel.cta"),
    ("protocol/losses.cuh", "__threadfence_system", "__threadfence"),
    ("protocol/producer.cuh", "__threadfence_system", "__threadfence_block"),
    ("protocol/consumer.cuh", "__threadfence_system", "__threadfence"),
    ("protocol/waits.cuh", "load_acquire_system(word)", "load_relaxed_system(word)"),
    ("protocol/consumer.cuh", "ptx::load_acquire_system(", "ptx::load_relaxed_system("),
    ("protocol/producer.cuh", "ptx::store_release_system(flag.word, ", "*flag.word = ("),
    ("protocol/producer.cuh", "ptx::store_release_system(word, ", "*word = ("),
    ("protocol/consumer.cuh", "ptx::store_release_system(credit, ", "*credit = ("),
]


def ptx_of(kernel):
    (name, source), *headers = [(k.encode(), v.encode()) for k, v in kernel.files.items()]
    names, texts = map(list, zip(*headers, strict=True))
    program = checked(nvrtc.nvrtcCreateProgram(source, name, len(headers), texts, names))
    options = [b"-arch=compute_90", b"-std=c++17", b"-default-device"]
    checked((*nvrtc.nvrtcCompileProgram(program, len(options), options), None))
    text = bytearray(checked(nvrtc.nvrtcGetPTXSize(program)))
    nvrtc.nvrtcGetPTX(program, text)
    return text.decode()


def least_counts(kernel):
    if kernel.constants["kRelays"]:
        return {ACQUIRE: 1, RELEASE: 1, FENCE: 1, COUNT: 1}
    # Waits: for headers and flags, and the two long ones, each of which looks in two places.
    # Releases: of credits, of the two long waits' notices, and of a loss.
    waits, releases = 2 + 2 * 2, 1 + 2 + 1
    # Senders wait for credits, and release headers and flags. Without them come two early looks.
    sends = kernel.constants["kSenders"] > 0
    return {ACQUIRE: waits + (1 if sends else 2), RELEASE: releases + 2 * sends, FENCE: 2, COUNT: 1}


def faults():
    """A line for each kernel that lacks an instruction, or has a weaker one."""
    for case in ("prefill", "nodes-2x4-prefill-forward"):
        kernels_in_turn = [*exchange_kernels(getattr(CASES[case], "exchange", CASES[case]), 90)]
        # The receives and the whole calls, which across nodes are the same kernels.
        for kernel in dict.fromkeys(kernels_in_turn[2:6]):
            # Anew, since a kernel keeps the files that it has read.
            text = ptx_of(kernels.Kernel(kernel.name, kernel.constants))
            found = Counter(name.replace("fence.sc", "membar") for name in ORDERING.findall(text))
            weaker = {*found} - {ACQUIRE, RELEASE, FENCE, COUNT, PEEK}
            if wrong := weaker | {*Counter(least_counts(kernel)) - found}:
                yield f"{kernel.name} of {case}: {sorted(wrong)} in {found}"


def test_every_flag_is_released_and_acquired_at_system_scope():
    assert [*faults()] == []


@pytest.mark.parametrize("file, old, new", NARROWINGS)
def test_a_narrower_scope_is_caught(file, old, new, monkeypatch):
    sources = dict(kernels.read_sources())
    assert old in sources[file]
    sources[file] = sources[file].replace(old, new)
    monkeypatch.setattr(kernels, "read_sources", lambda: sources)
    assert next(faults(), None)
