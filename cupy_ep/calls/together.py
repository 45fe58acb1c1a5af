"""All ranks' calls in a LocalCluster, which the executor takes as one."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

from ..plan.builds import JUNCTION
from ..runtime.footprints import Footprint
from ..runtime.streams import forked
from ..runtime.submission import Submission
from ..runtime.timeline import Allocations
from .call import Call


class CallsTogether:
    """With `side_streams`, one for each call but the first, they run side by side."""

    def __init__(self, calls: Sequence[Call], side_streams: Sequence[Any]) -> None:
        if len({len(call.program.plan.sends) for call in calls}) > 1:
            raise ValueError("out must be direct on all ranks or on none, got a mix")
        if len({len(call.program.plan.receives) for call in calls}) > 1:
            raise ValueError("y must be a direct result's on all ranks or on none, got a mix")
        self._calls, self._side_streams = calls, side_streams

    def prepare(self, work: Submission) -> Footprint:
        for call in self._calls:
            call.prepare(work)
        if any(call.writes_early for call in self._calls):
            for one, other in combinations(self._calls, 2):
                if one.footprint.races_with(other.footprint):
                    one.keep_clear_of(other.footprint)
                    other.keep_clear_of(one.footprint)
        return self.footprint

    @property
    def footprint(self) -> Footprint:
        footprint = Footprint()
        for call in self._calls:
            footprint.add(call.footprint)
        return footprint

    def sequel(self, work: Submission) -> "CallsTogether | None":
        sequels = [sequel for call in self._calls if (sequel := call.sequel(work))]
        return CallsTogether(sequels, self._side_streams) if sequels else None

    def launches(self, work: Submission, part: int) -> list[Callable[[int, int], None]]:
        """Always both parts. Every rank finishes a phase before any starts the next."""
        by_call = [(call.launches(work, part), call.program.phases) for call in self._calls]
        by_rank = [[launches[phase] for phase in phases] for launches, phases in by_call]
        phases = [*zip(*by_rank, strict=True)]
        if self._side_streams:
            return [lambda stream, start: self._launch_side_by_side(work, phases)]
        return [launch for phase in phases for launches in phase for launch in launches]

    def _launch_side_by_side(self, work: Submission, phases: Any) -> None:
        # Launched early, a few blocks would crowd onto the first SMs to come free.
        fills_gpu = self._calls[0].endpoint.config.num_sms is None
        if work.capture:
            work.gpu.launch(JUNCTION.launch(1, unused=0), work.stream)
        # Joined after each phase, since CUDA may run a graph's branches one after another, and a
        # receive that came before another rank's send would then wait in vain.
        for phase in phases:
            with forked(work.stream, self._side_streams) as streams:
                for stream, launches in zip(streams, phase, strict=True):
                    for number, launch in enumerate(launches):
                        launch(stream.ptr, 0, number > 0 or fills_gpu)
        if work.capture:
            work.gpu.launch(JUNCTION.launch(1, unused=0), work.stream)

    def held(self, work: Submission) -> tuple[Any, Allocations]:
        held, by_call = zip(*(call.held(work) for call in self._calls), strict=True)
        return held, Allocations(one for sizes in by_call for one in sizes.items())

    def finish(self, work: Submission) -> list[Any]:
        return [call.finish(work) for call in self._calls]
