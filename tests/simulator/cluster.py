"""Programs of dispatches and combines on the machine, from the product's own plans.

A call is planned once and can be played many times, with frozen arguments and new data, as a graph
would be. Each play adds a comparison with the reference, which `Cluster.run` makes at the end.
"""

import ctypes

import numpy as np

from cupy_ep import reference
from cupy_ep.config import geometry_of
from cupy_ep.plan import calls, exchange, status
from cupy_ep.plan.builds import Builds
from cupy_ep.plan.direct import DirectLayout, DirectMemory, address_table
from cupy_ep.plan.formats import Options, result_arrays
from cupy_ep.plan.sizes import CACHE_LINE_BYTES, round_up
from cupy_ep.plan.state import host_structs, initial_state, restarted_state
from cupy_ep.plan.steps import WHOLE_CALL
from cupy_ep.plan.tuning import SumTuning, TeamWarps, Tuning
from tests import compare, samples

from .machine import Machine, SimulationError, address, bound, describe, garbage

# Few threads and short chunks, so that small shapes go round every loop.
TMA = Tuning(
    dispatch_warps=TeamWarps(2, 2, 2, 2),
    combine_warps=TeamWarps(2, 2, 2, 2),
    mapper_warps=2,
    network_warps=1,
    stage_bytes=256,
    number_above=8,
    ring_bytes=6000,
    jobs_in_ring=1,
    send_sum=SumTuning(1, 2),
    home_sum=SumTuning(1, 3),
)
VECTORS = TMA._replace(
    stage_bytes=0,
    number_above=1000,
    dispatch_warps=TeamWarps(1, 3, 1, 1),
    mapper_warps=1,
    network_warps=2,
)


class Cluster:
    def __init__(
        self, config, num_ranks, *, sms=3, tuning=TMA, edits=(), first_call=0, nvshmem=True
    ):
        self.config = config
        self.geometry = geometry = geometry_of(config, num_ranks)
        self.ranks = range(num_ranks)
        self.machine = Machine(num_ranks, geometry.buffer_bytes, edits)
        self.checks = []
        self.calls = []  # Launches know the calls' arrays only by address.

        state_type, status_type = host_structs(geometry)
        self.statuses = [status_type() for _ in self.ranks]
        buffers = [address(heap) for heap in self.machine.heaps]
        self._initial = [initial_state(geometry, rank, buffers, nvshmem) for rank in self.ranks]
        self.states = [state_type.from_buffer(heap) for heap in self.machine.heaps]
        for rank in self.ranks:
            self.machine.heaps[rank][: geometry.buffer_offsets["links"]] = 0
            self._restart(rank, self._initial[rank])
            self.states[rank].call = first_call
        builds, sms = Builds(geometry, tuning, nvshmem), exchange.Sms(sms, sms)
        self.planners = [
            exchange.Planner(
                builds, rank, buffers[rank], ctypes.addressof(record), config.timeout, sms
            )
            for rank, record in enumerate(self.statuses)
        ]

    def _name_word(self, offset):
        """Of a buffer: see Link in link.cuh."""
        geometry = self.geometry
        link, byte = divmod(offset - geometry.buffer_offsets["links"], geometry.link_bytes)
        if byte < 136:
            name = ["header", "header", "wave's signal", "wave's credit"][min(byte // 32, 3)]
            return f"the {name} on link {link}"
        if (flag := byte - round_up(136 + 8 * geometry.window, CACHE_LINE_BYTES)) < 0:
            return f"the credit of slot {(byte - 136) // 8} on link {link}"
        return f"the flag of slot {flag // CACHE_LINE_BYTES % geometry.window} on link {link}"

    def run(self, seed, **options):
        self.machine.run(seed, name_flag=self._name_word, **options)
        checks, self.checks = self.checks, []
        for number, check in enumerate(checks):
            try:
                check()
            except AssertionError as error:
                raise SimulationError(f"seed {seed}, call {number}: {error}") from error

    def error(self, rank):
        """What `check()` would raise."""
        record = self.statuses[rank]
        lost = status.lost_peer_error(record, rank, self.geometry, self.config.timeout)
        return lost or status.take_input_error(record, rank, self.geometry)

    def reset(self):
        call = max(state.call for state in self.states)
        for rank, (state, record) in enumerate(zip(self.states, self.statuses, strict=True)):
            self._restart(rank, restarted_state(self._initial[rank], state, call))
            status.forget_losses(record)

    def waits(self, rank):
        """In seconds, by phase and peer."""
        first = self.geometry.buffer_offsets["statistics"]
        return np.ndarray((2, len(self.ranks)), np.int64, self.machine.heaps[rank], first) / 1e9

    def _restart(self, rank, state):
        """Only the words of the links are zeroed: a mailbox may start with anything."""
        geometry, heap = self.geometry, self.machine.heaps[rank]
        heap[: len(state)] = np.frombuffer(state, np.uint8)
        self.links(rank)[:, : -2 * geometry.mailbox_bytes] = 0

    def links(self, rank):
        geometry = self.geometry
        shape, first = (geometry.links, geometry.link_bytes), geometry.buffer_offsets["links"]
        return np.ndarray(shape, np.uint8, self.machine.heaps[rank], first)

    def spoil(self, rank, array):
        self.machine.copy(rank, array, garbage(array.shape, array.dtype))


class DirectResult:
    """The memory of one direct result, on all ranks. `form` is rank 0's."""

    def __init__(self, cluster, form):
        layout = DirectLayout.of(cluster.geometry, form)
        self._shares = [garbage(layout.nbytes) for _ in cluster.ranks]
        self._table = np.array(address_table(layout, [*map(address, self._shares)]), np.uint64)
        self._offsets = {"x": 0, "scales": layout.scales_offset, "y": layout.y_offset}
        self.plan = DirectMemory(layout, len(cluster.calls), address(self._table))

    def array(self, rank, field, shape, dtype):
        if field not in self._offsets:
            return garbage(shape, dtype)
        return np.ndarray(shape, dtype, self._shares[rank], self._offsets[field])


class Dispatch:
    """`batch` gives the shapes. With `like`, an earlier Dispatch, its handles do the routing."""

    def __init__(
        self,
        cluster,
        batch,
        *,
        like=None,
        direct=False,
        scale_order="row",
        zero=False,
        schedule=WHOLE_CALL,
        **options,
    ):
        self.cluster, self.like, self.options, self._zero = cluster, like, options, zero
        self._schedule = schedule
        cluster.calls.append(self)
        self.inputs = batch.map(lambda array: garbage(array.shape, array.dtype))
        self._options = Options(**options, scale_order=scale_order)
        self.forms = [self._form(rank) for rank in cluster.ranks]
        self.direct = DirectResult(cluster, self.forms[0]) if direct else None
        self.outputs = [self._outputs(rank) for rank in cluster.ranks]
        self.routings = [
            garbage(*planner.handle_spec(form.rows.capacity)[:2])
            for planner, form in zip(cluster.planners, self.forms, strict=True)
        ]
        self.plans = [self._plan(rank) for rank in cluster.ranks]
        self.launches = [plan.launches for plan in self.plans]

    def new_array(self, rank, field, shape, dtype):
        return (
            self.direct.array(rank, field, shape, dtype) if self.direct else garbage(shape, dtype)
        )

    def _form(self, rank):
        own = self.inputs.of_rank(rank)
        return self._options.choose(
            self.cluster.geometry, rank, *map(describe, (own.x, own.scales))
        )

    def _outputs(self, rank):
        specs = result_arrays(self.cluster.geometry, rank, self.forms[rank]).items()
        return {field: self.new_array(rank, field, *spec.storage[:2]) for field, spec in specs}

    def _results(self, rank, storages):
        specs = result_arrays(self.cluster.geometry, rank, self.forms[rank])
        return {field: specs[field].within(storage) for field, storage in storages.items()}

    def _plan(self, rank):
        own, repeats = self.inputs.of_rank(rank), None
        arrays = own._asdict()
        if self.like:
            arrays = {"x": own.x, "scales": own.scales, "handle": self.like.routings[rank]}
            repeats = self.like.forms[rank], len(own.x)
        results = self._results(rank, self.outputs[rank]) | {"handle": self.routings[rank]}
        arrays |= {f"out.{field}": array for field, array in results.items()}
        like = repeats, self.forms[rank], self.direct and self.direct.plan
        planner = self.cluster.planners[rank]
        facts = planner, self._options, *like, self._zero, False, self._schedule
        return bound(calls.plan_dispatch, arrays, *facts)

    def play(self, batch, ranks=None):
        """If only some `ranks` play, nothing is compared."""
        machine = self.cluster.machine
        if self.like:
            batch = self.like.batch._replace(x=batch.x, scales=batch.scales)
        self.batch = batch
        self.expected = expected = batch.reference_dispatch(self.cluster.config, **self.options)
        self.results = results = []
        for rank in self.cluster.ranks if ranks is None else ranks:
            for target, source in zip(self.inputs.of_rank(rank), batch.of_rank(rank), strict=True):
                if target is not None and source is not None:
                    machine.copy(rank, target, source.astype(target.dtype))
            for array in self.outputs[rank].values():
                self.cluster.spoil(rank, array)
            machine.launch(rank, *self.launches[rank])
            got = {name: machine.snapshot(rank, a) for name, a in self.outputs[rank].items()}
            results.append(self._results(rank, got))
        if ranks is None:
            self.cluster.checks.append(lambda: compare.dispatches(results, expected, self._zero))
        return self


class Combine:
    """Of whatever `dispatch` played last. If that is direct, its own y is used."""

    def __init__(
        self,
        dispatch,
        *,
        biases=0,
        new_weights=False,
        weighted=True,
        quantize=None,
        schedule=WHOLE_CALL,
    ):
        self.dispatch, self.cluster, self._weighted = dispatch, dispatch.cluster, weighted
        self._quantize = quantize
        self.cluster.calls.append(self)
        config, direct = self.cluster.config, dispatch.direct and dispatch.direct.plan
        self.arrays, self.launches = [], []
        for rank, planner in enumerate(self.cluster.planners):
            form, count = dispatch.forms[rank], len(dispatch.inputs.x[rank])
            y = dispatch.new_array(rank, "y", (*form.rows.shape, config.hidden), config.dtype)
            out, *bias = (garbage((count, config.hidden), config.dtype) for _ in range(1 + biases))
            weights = garbage((count, config.top_k), "float32") if new_weights else None
            self.arrays.append((y, out, bias, weights))
            arrays = {
                "y": y,
                "topk_weights": weights,
                "handle": dispatch.routings[rank],
                "out": out,
            }
            arrays |= zip(("bias", "bias[1]"), bias, strict=False)
            facts = planner, form, count, direct, weighted, schedule, quantize
            self.launches.append(bound(calls.plan_combine, arrays, *facts).launches)

    def play(self, rng, ranks=None):
        machine, config = self.cluster.machine, self.cluster.config

        def fill(rank, array):
            values = samples.values(rng, array.shape, array.dtype)
            machine.copy(rank, array, values)
            return values

        self.ys = ys = [samples.expert_outputs(rng, config, got) for got in self.dispatch.expected]
        biases, weights = [], []
        self.results = results = []
        ys_afterwards = []
        for rank in self.cluster.ranks if ranks is None else ranks:
            y, out, bias, new_weights = self.arrays[rank]
            machine.copy(rank, y, ys[rank])
            self.cluster.spoil(rank, out)
            biases.append(tuple(fill(rank, one) for one in bias))
            weights += [] if new_weights is None else [fill(rank, new_weights)]
            machine.launch(rank, *self.launches[rank])
            results.append(machine.snapshot(rank, out))
            ys_afterwards.append(machine.snapshot(rank, y))
        if ranks is None:
            handles = [got.handle for got in self.dispatch.expected]
            expected = reference.combine(
                config,
                ys,
                handles,
                topk_weights=weights or None,
                bias=biases,
                weighted=self._weighted,
                quantize=self._quantize,
            )

            def check():
                compare.combines(results, expected)
                assert [y.tobytes() for y in ys_afterwards] == [y.tobytes() for y in ys], (
                    "y changed"
                )

            self.cluster.checks.append(check)
        return self


class CombineWeights:
    """Of whatever `dispatch` played last."""

    def __init__(self, dispatch, schedule=WHOLE_CALL):
        self.dispatch, self.cluster = dispatch, dispatch.cluster
        self.cluster.calls.append(self)
        self.arrays, self.launches = [], []
        for rank, planner in enumerate(self.cluster.planners):
            values = garbage(dispatch.outputs[rank]["topk_weights"].shape, "float32")
            out = garbage(dispatch.inputs.topk_idx[rank].shape, "float32")
            self.arrays.append((values, out))
            arrays = {"values": values, "handle": dispatch.routings[rank], "out": out}
            facts = planner, dispatch.forms[rank], len(out), schedule
            self.launches.append(bound(calls.plan_combine_weights, arrays, *facts).launches)

    def play(self, rng):
        machine, numbers, results = self.cluster.machine, [], []
        for rank, (values, out) in enumerate(self.arrays):
            numbers.append(samples.values(rng, values.shape, "float32"))
            machine.copy(rank, values, numbers[-1])
            self.cluster.spoil(rank, out)
            machine.launch(rank, *self.launches[rank])
            results.append(machine.snapshot(rank, out))
        handles = [got.handle for got in self.dispatch.expected]
        expected = np.concatenate(reference.combine_weights(self.cluster.config, numbers, handles))
        self.cluster.checks.append(lambda: compare.same_bits(np.concatenate(results), expected))
        return self
