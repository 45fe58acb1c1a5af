"""Runs a function in a process for each rank, relays their all-gathers, and ends them together."""

import contextlib
import multiprocessing
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any

from ..errors import Error
from .environment import changed_environment

# How long a rank gets to leave by itself. Killing an MPS client in a kernel can harm the others.
_GRACE_SECONDS = 10.0
_SECONDS_BETWEEN_SIGNALS = 0.1


class RankTraceback(Exception):
    """The cause of an exception from another process: that process's traceback."""


class Link:
    """A rank's line to the parent, and through it a Communicator.

    Attributes:
        interrupt: Called on any thread when the rank must stop. Has to end its waits for the GPU.
    """

    def __init__(self, rank: int, size: int, pipe: Connection) -> None:
        self.rank, self.size = rank, size
        self.interrupt: Callable[[], None] = lambda: None
        self._pipe = pipe

    def all_gather(self, data: bytes) -> list[bytes]:
        self._pipe.send(("gather", data))
        reply = self._pipe.recv()
        if isinstance(reply, Error):
            raise reply
        return reply


def run_ranks(
    main: Callable[[Link], Any], num_ranks: int, environment: Mapping[str, str | None]
) -> list[Any]:
    """Each rank's result, or the first exception. No process is left either way."""
    context = multiprocessing.get_context("spawn")
    # The ranks stop when this pipe closes, which it also does if the parent is killed.
    lifeline, lifeline_holder = context.Pipe(duplex=False)
    job = pickle.dumps(main)
    pipes, processes = [], []
    try:
        # A child reads some variables while it imports the main module, before any code of ours.
        with changed_environment(environment):
            for rank in range(num_ranks):
                ours, theirs = context.Pipe()
                process = context.Process(target=_rank, args=(rank, num_ranks, theirs, lifeline))
                process.start()
                theirs.close()
                pipes.append(ours)
                processes.append(process)
        # Not among the arguments: a large job would make each start wait for the one before.
        for pipe in pipes:
            with contextlib.suppress(OSError):
                pipe.send_bytes(job)
        return _serve(pipes, processes)
    finally:
        lifeline_holder.close()
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in processes:
            process.join(max(0.0, deadline - time.monotonic()))
            process.kill()
            process.join()


def _serve(pipes: list[Connection], processes: list[Any]) -> list[Any]:
    results: dict[int, Any] = {}
    gathering: dict[int, bytes] = {}
    while len(results) < len(pipes):
        for ready in wait([pipe for rank, pipe in enumerate(pipes) if rank not in results]):
            rank = pipes.index(ready)  # type: ignore[arg-type]
            try:
                kind, value = pipes[rank].recv()
            except (EOFError, OSError):
                processes[rank].join(_GRACE_SECONDS)
                code = processes[rank].exitcode
                raise Error(f"rank {rank} ended with exit code {code} and no result") from None
            if kind == "error":
                raise value[0] from RankTraceback(f"in rank {rank}\n{value[1]}")
            (gathering if kind == "gather" else results)[rank] = value

        reply: list[bytes] | Error
        if results:
            reply = Error(f"rank {min(results)} has returned, so it cannot join this collective")
        elif len(gathering) == len(pipes):
            reply = [gathering[rank] for rank in range(len(pipes))]
        else:
            continue
        for rank in gathering:
            with contextlib.suppress(OSError):  # A rank that has died is found above.
                pipes[rank].send(reply)
        gathering.clear()
    return [results[rank] for rank in range(len(pipes))]


def _rank(rank: int, size: int, pipe: Connection, lifeline: Connection) -> None:
    link, is_working = Link(rank, size, pipe), True

    def stop(*_: object) -> None:
        nonlocal is_working
        # Ctrl-C is ignored here: the parent handles it for all, and then closes the lifeline.
        if is_working and lifeline.poll():
            is_working = False
            raise SystemExit

    def watch() -> None:
        wait([lifeline])
        if is_working:
            link.interrupt()
        # A signal that comes just before a blocking call does not wake it, so one is not enough.
        while is_working:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            time.sleep(_SECONDS_BETWEEN_SIGNALS)

    signal.signal(signal.SIGINT, stop)
    threading.Thread(target=watch, daemon=True).start()
    try:
        pipe.send(("result", pickle.loads(pipe.recv_bytes())(link)))
    except BaseException as error:
        is_working = False
        with contextlib.suppress(OSError):
            pipe.send(("error", (_portable(error, rank), traceback.format_exc())))
    is_working = False
    # Peers may still be writing to this rank's memory.
    wait([lifeline])
    link.interrupt()


def _portable(error: BaseException, rank: int) -> Exception:
    if isinstance(error, Exception):
        with contextlib.suppress(Exception):
            return pickle.loads(pickle.dumps(error))
    return Error(f"rank {rank} raised {error!r}")
