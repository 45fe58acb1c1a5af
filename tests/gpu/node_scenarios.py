"""Scenarios on several nodes. In NVSHMEM processes, `ranks_per_node` forces the real puts."""

import numpy as np

from cupy_ep import reference
from tests import compare, samples
from tests.host.support import RoundTrip, fetch, handles, occupy, small_config, to_gpu

from .scenarios import captured, on_ranks, replay_and_check_on_the_gpu


def eager_and_replayed(connect, ranks_per_node, forward):
    shape = {"num_experts": 43, "top_k": 4, "hidden": 272, "max_tokens": 2100}
    config = small_config(**shape, ranks_per_node=ranks_per_node, forward=forward)
    with connect(samples.with_window(config, 8, 256)) as ranks:
        # The long one goes in many waves, and has a tail of unused rows.
        long = RoundTrip(
            ranks, [2100, 0, 17, 1030, 5, 1, 300, 2], layout="rank", capacity=3000, quantize="fp8"
        )
        short = RoundTrip(ranks, [16] * 8, traits={"live": True}, capacity=400, quantize="fp8")
        for trip in (long, short):
            trip.load().run().verify()
        graphs = {trip: captured(trip.run) for trip in (long, short)}
        for number, trip in enumerate((long, short, short, long)):
            trip.load("ragged")
            if number in ranks.here:
                occupy(2)
            graphs[trip].launch()
            trip.verify()
            # An odd number of calls, so that the next replay takes the other halves.
            short.load().dispatch().verify_dispatch()
        ranks.check()


def _register(name, ranks_per_node, forward):
    def scenario(connect):
        eager_and_replayed(connect, ranks_per_node, forward)

    scenario.__name__ = f"{name}_{'forwarded' if forward else 'flat'}"
    on_ranks(8)(scenario)


for _forward in (False, True):
    _register("two_nodes_of_four", 4, _forward)
    _register("four_nodes_of_two", 2, _forward)
    _register("eight_nodes_of_one", 1, _forward)
_register("nodes_of_three_three_and_two", 3, True)


@on_ranks(4)
def narrow_formats_through_a_relay(connect):
    config = small_config(top_k=4, hidden=272, max_tokens=300, ranks_per_node=2, forward=True)
    with connect(samples.with_window(config, 4, 64)) as ranks:
        trip = RoundTrip(ranks, [300, 0, 17, 70], quantize="nvfp4", replies="fp8")
        trip.load().run().verify()
        graph = captured(trip.run)
        trip.load("ragged")
        graph.launch()
        trip.verify()
        ranks.check()


@on_ranks(4)
def an_exact_reduction_keeps_its_bits_across_nodes(connect):
    results = []
    for nodes in ({}, {"ranks_per_node": 2, "forward": True}):
        with connect(small_config(top_k=5, reduction="exact", **nodes)) as ranks:
            trip = RoundTrip(ranks, [128, 0, 31, 9], layout="batched").load("ragged").run()
            trip.verify()
            results.append(np.concatenate([out.get() for out in trip.out]))
    compare.same_bits(*results)


@on_ranks(4)
def every_kind_of_call_crosses_nodes(connect):
    with connect(small_config(ranks_per_node=2, forward=True)) as ranks:
        trip = RoundTrip(ranks, [128, 0, 31, 9], layout="rank", direct=True).load("ragged").run()
        trip.verify()

        values = [samples.values(trip.rng, e.topk_weights.shape, "f4") for e in trip.expected]
        out = ranks.combine_weights([*map(to_gpu, trip.mine(values))], handles(trip.got))
        expected = reference.combine_weights(ranks.config, values, handles(trip.expected))
        for ours, theirs in zip(out, trip.mine(expected), strict=True):
            compare.same_bits(ours.get(), theirs)

        sized = ranks.dispatch(trip.inputs.x, handle=handles(trip.got), sync=True)
        rows = [int(own.num_rows[0]) for own in trip.expected]
        expected = trip.batch.reference_dispatch(ranks.config, layout="rank", capacity=rows)
        compare.dispatches([*map(fetch, sized)], trip.mine(expected))
        ranks.check()


@on_ranks(4)
def a_thousand_replays_across_nodes(connect):
    for forward in (False, True):
        with connect(config := small_config(ranks_per_node=2, forward=forward)) as ranks:
            rng = np.random.default_rng(0)
            ids = [samples.routing(rng, config, 128) for _ in range(4)]
            replay_and_check_on_the_gpu(ranks, ids, 1000)
