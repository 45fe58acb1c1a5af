"""The NVSHMEM stand-in allows a correct exchange, and punishes each broken rule."""

import numpy as np
import pytest

from .machine import Machine, SimulationError, address, garbage
from .toolchain import Edit, KernelOfTests, needs_compiler

pytestmark = needs_compiler

RANKS, ROUNDS, WORDS = 3, 4, 100
SEEDS = range(50)


RING = KernelOfTests("ring", {"kThreads": 32, "kRanks": RANKS, "kRounds": ROUNDS, "kWords": WORDS})


def wrong_words(seed, *edits):
    """For each message, which of its words the receiver saw wrong."""
    machine = Machine(RANKS, 8 + 4 * WORDS * (1 + ROUNDS), edits)
    seen = garbage((RANKS, ROUNDS, WORDS), "int32")
    for rank, heap in enumerate(machine.heaps):
        heap[:8] = 0
        flag = address(heap)
        places = {"flag": flag, "outbox": flag + 8, "inbox": flag + 8 + 4 * WORDS}
        machine.launch(rank, RING.launch(1, **places, seen=address(seen[rank]), rank=rank))
    machine.run(seed)
    sent = np.arange(seen.size).reshape(seen.shape)
    return (seen != np.roll(sent, 1, axis=0)).reshape(-1, WORDS)


def test_a_fenced_and_quieted_exchange_is_right():
    assert not any(wrong_words(seed).any() for seed in SEEDS)


def test_without_the_fence_a_signal_overtakes_pieces_of_its_put():
    edit = Edit("ring.cu", "nvshmem_fence();", "")
    messages = np.concatenate([wrong_words(seed, edit) for seed in SEEDS])
    assert messages.all(axis=1).any(), "no put came wholly late"
    assert (messages[:, 0] & ~messages[:, -1]).any(), "no put's end came before its start"


def test_without_the_quiet_a_put_reads_a_reused_source():
    edit = Edit("ring.cu", "nvshmem_quiet();", "")
    assert any(wrong_words(seed, edit).any() for seed in SEEDS)


def test_a_source_outside_symmetric_memory_is_refused():
    with pytest.raises(SimulationError, match="source is not in symmetric memory"):
        wrong_words(0, Edit("ring.cu", "p.outbox, kWords", "p.seen, kWords"))
