import functools
import traceback

import pytest

import cupy_ep as ep
from tests.host.support import ClusterRanks, ProcessRanks

from . import node_scenarios  # noqa: F401  (registers its scenarios)
from .scenarios import SCENARIOS

pytestmark = pytest.mark.gpu

# Processes are slow to start, so one set of them runs several scenarios.
_SCENARIOS_A_SPAWN = 5
BATCHES = [
    (size, tuple(scenarios[first : first + _SCENARIOS_A_SPAWN]))
    for size, scenarios in SCENARIOS.items()
    for first in range(0, len(scenarios), _SCENARIOS_A_SPAWN)
]


@pytest.mark.parametrize("schedule", ["lockstep", "concurrent"])
@pytest.mark.parametrize(
    "size, scenario", [(size, one) for size, batch in BATCHES for one in batch]
)
def test_in_a_local_cluster(size, scenario, schedule):
    scenario(lambda config: ClusterRanks(config, size, schedule))


def run_scenarios(group, number):
    failures = {}
    for scenario in BATCHES[number][1]:
        try:
            scenario(lambda config: ProcessRanks(config, group))
            failures[scenario.__name__] = None
        except (Exception, pytest.fail.Exception):
            failures[scenario.__name__] = traceback.format_exc()
    return failures


@functools.cache
def failures_by_rank(number):
    return ep.spawn(run_scenarios, BATCHES[number][0], number)


@pytest.mark.parametrize(
    "number, name",
    [
        pytest.param(
            number,
            one.__name__,
            marks=pytest.mark.xdist_group(f"batch-{number}"),
            id=f"{size}-{one.__name__}",
        )
        for number, (size, batch) in enumerate(BATCHES)
        for one in batch
    ],
)
def test_in_nvshmem_processes(number, name):
    for rank, failures in enumerate(failures_by_rank(number)):
        assert failures[name] is None, f"rank {rank}: {failures[name]}"
