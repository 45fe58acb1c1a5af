"""The simulator must catch each of these, with a program that the real source passes."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from cupy_ep import Config
from tests import samples
from tests.manual import snippet

from .cluster import BULK, Cluster, Combine, Dispatch
from .machine import SimulationError
from .toolchain import Edit, needs_compiler, scheduler

pytestmark = needs_compiler

SEEDS = range(40)
CONFIG = Config(9, 3, 264, 140)

# The host's parity travels in the lowest bit of the timeout.
HOST_PARITY = Edit("call.cuh", "return call & 1;", "return self.timeout_ns & 1;")
SKIPPED_SIGNAL = Edit(
    "dispatch_send.cu",
    "  if (is_last_wave) send.publish<kDirect>();",
    "  if (p.ids.rows > 0) return send.publish();\n  if (threadIdx.x == 0) p.self.state->call++;",
)
SLOT_OFF_BY_ONE = Edit(
    "route.cuh", "offset_of_slot(hop_slot_index)", "offset_of_slot(hop_slot_index + 1)"
)

FAULTS = {
    "parity from the host": HOST_PARITY,
    "no barrier before a block counts itself": Edit(
        "exchange.cuh", "its count.\n    __syncthreads();", "its count."
    ),
    "no barrier after the wait": Edit(
        "exchange.cuh", "on to the block.\n    __syncthreads();", "on to the block."
    ),
    "no barrier before the window slides": Edit(
        "tally.cuh", "slide() {\n    __syncthreads();", "slide() {"
    ),
    "flag before the data": Edit(
        "combine_sum.cu",
        "  send.publish();",
        "  if (blockIdx.x == 0 && threadIdx.x < kRanks) ptx::store_release_system(send.flag_in("
        "p.self.state->buffer_of[threadIdx.x], p.self.rank), send.flag_value());\n"
        "  send.publish();",
    ),
    "no signal from an idle rank": SKIPPED_SIGNAL,
    "no signal to an idle peer": Edit(
        "exchange.cuh",
        "if (buffer) raise_flag(buffer, self.rank, reason)",
        "if (buffer && *reinterpret_cast<int*>(mailbox_in(buffer, self.rank)))"
        "  raise_flag(buffer, self.rank)",
    ),
    "slot off by one": SLOT_OFF_BY_ONE,
    "no fence after bulk stores": Edit(
        "row_copy.cuh",
        "await_bulk_stores();\n    ptx::fence_bulk_copies();",
        "await_bulk_stores();",
    ),
    "a line dropped with the ticket in it": Edit(
        "cache.cuh", "byte + kCacheLineBytes <= kBytes", "byte < kBytes"
    ),
    "a stage reused while stores read it": Edit("row_copy.cuh", "ptx::await_bulk_reads();", ""),
}


def run_program(seed, *edits):
    """A graph with an odd number of calls, replayed between eager calls, and an idle rank."""
    rng = np.random.default_rng(seed)
    cluster = Cluster(CONFIG, 3, sms=2, tuning=BULK._replace(count_above=1000), edits=edits)

    def planned(call, number):
        for launches in call.launches:
            for launch in launches:
                launch.params.self.timeout_ns += number % 2
        return call

    def batch(tokens, kind="ragged"):
        return samples.batch(rng, CONFIG, tokens, kind)

    graph = planned(Dispatch(cluster, batch([5, 0, 3])), 0)
    for kind in ("ragged", "first experts", "ragged"):
        graph.play(batch([5, 0, 3], kind))
    eager = planned(Dispatch(cluster, batch([140, 2, 9])), 1).play(batch([140, 2, 9]))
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
        run_program(0, SKIPPED_SIGNAL)
    assert caught.match(
        r"rank 0, dispatch_receive, block \d.* waits for the flag of rank 1 in half 1"
    )
    assert set(snippet("testing.md", "text").splitlines()) <= set(str(caught.value).splitlines())
