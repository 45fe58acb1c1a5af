"""PyTorch programs on four ranks that end without closing anything."""

import ctypes
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import cupy_ep as ep
from tests.cpu.test_start import unlink_at_exit
from tests.host.places import echo, tokens
from tests.host.support import small_config, to_gpu

from .test_launchers import run_side_by_side

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")]

RANKS, ROUNDS = 4, int(os.environ.get("CUPY_EP_TEST_EXITS", 1))


def rank_main(rank, folder, restarts):
    global kept
    # Registered before CUDA's own, these run after them. The pause gives a thread time to crash.
    libc = ctypes.CDLL(None)
    unlink_at_exit(Path(folder, str(rank)))
    getattr(libc, "__cxa_atexit")(libc.usleep, ctypes.c_void_p(200_000), None)
    import torch

    torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", None, RANKS, rank)
    for _ in range(restarts):
        ep.init().close()
    theirs = ep.deep_ep.Buffer(torch.distributed.group.WORLD, 1 << 26)
    buffer = ep.Buffer(ep.init(), small_config())
    x, ids = map(torch.from_dlpack, map(to_gpu, (tokens(rank), np.array([[7, 0]] * 8))))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = echo(buffer, x, ids)
    kept = theirs, buffer, graph, out, buffer.empty_dispatched(direct=True)
    for _ in range(100):  # Some are still enqueued at the end.
        graph.replay()
    sys.exit(10 + rank)


@pytest.mark.parametrize("number", range(ROUNDS))
@pytest.mark.parametrize("restarts", [0, 1])
def test_each_rank_keeps_its_code_and_runs_its_exit_handlers(restarts, number, tmp_path):
    witnesses = [tmp_path / str(rank) for rank in range(RANKS)]
    for witness in witnesses:
        witness.touch()
    programs = [
        f"import {__name__} as m; m.rank_main({rank}, '{tmp_path}', {restarts})"
        for rank in range(RANKS)
    ]
    codes = run_side_by_side(programs, log := tmp_path / "log")
    assert codes == [10 + rank for rank in range(RANKS)], log.read_text()
    assert not any(witness.exists() for witness in witnesses)
    assert "Warning: no check" not in log.read_text()
