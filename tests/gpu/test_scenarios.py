import functools
import traceback

import pytest

import cupy_ep as ep
from tests.host.support import ClusterRanks, ProcessRanks

from . import node_scenarios  # noqa: F401  (registers its scenarios)
from .scenarios import SCENARIOS

pytestmark = pytest.mark.gpu

every_scenario = pytest.mark.parametrize(
    "size, scenario",
    [(size, scenario) for size, scenarios in SCENARIOS.items() for scenario in scenarios],
)


@pytest.mark.parametrize("schedule", ["lockstep", "concurrent"])
@every_scenario
def test_in_a_local_cluster(size, scenario, schedule):
    scenario(lambda config: ClusterRanks(config, size, schedule))


def run_scenarios(group):
    failures = {}
    for scenario in SCENARIOS[group.size]:
        try:
            scenario(lambda config: ProcessRanks(config, group))
            failures[scenario.__name__] = None
        except (Exception, pytest.fail.Exception):
            failures[scenario.__name__] = traceback.format_exc()
    return failures


@functools.cache
def failures_by_rank(size):
    """Processes are slow to start, so one set of them runs all the scenarios of its size."""
    return ep.spawn(run_scenarios, size)


@every_scenario
def test_in_nvshmem_processes(size, scenario):
    for rank, failures in enumerate(failures_by_rank(size)):
        assert failures[scenario.__name__] is None, f"rank {rank}: {failures[scenario.__name__]}"
