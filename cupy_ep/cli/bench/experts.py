"""Checks and times the grouped feed-forward."""

import dataclasses

import numpy as np

from ... import experts, reference
from ...cluster import LocalCluster
from ...graph import capture
from ..timing import median_microseconds
from .cases import Experts
from .tools import ROUNDS, Figure, copy_floors, random_bfloat16, require
from .workload import Workload


def measure(case: Experts) -> list[Figure]:
    exchange = case.exchange
    with LocalCluster(exchange.config, exchange.ranks) as cluster:
        got = Workload(exchange).dispatch(cluster)[0]
    counts, hidden, intermediate = got.counts.get(), exchange.hidden, case.intermediate
    gate_up = random_bfloat16((len(counts), 2 * intermediate, hidden), 1, 2 / hidden**0.5)
    down = random_bfloat16((len(counts), hidden, intermediate), 2, 2 / intermediate**0.5)
    with capture() as graph:
        y = experts.swiglu(got, gate_up, down)
    graph.launch()

    # NumPy is slow at this size, so it checks the first, a middle and the last expert.
    for e in (0, len(counts) // 2, len(counts) - 1):
        rows = e, slice(counts[e])
        alone = dataclasses.replace(
            got,
            x=got.x.bytes[rows].get(),
            scales=got.scales[rows].get(),
            counts=[counts[e]],
            offsets=[0],
        )
        wanted = reference.swiglu(alone, gate_up[e, None].get(), down[e, None].get()).astype(
            "float32"
        )
        error = np.linalg.norm(y[rows].get().astype("float32") - wanted, axis=1)
        require((error <= 2**-7 * np.linalg.norm(wanted, axis=1)).all(), f"expert {e}'s rows")

    (time,) = median_microseconds([graph.launch], ROUNDS)
    weight_bytes = int(np.count_nonzero(counts)) * (gate_up[0].nbytes + down[0].nbytes)
    return [Figure("swiglu", time, copy_floors([weight_bytes])[0], weight_bytes)]
