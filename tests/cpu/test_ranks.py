"""The processes behind `spawn`, without the GPU."""

import contextlib
import multiprocessing
import os
import signal
import time
from functools import partial
from multiprocessing.context import SpawnProcess

import pytest

import cupy_ep as ep
from cupy_ep.runtime.collectives import Collectives
from cupy_ep.runtime.communicators import as_communicator
from cupy_ep.runtime.processes import run_ranks

from .test_start import unlink_at_exit


def exchange_settings(link):
    return Collectives(link).gather(
        "greeting", f"{os.environ['CUPY_EP_TEST_GREETING']} {link.rank}"
    )


def raise_while_a_peer_sleeps(link):
    if link.rank == 1:
        raise KeyError("rank 1 gives up")
    time.sleep(300)


def sleep_through_the_first_signal(link):
    """As happens if it comes between Python's last look for signals and the system call."""
    own = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, own))
    link.all_gather(b"")
    raise_while_a_peer_sleeps(link)


def die(link):
    if link.rank == 1:
        os._exit(3)
    Collectives(link).gather("waiting")


def return_early(link):
    return link.rank == 0 or Collectives(link).gather("waiting")


def take_different_steps(link):
    Collectives(link).gather(["starting", "closing"][link.rank])


def test_ranks_gather_and_see_their_environment():
    results = run_ranks(exchange_settings, 2, {"CUPY_EP_TEST_GREETING": "hello"})
    assert results == [["hello 0", "hello 1"]] * 2
    assert "CUPY_EP_TEST_GREETING" not in os.environ


@pytest.mark.parametrize(
    "main, error, message",
    [
        (raise_while_a_peer_sleeps, KeyError, "rank 1 gives up"),
        (sleep_through_the_first_signal, KeyError, "rank 1 gives up"),
        (die, ep.Error, "rank 1 ended with exit code 3"),
        (return_early, ep.Error, "rank 0 has returned"),
        (take_different_steps, ep.Error, r"rank \d is \w+, but rank \d is \w+"),
    ],
)
def test_one_ranks_failure_ends_all_before_they_are_killed(main, error, message, monkeypatch):
    were_alive, kill = [], SpawnProcess.kill

    def note_and_kill(process):
        were_alive.append(process.is_alive())
        kill(process)

    monkeypatch.setattr(SpawnProcess, "kill", note_and_kill)
    with pytest.raises(error, match=message):
        run_ranks(main, 2, {})
    assert were_alive == [False, False]
    assert multiprocessing.active_children() == []


def test_torchrun_without_a_process_group_says_what_to_call(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ep.Error, match="init_process_group"):
        as_communicator(None)


def leave_a_handler(folder, does_fail, link):
    unlink_at_exit(folder / str(link.rank))
    link.all_gather(b"")
    return raise_while_a_peer_sleeps(link) if does_fail else signal.getsignal(signal.SIGUSR1)


def test_ranks_run_their_exit_handlers_and_keep_their_signals(tmp_path):
    witnesses = [tmp_path / "0", tmp_path / "1"]
    for does_fail in (False, True):
        for witness in witnesses:
            witness.touch()
        with pytest.raises(KeyError) if does_fail else contextlib.nullcontext():
            handlers = run_ranks(partial(leave_a_handler, tmp_path, does_fail), 2, {})
            assert handlers == [signal.SIG_DFL] * 2
        assert not any(witness.exists() for witness in witnesses)
