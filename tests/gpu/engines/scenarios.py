"""Ways to drive a layer. Each yields pairs of a batch and the sums that the layer gave for it.

A layer has `forward(batch)`, and `overlap(first, second)` for two batches at once.
"""

import gc

import torch

from .batches import EXPERTS, LOCAL_EXPERTS, MOST_TOKENS, Batch

GRAPH_TOKENS = 16


def uneven_batches():
    return [
        Batch(1, [MOST_TOKENS, 0, 7, 19]),
        # The last rank neither sends nor receives.
        Batch(2, [3, 13, 1, 0], experts=EXPERTS - LOCAL_EXPERTS),
        Batch(3, [0, 5, MOST_TOKENS, 2]),
        Batch(4, [9, 9, 9, 9]),
    ]


def padded_batch(seed):
    """The engines pad every rank to a graph's size. The idle rank changes with the seed."""
    counts = [GRAPH_TOKENS, 0, 5, 11]
    turn = seed % len(counts)
    return Batch(seed, counts[turn:] + counts[:turn], padded_to=GRAPH_TOKENS)


def eagerly(layer):
    for batch in uneven_batches():
        yield batch, layer.forward(batch)


def overlapped(layer):
    batches = uneven_batches()
    for pair in batches[:2], batches[2:], batches[1:3]:
        yield from zip(pair, layer.overlap(*pair), strict=True)


def replays(step, batches_a_step):
    inputs = [padded_batch(seed) for seed in range(batches_a_step)]
    # The engines too warm up and collect their garbage before a capture.
    yield from zip(inputs, step(*inputs), strict=True)
    gc.collect()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        outputs = step(*inputs)
    for seed in 10, 13, 16:
        batches = [padded_batch(seed + index) for index in range(batches_a_step)]
        for captured, batch in zip(inputs, batches, strict=True):
            captured.copy_from(batch)
        graph.replay()
        yield from zip(batches, [output.clone() for output in outputs], strict=True)
    torch.cuda.synchronize()  # The graph must outlive its last replay.


def in_a_graph(layer):
    return replays(lambda batch: [layer.forward(batch)], batches_a_step=1)


def overlapped_in_a_graph(layer):
    return replays(layer.overlap, batches_a_step=2)


EAGER = eagerly, overlapped
EAGER_AND_CAPTURED = *EAGER, in_a_graph, overlapped_in_a_graph
