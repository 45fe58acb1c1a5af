"""Checks and times get_dispatch_layout."""

import numpy as np

from ... import reference
from ...graph import capture
from ...layout import get_dispatch_layout
from ...runtime.libraries import cupy
from ..timing import median_microseconds
from .cases import Layout
from .tools import REPEATS, ROUNDS, Figure, copy_floors, require


def measure(case: Layout) -> list[Figure]:
    exchange = case.exchange
    ids = exchange.routing(0)
    on_gpu = cupy.asarray(ids)
    expected = reference.get_dispatch_layout(ids, exchange.experts, exchange.ranks)
    nbytes = ids.nbytes + sum(array.nbytes for array in vars(expected).values())

    figures = []
    for step, calls in REPEATS.items():
        with capture() as graph:
            for _ in range(calls):
                got = get_dispatch_layout(on_gpu, exchange.experts, exchange.ranks)
        graph.launch()
        for field, wanted in vars(expected).items():
            require(np.array_equal(getattr(got, field).get(), wanted), field)
        (time,) = median_microseconds([graph.launch], ROUNDS)
        (floor,) = copy_floors([nbytes], calls)
        figures.append(Figure(step, time / calls, floor / calls, nbytes))
    return figures
