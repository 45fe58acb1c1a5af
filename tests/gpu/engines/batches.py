"""A rank's tokens, and the sums that a dense computation gives for them."""

import torch
import torch.distributed as dist

HIDDEN, EXPERTS, TOP_K, MOST_TOKENS = 2048, 16, 4, 32
RANK, RANKS = dist.get_rank(), dist.get_world_size()
LOCAL_EXPERTS = EXPERTS // RANKS
FIRST_EXPERT = RANK * LOCAL_EXPERTS


def gain(expert):
    """All that an expert does is to multiply by this."""
    return expert + 1


class Batch:
    """`counts[RANK]` tokens for the first `experts` experts, then padding that goes nowhere.

    Values are 0 or powers of two, which every format carries exactly. A token's weighted gains
    add up to less than 256, so that any partial sum is exact in bfloat16.
    """

    def __init__(self, seed, counts, experts=EXPERTS, padded_to=0):
        torch.manual_seed(seed * RANKS + RANK)
        self.sizes = [max(count, padded_to) for count in counts]
        size = self.sizes[RANK]

        def exponents(choices, block):
            return torch.randint(choices, (size, HIDDEN // block)).repeat_interleave(block, 1)

        # The blocks of FP8 and of NVFP4 differ in size, so that a misplaced scale shows.
        magnitudes = 2 ** (exponents(3, 1) + exponents(2, 16) + exponents(4, 128))
        x = magnitudes * torch.randint(-1, 2, (size, HIDDEN))
        ids = torch.rand(size, experts).topk(TOP_K).indices
        ids[torch.rand(ids.shape) < 0.1] = -1
        ids[counts[RANK] :] = -1
        weights = torch.randint(1, 4, ids.shape)

        self.expected = (x * (weights * gain(ids) * (ids >= 0)).sum(1, keepdim=True)).bfloat16()
        self.x, self.ids, self.weights = x.bfloat16().cuda(), ids.cuda(), weights.float().cuda()

    def copy_from(self, other):
        self.x.copy_(other.x)
        self.ids.copy_(other.ids)
        self.weights.copy_(other.weights)
