"""get_dispatch_layout's kernels, against the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cupy_ep import Config, reference
from cupy_ep.plan.layout import LayoutShape, plan_layout, split_counts
from tests import compare, samples

from .machine import Machine, bound, garbage
from .toolchain import needs_compiler

pytestmark = needs_compiler


@pytest.mark.parametrize("shape", [LayoutShape(7, 30, 5, 3), LayoutShape(64, 2100, 2, 8)], ids=str)
@settings(max_examples=settings().max_examples // 2)
@given(
    seed=st.integers(0, 2**32),
    tokens=st.integers(0, 400),
    sms=st.integers(1, 3),
    dtype=st.sampled_from(["int32", "int64"]),
)
def test_counts_match(shape, seed, tokens, sms, dtype):
    config = Config(shape.num_experts, shape.top_k, 8, 1)
    ids = samples.routing(np.random.default_rng(seed), config, tokens, "bad").astype(dtype)
    counts, in_rank = garbage(shape.num_counts, "int32"), garbage((tokens, shape.num_ranks), "bool")
    machine = Machine(1, 0)
    arrays = {"topk_idx": ids, "counts": counts, "token_in_rank": in_rank}
    sizes = shape.num_experts, shape.num_ranks, shape.ranks_per_node
    machine.launch(0, *bound(plan_layout, arrays, sms, *sizes).launches)
    machine.run(seed)

    expected = reference.get_dispatch_layout(ids, *sizes)
    for field, got in (split_counts(counts, *sizes[:2]) | {"token_in_rank": in_rank}).items():
        compare.same_bits(got, getattr(expected, field), field)
