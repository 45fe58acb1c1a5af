"""Programs of dispatches and combines on the machine, planned by the product's own Planner.

A call is planned once and can be played many times, with frozen arguments and new data, as a graph
would be. Each play adds a comparison with the reference, which `Cluster.run` makes at the end.
"""

import ctypes

import numpy as np

from cupy_ep import reference
from cupy_ep.plan import exchange, status
from cupy_ep.plan.constants import Tuning
from cupy_ep.plan.formats import ArraySpec, Payload, ResultFormat, Rows, result_arrays
from cupy_ep.plan.sizes import Geometry
from tests import compare, samples

from .machine import Machine, SimulationError, address, garbage

# Few threads and short pieces, so that small shapes go round every loop.
SMALL_BLOCKS = Tuning(threads=64, copy_units=2)


class Cluster:
    def __init__(self, config, num_ranks, *, sms=3, tuning=SMALL_BLOCKS, edits=(), first_call=0):
        self.config = config
        self.geometry = geometry = Geometry.of(config, num_ranks)
        self.ranks = range(num_ranks)
        self.machine = Machine(num_ranks, geometry.buffer_bytes, edits)
        self.checks = []
        self.calls = []  # Launches know the calls' arrays only by address.

        state_type, status_type = exchange.host_structs(geometry)
        self.statuses = [status_type() for _ in self.ranks]
        buffers = [address(heap) for heap in self.machine.heaps]
        start = np.frombuffer(exchange.initial_bytes(geometry, buffers), np.uint8)
        for heap in self.machine.heaps:
            heap[: len(start)] = start
            state_type.from_buffer(heap).call = first_call
        self.planners = [
            exchange.Planner(
                geometry, rank, buffers[rank], ctypes.addressof(record), config.timeout, sms, tuning
            )
            for rank, record in enumerate(self.statuses)
        ]

    def run(self, seed, **options):
        def name_flag(offset):
            half, source = divmod((offset - self.geometry.flags_offset) // 8, len(self.ranks))
            return f"the flag of rank {source} in half {half}"

        self.machine.run(seed, name_flag=name_flag, **options)
        checks, self.checks = self.checks, []
        for number, check in enumerate(checks):
            try:
                check()
            except AssertionError as error:
                raise SimulationError(f"seed {seed}, call {number}: {error}") from error

    def error(self, rank):
        """What `check()` would raise."""
        record = self.statuses[rank]
        lost = status.lost_peer_error(record, rank, self.config.timeout)
        return lost or status.take_input_error(record, rank, self.geometry)


class Dispatch:
    """`batch` gives the shapes. With `like`, an earlier Dispatch, its handles do the routing."""

    def __init__(self, cluster, batch, *, like=None, scale_order="row", **options):
        self.cluster, self.like, self.options = cluster, like, options
        cluster.calls.append(self)
        self.inputs = batch.map(lambda array: garbage(array.shape, array.dtype))
        self.forms, self.outputs, self.routings, self.launches = [], [], [], []
        for rank in cluster.ranks:
            self._plan(rank, self.inputs.of_rank(rank), scale_order)

    def _plan(self, rank, inputs, scale_order):
        geometry, planner, option = (
            self.cluster.geometry,
            self.cluster.planners[rank],
            self.options.get,
        )
        x, scales = (
            a if a is None else ArraySpec(a.shape, a.dtype.name) for a in (inputs.x, inputs.scales)
        )
        form = ResultFormat(
            Payload.choose(
                geometry, x, scales, option("quantize"), option("scale_format", "float32")
            ),
            Rows.choose(
                geometry,
                rank,
                option("layout", "expert"),
                option("expert_alignment", 1),
                option("capacity"),
            ),
            scale_order,
        )
        outputs = {
            name: garbage(*spec) for name, spec in result_arrays(geometry, rank, form).items()
        }
        if stride := form.scale_column_stride:
            *batches, _, columns = outputs["scales"].shape
            outputs["scales"] = garbage((*batches, columns, stride), outputs["scales"].dtype)
        routing = garbage(geometry.routing_offsets["end"])

        payload = len(inputs.x), address(inputs.x), address(inputs.scales)
        if self.like:
            tokens = exchange.Tokens.routed_as(
                geometry, address(self.like.routings[rank]), *payload
            )
        else:
            ids = address(inputs.topk_idx), inputs.topk_idx.dtype == np.int64
            tokens = exchange.Tokens(
                *payload, *ids, address(inputs.topk_weights), address(inputs.num_tokens)
            )
        addresses = {name: address(array) for name, array in outputs.items()}
        self.launches.append(
            (
                planner.dispatch_send(form, tokens, address(routing)),
                planner.dispatch_receive(form, addresses, address(routing)),
            )
        )
        self.forms.append(form)
        self.outputs.append(outputs)
        self.routings.append(routing)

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
                machine.copy(rank, array, garbage(array.shape, array.dtype))
            for launch in self.launches[rank]:
                machine.launch(rank, launch)
            got = {
                name: machine.snapshot(rank, array) for name, array in self.outputs[rank].items()
            }
            if self.forms[rank].scale_column_stride:
                got["scales"] = got["scales"][..., : got["source"].shape[-1]].swapaxes(-1, -2)
            results.append(got)
        if ranks is None:
            self.cluster.checks.append(lambda: compare.dispatches(results, expected))
        return self


class Combine:
    """Of whatever `dispatch` played last."""

    def __init__(self, dispatch, *, biases=0, new_weights=False):
        self.dispatch, self.cluster = dispatch, dispatch.cluster
        self.cluster.calls.append(self)
        config = self.cluster.config
        self.arrays, self.launches = [], []
        for rank, planner in enumerate(self.cluster.planners):
            rows, count = dispatch.forms[rank].rows, len(dispatch.inputs.x[rank])
            y = garbage((*rows.shape, config.hidden), config.dtype)
            out, *bias = (garbage((count, config.hidden), config.dtype) for _ in range(1 + biases))
            weights = garbage((count, config.top_k), "float32") if new_weights else None
            routing = address(dispatch.routings[rank])
            where = address(out), [address(one) for one in bias], address(weights), routing
            self.arrays.append((y, out, bias, weights))
            self.launches.append(
                (
                    planner.combine_send(rows, address(y), routing),
                    planner.combine_receive(rows, count, *where),
                )
            )

    def play(self, rng, ranks=None):
        machine, config = self.cluster.machine, self.cluster.config

        def fill(rank, array):
            values = samples.values(rng, array.shape, array.dtype)
            machine.copy(rank, array, values)
            return values

        ys = [samples.expert_outputs(rng, config, got) for got in self.dispatch.expected]
        biases, weights = [], []
        self.results = results = []
        for rank in self.cluster.ranks if ranks is None else ranks:
            y, out, bias, new_weights = self.arrays[rank]
            machine.copy(rank, y, ys[rank])
            machine.copy(rank, out, garbage(out.shape, out.dtype))
            biases.append(tuple(fill(rank, one) for one in bias))
            weights += [] if new_weights is None else [fill(rank, new_weights)]
            for launch in self.launches[rank]:
                machine.launch(rank, launch)
            results.append(machine.snapshot(rank, out))
        if ranks is None:
            handles = [got.handle for got in self.dispatch.expected]
            expected = reference.combine(
                config, ys, handles, topk_weights=weights or None, bias=biases
            )
            self.cluster.checks.append(lambda: compare.combines(results, expected))
        return self
