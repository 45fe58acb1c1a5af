"""A rebalance writes to a layer's tensors, whose memory may outlive them in other tensors."""

import gc

import pytest

import cupy_ep as ep
from tests.host.support import small_config
from tests.host.test_moe import SHAPE, sample_layer

torch = pytest.importorskip("torch")

BACKWARDS = ep.Placement(range(SHAPE["num_experts"])[::-1], 1)
ALIASES = {
    "slice": lambda whole: whole[: len(whole)],
    "detach": lambda whole: whole.detach(),
    "parameter": lambda whole: torch.nn.Parameter(whole, requires_grad=False),
}


def weights_like(experts, device):
    shapes = experts.gate_up.shape, experts.down.shape
    return [torch.zeros(shape, dtype=torch.bfloat16, device=device) for shape in shapes]


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@pytest.mark.parametrize("alias", ALIASES)
def test_tensors_that_were_rebalanced_through_aliases_are_refused(device, mode, alias):
    router, experts, _ = sample_layer(config := small_config(**SHAPE))
    with getattr(torch, mode)(), ep.LocalCluster(config, 1) as cluster:
        whole = weights_like(experts, device)
        ep.MoE(cluster, router, ep.Experts(*map(ALIASES[alias], whole))).rebalance(BACKWARDS)
        gc.collect()
        with pytest.raises(ValueError, match="lie in another layer's 7 slots"):
            ep.MoE(cluster, router, ep.Experts(*whole))


def test_the_same_tensors_keep_their_placement_and_new_ones_do_not_take_it(device):
    router, experts, _ = sample_layer(config := small_config(**SHAPE))
    with ep.LocalCluster(config, 1) as cluster:
        for _ in range(3):  # PyTorch gives the same addresses again.
            weights = weights_like(experts, device)
            moe = ep.MoE(cluster, router, ep.Experts(*weights))
            assert moe.placement == ep.Placement(range(7), 1)
            moe.rebalance(BACKWARDS)
            del moe
            gc.collect()
            assert ep.MoE(cluster, router, ep.Experts(*weights)).placement == BACKWARDS
            del weights
            gc.collect()
