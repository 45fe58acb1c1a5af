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


def test_a_layer_is_rebuilt_from_new_aliases_with_the_placement_that_they_have(device):
    router, experts, _ = sample_layer(small_config(**SHAPE))
    first, other = (ep.Placement([*range(7), copy], 1) for copy in (0, 1))
    by_slot = ep.Experts(experts.gate_up[first.experts], experts.down[first.experts])
    weights = weights_like(by_slot, device)
    with ep.LocalCluster(small_config(**SHAPE | {"num_experts": 8}), 1) as cluster:

        def build(placement):
            gc.collect()
            aliases = ep.Experts(*map(ALIASES["detach"], weights))
            return ep.MoE(cluster, router, aliases, placement=placement).placement

        assert build(first) == build(first) == first
        with pytest.raises(ValueError, match="lie in another layer's 8 slots"):
            build(other)


def test_a_rebalance_follows_tensors_that_were_given_other_memory(device):
    router, experts, _ = sample_layer(config := small_config(**SHAPE))
    weights = weights_like(experts, device)
    with ep.LocalCluster(config, 1) as cluster:
        moe = ep.MoE(cluster, router, ep.Experts(*weights))
        left_behind = ep.MoE(cluster, router, ep.Experts(*map(ALIASES["detach"], weights)))
        for one in weights:
            one.data = one.clone()
        with pytest.raises(ValueError, match="would spoil another layer"):
            moe.rebalance(BACKWARDS)
        del left_behind
        gc.collect()
        moe.rebalance(BACKWARDS)
        aliases = [*map(ALIASES["detach"], weights)]
        del moe, weights, one
        gc.collect()
        with pytest.raises(ValueError, match="lie in another layer's 7 slots"):
            ep.MoE(cluster, router, ep.Experts(*aliases))
