"""The simulator must catch each of these, with a program that the real source passes."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from cupy_ep import Config
from tests import samples
from tests.manual import snippet

from .cluster import TMA, Cluster, Combine, Dispatch
from .machine import SimulationError
from .toolchain import Edit, needs_compiler, scheduler

pytestmark = needs_compiler

SEEDS = range(40)
CONFIG = samples.with_window(Config(9, 3, 264, 60), 3, 6)

# The host's parity travels in the lowest bit of the timeout.
HOST_PARITY = Edit("call.cuh", "return number & 1;", "return self.timeout_ns & 1;")
NO_CREDIT = Edit("call.cuh", "token + step.ring < tokens", "token + step.ring < tokens - 1")
SLOT_OFF_BY_ONE = Edit("link.cuh", "+ slot * kSlotBytes", "+ (slot + 1) * kSlotBytes")

FAULTS = {
    "parity from the host": HOST_PARITY,
    "a credit that never comes": NO_CREDIT,
    "a credit before the read, in a dispatch": Edit(
        "receive_tokens.cuh",
        "    // Not earlier:",
        "    consumer_.release(batch, job.is_long);\n    // Not earlier:",
    ),
    "a credit before the read, in a combine": Edit(
        "replies.cuh",
        "drain(wanted, job);\n      consumer_.release(batch, job.is_long);",
        "consumer_.release(batch, job.is_long);\n      drain(wanted, job);",
    ),
    "a credit before all warps have read": Edit(
        "consumer.cuh", "before the credits.\n    Team::sync();", "before the credits."
    ),
    "no wait for a credit": Edit("call.cuh", "token >= step.ring;", "token >= 2 * step.ring;"),
    "a flag before all warps have written": Edit(
        "batch.cuh", "Team::sync();\n    visit(first);", "visit(first);"
    ),
    "no flag for a token that goes elsewhere": Edit(
        "producer.cuh", "if (cell.tag < 0) return {};", "if (cell.tag <= 0) return {};"
    ),
    "no header from an idle rank": Edit(
        "producer.cuh", "    jobs.for_each(call,", "    if (ends.tokens_on(0)) jobs.for_each(call,"
    ),
    "rows placed before the map is there": Edit(
        "receive_tokens.cuh", "    await_map();\n    const int own =", "    const int own ="
    ),
    "no barrier after the headers": Edit(
        "consumer.cuh", "on to the team.\n    Team::sync();", "on to the team."
    ),
    "a new number before all blocks have the old": Edit(
        "call.cuh", "1) != gridDim.x - 1) return;", "1) != 0) return;"
    ),
    "slot off by one": SLOT_OFF_BY_ONE,
    "no fence after bulk stores": Edit(
        "row_copy.cuh",
        "await_bulk_stores();\n    ptx::fence_bulk_copies();",
        "await_bulk_stores();",
    ),
    "a line dropped with the metadata in it": Edit(
        "piece.cuh", "byte + kCacheLineBytes <= kBytes", "byte < kBytes"
    ),
    "a row summed before it has come": Edit(
        "piece_queue.cuh", "await_copy_groups<kDepth - 1>", "await_copy_groups<kDepth>"
    ),
    "a stage reused while stores read it": Edit("row_copy.cuh", "ptx::await_bulk_reads();", ""),
}


def run_program(seed, *edits):
    """A graph with an odd number of calls, replayed between eager calls, and an idle rank."""
    rng = np.random.default_rng(seed)
    cluster = Cluster(CONFIG, 3, sms=2, tuning=TMA._replace(ring_bytes=1 << 20), edits=edits)

    def planned(call, number):
        for launches in call.launches:
            launches[-1].params.self.timeout_ns += number % 2
        return call

    def batch(tokens, kind="ragged"):
        return samples.batch(rng, CONFIG, tokens, kind)

    graph = planned(Dispatch(cluster, batch([5, 0, 3])), 0)
    for kind in ("ragged", "first experts", "ragged"):
        graph.play(batch([5, 0, 3], kind))
    eager = planned(Dispatch(cluster, batch([60, 2, 9])), 1).play(batch([60, 2, 9]))
    planned(Combine(eager), 2).play(rng)
    cluster.run(seed)


def test_the_real_source_passes():
    for seed in SEEDS:
        run_program(seed)


def first_failure(fault, seeds):
    for seed in seeds:
        try:
            run_program(seed, FAULTS[fault])
        except SimulationError as error:
            return seed, str(error).partition("\nassert")[0]  # The rest has addresses.
    return None


def in_a_copy_of_this_process(function, *args):
    """A faulty kernel may write anywhere."""
    scheduler()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_caught_and_the_seed_repeats_it(fault):
    failure = in_a_copy_of_this_process(first_failure, fault, SEEDS)
    assert failure, "no seed caught it"
    seed, report = failure
    assert report.startswith(f"seed {seed}")
    assert in_a_copy_of_this_process(first_failure, fault, [seed]) == failure


def test_a_deadlock_says_who_waits_for_what():
    with pytest.raises(SimulationError, match="deadlock") as caught:
        run_program(0, NO_CREDIT)
    assert caught.match(r"rank 0, dispatch, block \d.* waits for the credit of slot \d on link \d")
    assert set(snippet("testing.md", "text").splitlines()) <= set(str(caught.value).splitlines())
