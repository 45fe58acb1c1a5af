"""The same programs under AddressSanitizer and UBSan, which need a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cupy_ep import Config
from tests import samples

from .cluster import Cluster, Dispatch
from .test_planted_faults import SLOT_OFF_BY_ONE
from .toolchain import COMPILER, SANITIZE, Edit, needs_compiler

pytestmark = needs_compiler

# Each with what must be said: by the sanitizer, or by the scheduler if nothing is mapped there.
FAULTS = {
    "slot off by one": (SLOT_OFF_BY_ONE, "heap-buffer-overflow"),
    "one bin too many": (
        Edit(
            "tally.cuh",
            "(kBins, [&](int bin) { restart(bin, 0)",
            "(kBins + 1, [&](int bin) { restart(bin, 0)",
        ),
        "out of bounds for type",
    ),
}


def run_sanitized(*arguments):
    def library(name):
        found = subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
        if not Path(found).is_absolute():
            pytest.skip(f"the C++ compiler has no {name}")
        return found

    settings = {
        SANITIZE: "1",
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | settings,
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def test_programs_touch_only_their_own_memory():
    chosen = "replays and (uneven-window or exact-window-4 or forwarded-window)"
    chosen += " or a_lost_peer or unfilled or nonsense"
    result = run_sanitized("-m", "pytest", "-qs", "tests/simulator", "-k", chosen)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("fault", FAULTS)
def test_an_index_past_an_array_fails(fault):
    result = run_sanitized("-c", f"import {__name__} as this; this.fill_every_slot({fault!r})")
    assert result.returncode != 0
    assert FAULTS[fault][1] in result.stdout


def fill_every_slot(fault):
    config, rng = Config(2, 2, 64, 4), np.random.default_rng(0)
    cluster = Cluster(config, 2, edits=[FAULTS[fault][0]])
    batch = samples.batch(rng, config, [4, 4])
    for seed in range(40):
        Dispatch(cluster, batch).play(batch)
        cluster.machine.run(seed)
