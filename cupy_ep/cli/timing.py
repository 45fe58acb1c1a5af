"""Times GPU work without the host's share."""

import statistics
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from ..runtime.libraries import cupy

_WARM_UP_ROUNDS = 3
_HEAD_START_CYCLES_A_STEP = 400_000


@cache
def _head_start() -> Any:
    loop = "for (long long end = clock64() + cycles; clock64() < end;) {}"
    return cupy.RawKernel(f'extern "C" __global__ void idle(long long cycles) {{ {loop} }}', "idle")


def median_microseconds(steps: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Runs the steps in turn on the current stream, with an event between each and the next."""
    for step in [*steps] * _WARM_UP_ROUNDS:
        step()
    events = [cupy.cuda.Event() for _ in range(rounds * len(steps) + 1)]
    # The GPU idles while the host enqueues, so that it never waits for the host later.
    _head_start()((1,), (1,), (cupy.int64(_HEAD_START_CYCLES_A_STEP * len(events)),))
    events[0].record()
    for step, event in zip([*steps] * rounds, events[1:], strict=True):
        step()
        event.record()
    events[-1].synchronize()
    times = list(map(cupy.cuda.get_elapsed_time, events, events[1:]))
    return [1000 * statistics.median(times[i :: len(steps)]) for i in range(len(steps))]
