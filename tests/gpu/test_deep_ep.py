"""The programs of deep_ep_programs.py, in four processes under torch.distributed."""

import datetime
from importlib.util import find_spec

import pytest

from .test_launchers import run_side_by_side

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")]

RANKS = 4
# Processes are slow to start, so each set of them runs several programs.
PROGRAMS = [
    "normal_calls_of_any_length routing_by_rank_alone pytorch_fills_new_memory_behind_a_fast_host",
    "worst_case_rows_in_a_graph comm_and_its_stream results_read_late_on_another_stream",
    "low_latency_formats masks asynchronous_layers_share_their_memory_in_a_graph",
    "two_calls_in_flight a_gemm_in_a_graph_with_no_warm_up cupy_arrays_give_cupy_arrays",
    "rows_of_any_dtype a_group_apart_from_the_world both_interfaces_across_nodes",
    "a_dispatch_runs_beside_work_that_follows_its_event survivors_of_a_process_that_ends",
]


def rank_main(rank, store, programs):
    import torch

    from . import deep_ep_programs

    torch.cuda.set_device(rank % torch.cuda.device_count())
    patience = datetime.timedelta(seconds=120)
    torch.distributed.init_process_group("gloo", store, patience, RANKS, rank)
    for name in programs.split():
        getattr(deep_ep_programs, name)()
        print(f"{name} passed", flush=True)
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("programs", PROGRAMS)
def test_programs(programs, tmp_path):
    calls = [f"rank_main({rank}, 'file://{tmp_path}/store', {programs!r})" for rank in range(RANKS)]
    log = tmp_path / "log"
    codes = run_side_by_side([f"import {__name__} as this; this.{call}" for call in calls], log)
    assert codes == [0] * RANKS, log.read_text()
    assert log.read_text().count(" passed") == RANKS * len(programs.split())
