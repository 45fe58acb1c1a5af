"""A rank's experts, for each layout of rows.

They go by the same ids and counts as the engines' kernels. Where those say that a row holds no
token they write NaN, which a combine must not read.
"""

import torch

from .batches import FIRST_EXPERT, LOCAL_EXPERTS, gain

LOCAL_IDS = torch.arange(LOCAL_EXPERTS).cuda()


def scaled(rows, factors, holds_a_token):
    return (rows * factors.float().where(holds_a_token, torch.nan)[..., None]).bfloat16()


def round_up(count, alignment):
    return count + -count % alignment


def on_rank_layout(rows, local_ids, weights):
    """A row for each token. The result is the weighted sum over this rank's experts."""
    is_local = (local_ids >= 0) & (local_ids < LOCAL_EXPERTS)
    factors = (weights * gain(FIRST_EXPERT + local_ids)).where(is_local, 0)
    return scaled(rows, factors.sum(1), is_local.any(1))


def on_slabs(rows, counts):
    """A slab for each expert, as in the low-latency mode. The combine applies the weights."""
    slots = torch.arange(rows.shape[1], device=rows.device)
    return scaled(rows, gain(FIRST_EXPERT + LOCAL_IDS)[:, None], slots < counts[:, None])


def on_expanded_layout(rows, weights, ends, alignment):
    """A run of rows for each expert, which starts at the aligned end of the run before it."""
    starts = round_up(torch.cat([ends.new_zeros(1), ends[:-1]]), alignment)
    slots = torch.arange(len(rows), device=rows.device)[:, None]
    is_in_run = (starts <= slots) & (slots < ends)
    gains = (is_in_run * gain(FIRST_EXPERT + LOCAL_IDS)).sum(1)
    return scaled(rows, weights * gains, is_in_run.any(1))


def counts_of(local_ids, alignment=1):
    """How many rows each expert has in the rank layout. This waits for the GPU."""
    return round_up((local_ids.reshape(-1, 1) == LOCAL_IDS).sum(0), alignment).tolist()
