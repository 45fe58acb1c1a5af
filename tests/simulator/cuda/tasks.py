"""All enqueued work, as tasks that run as late and as far out of order as CUDA would allow.

Nothing runs until the host waits, and then first what the host waits for. So a read that does not
follow its write comes before it.
"""

import random
import threading
import time

import numpy as np

from ..machine import Scheduler, SimulationError, kernel_operation

DEVICES = 2
_MOST_KERNELS = 32  # That run at the same time.

gpus = None  # The present Gpus.


class CudaError(RuntimeError):
    pass


class Task:
    """`work` is a function, a Kernel, seconds to stay busy, or None."""

    def __init__(self, work, after, keeps=None):
        self.work, self.after, self.keeps = work, [*after], keeps
        self.is_done = False
        self.slot = self.ends_at = None

    def is_ready(self):
        self.after = [task for task in self.after if not task.is_done]
        return not self.after


class Kernel(tuple):
    """The arguments of `kernel_operation`, without the first."""


class Gpus:
    def __init__(self, seed):
        self.lock, self.thread = threading.RLock(), threading.local()
        self.streams, self.captures = [], []
        self.urgent = []  # Tasks of no stream, which run as soon as they are ready.
        self._random, self._pending = random.Random(seed), []
        self._scheduler = Scheduler(seed, np.zeros((_MOST_KERNELS, 2), np.uint64))
        self._slots = list(range(_MOST_KERNELS))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._scheduler.__exit__()

    def submit(self, task):
        with self.lock:
            self._pending.append(task)

    def pending(self):
        return [*self._pending]

    def wait(self, tasks):
        tasks = [*tasks]
        while not all(task.is_done for task in tasks):
            if not self._advance(tasks):
                time.sleep(1e-3)

    def poll(self, tasks):
        """Whether they are done. Now and then the GPUs have got a little further."""
        if self._random.random() < 0.1:
            self._advance([])
        return all(task.is_done for task in tasks)

    def _advance(self, awaited):
        """Runs a task. False if all that are ready wait for a flag or for the clock."""
        with self.lock:
            ready = [task for task in self._pending if task.is_ready()]
            self._random.shuffle(ready)
            if len(ready) > 1:
                needed = with_ancestors(awaited)
                ready.sort(key=lambda task: (isinstance(task.work, float), task not in needed))
            self._scheduler.set_clock(time.monotonic_ns())
            for task in [task for task in self.urgent if task.is_ready()]:
                self.urgent.remove(task)
                task.work()
            for task in ready:
                if self._has_run(task):
                    self._pending.remove(task)
                    task.is_done, task.work, task.keeps = True, None, None
                    return True
        return False

    def _has_run(self, task):
        if isinstance(task.work, Kernel):
            operations = []
            if task.slot is None:
                task.slot = self._slots.pop()
                operations.append(kernel_operation(task.slot, *task.work))
            if failure := self._scheduler.run(operations, must_end=False):
                raise SimulationError(failure)
            if self._scheduler.is_busy(task.slot):
                return False
            self._slots.append(task.slot)
        elif isinstance(task.work, float):
            task.ends_at = task.ends_at or time.monotonic() + task.work
            return time.monotonic() >= task.ends_at
        elif task.work is not None:
            with np.errstate(all="ignore"):
                task.work()
        return True


def with_ancestors(tasks):
    found, new = set(), [*tasks]
    while new:
        if (task := new.pop()) not in found:
            found.add(task)
            new += task.after
    return found
