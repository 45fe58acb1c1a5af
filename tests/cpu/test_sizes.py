import dataclasses
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupy_ep import Config
from cupy_ep.config import geometry_of
from cupy_ep.plan.formats import Payload, Rows
from cupy_ep.plan.state import host_structs
from cupy_ep.plan.tuning import SPARE_SMS, sm_budget

MIB = 2**20


@st.composite
def geometries(draw):
    num_ranks = draw(st.integers(1, 256))
    num_experts = draw(st.integers(num_ranks, 4096))
    config = Config(
        num_experts,
        draw(st.integers(1, min(32, num_experts))),
        8 * draw(st.integers(1, 4096)),
        draw(st.integers(1, 1 << 18)),
        dtype=draw(st.sampled_from(["bfloat16", "float32"])),
        reduction=draw(st.sampled_from(["partial", "exact"])),
        ranks_per_node=draw(st.none() | st.integers(1, num_ranks)),
        forward=draw(st.booleans()),
    )
    return geometry_of(config, num_ranks)


@pytest.mark.parametrize(
    "config, num_ranks, limit",
    [
        (Config(256, 8, 7168, 128), 8, 32 * MIB),
        *(
            (Config(256, 8, 7168, 128, ranks_per_node=size, forward=forward), 8, 64 * MIB)
            for size in (1, 2, 4)
            for forward in (False, True)
        ),
        *((Config(256, 8, 7168, tokens), 8, 128 * MIB) for tokens in (1024, 4096, 1 << 18)),
        (Config(256, 8, 7168, 4096, reduction="exact", on_timeout="mask"), 8, 128 * MIB),
        (Config(448, 8, 5120, 2048), 16, 128 * MIB),
        *(
            (Config(256, 8, 7168, tokens, ranks_per_node=8, forward=forward), ranks, limit * MIB)
            for ranks, tokens, limit in ((64, 8192, 512), (256, 4096, 1024))
            for forward in (False, True)
        ),
    ],
)
def test_a_buffer_is_within_its_bar(config, num_ranks, limit):
    assert config.buffer_bytes(num_ranks) <= limit


@given(geometries(), st.integers(1, 1 << 32))
def test_a_bound_is_kept_or_the_smallest_is_named(geometry, bound):
    def bounded(nbytes):
        shape = geometry.num_experts, geometry.top_k, geometry.hidden, geometry.max_tokens
        config = Config(*shape, ranks_per_node=geometry.nodes.size, max_buffer_bytes=nbytes)
        return config.buffer_bytes(geometry.num_ranks)

    with pytest.raises(ValueError, match="max_buffer_bytes must be at least") as caught:
        bounded(1)
    least = int(re.search(r"least (\d+)", str(caught.value))[1])
    with pytest.raises(ValueError, match=f"at least {least} "):
        bounded(least - 1)
    assert bounded(least) == least
    assert bounded(least + bound) <= least + bound


def test_a_handle_does_not_grow_with_ranks_times_tokens():
    config = Config(256, 8, 7168, 4096, ranks_per_node=8)
    few, many = (
        geometry_of(config, ranks).handle_bytes(4096 * 8, config.max_tokens) for ranks in (8, 256)
    )
    assert many < 2 * few
    longer = geometry_of(dataclasses.replace(config, max_tokens=8192), 256)
    assert longer.handle_bytes(4096 * 8, config.max_tokens) - many < 256 * 4096


def test_a_buffer_hardly_grows_with_the_experts():
    few, many = (Config(experts, 8, 7168, 128).buffer_bytes(8) for experts in (8, 4096))
    assert many < 1.01 * few


@given(geometries())
def test_experts_lie_in_blocks_with_the_larger_first(geometry):
    blocks = [geometry.local_experts(rank) for rank in range(geometry.num_ranks)]
    assert [expert for block in blocks for expert in block] == list(range(geometry.num_experts))
    sizes = [len(block) for block in blocks]
    assert sizes == sorted(sizes, reverse=True)
    assert geometry.most_local_experts == sizes[0] <= sizes[-1] + 1


@given(geometries(), st.sampled_from([None, "fp8"]))
def test_every_message_fits_its_mailbox(geometry, quantize):
    slot = Payload.choose(geometry, None, None, quantize, "float32").slot(geometry)
    largest = max(slot.nbytes, geometry.row_bytes)
    assert geometry.header_bytes + geometry.window * largest <= geometry.mailbox_bytes
    assert geometry.buffer_offsets["links"] % 128 == geometry.link_bytes % 128 == 0
    assert len(bytes(host_structs(geometry)[0]())) <= geometry.buffer_offsets["statistics"]


@given(st.integers(1, 6), st.integers(1, 4), st.integers(1, 8), st.randoms())
def test_the_default_capacity_holds_any_routing(max_tokens, top_k, alignment, random):
    geometry = geometry_of(Config(8, top_k, 8, max_tokens), 2)
    counts = [0] * 4
    for _ in range(geometry.most_arrivals):
        for expert in random.sample(range(4), top_k):
            counts[expert] += 1
    needed = sum(count + -count % alignment for count in counts)
    assert needed <= Rows.choose(geometry, 0, "expert", alignment, None).capacity


@given(st.integers(1, 128), st.none() | st.integers(1, 200))
def test_ranks_that_share_a_gpu_fit_side_by_side(ranks, limit):
    budget = sm_budget(132, ranks, limit)
    assert 1 <= budget <= (limit or 132)
    assert budget * ranks <= 132 - SPARE_SMS
