"""Launches that run side by side inside one call."""

import weakref
from collections.abc import Sequence
from typing import Any

from ..plan.kernels import Overlap
from .devices import BoundLaunch, Gpu, Launcher
from .libraries import cupy
from .streams import forked, stream_at

_side_streams: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()


def overlap_launcher(gpu: Gpu, overlap: Overlap, names: Sequence[str]) -> Launcher:
    """As `gpu.launcher`. The caller's stream goes on when both runs have ended."""
    if overlap.owner not in _side_streams:
        _side_streams[overlap.owner] = cupy.cuda.Stream(non_blocking=True)
    side = _side_streams[overlap.owner]
    runs = [
        [gpu.launcher(launch, names) for launch in run] for run in (overlap.aside, overlap.main)
    ]

    def bound_to(addresses: Sequence[int]) -> BoundLaunch:
        aside, main = [[bind(addresses) for bind in run] for run in runs]

        def launch_on(stream: int, start: int, early: bool = True) -> None:
            with forked(stream_at(stream, gpu.index), [side]):
                # Launched early, a kernel could take the SMs that are meant for the other run.
                for launch in aside:
                    launch(side.ptr, start, False)
                for launch in main:
                    launch(stream, start, False)

        return launch_on

    return bound_to
