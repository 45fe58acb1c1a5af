"""Random programs on the real kernels, against the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cupy_ep import Config
from cupy_ep.plan.formats import CASTS
from cupy_ep.plan.steps import SPLIT_CALL, WHOLE_CALL, Schedule
from cupy_ep.plan.tuning import Tuning
from tests import samples

from .cluster import TMA, VECTORS, Cluster, Combine, CombineWeights, Dispatch
from .toolchain import needs_compiler

pytestmark = needs_compiler

PLAIN = ({}, None)
FP8, MXFP8, NVFP4 = (({"quantize": name}, None) for name in CASTS)

POWER_OF_TWO, UE8M0 = (
    ({"quantize": "fp8", "scale_format": name}, None) for name in ("power_of_two", "ue8m0")
)

# Ranks, config, payloads as (options, given), and tuning. Each payload is a build.
SHAPES = {
    "small": (2, Config(8, 2, 384, 12), [PLAIN, ({}, "fp8")], TMA),
    "few tokens": (2, Config(6, 3, 1152, 2), [FP8], TMA),
    "one rank": (1, Config(40, 3, 8, 9, dtype="float32"), [FP8, ({}, (1, 1))], TMA),
    "uneven": (3, Config(11, 4, 136, 7, dtype="float16"), [FP8, ({}, (68, 5))], TMA),
    "exact": (3, Config(7, 5, 24, 10, reduction="exact"), [PLAIN], TMA),
    "long rows": (2, Config(4, 1, 2320, 4), [PLAIN, UE8M0], VECTORS),
    "many windows": (2, Config(6, 2, 8, 300), [PLAIN], TMA._replace(number_above=200)),
    "flat": (3, Config(11, 4, 136, 7, ranks_per_node=2), [FP8], TMA),
    "flat, exact": (3, Config(7, 5, 24, 10, reduction="exact", ranks_per_node=1), [PLAIN], VECTORS),
    "forwarded": (
        7,
        Config(23, 5, 136, 10, ranks_per_node=3, forward=True),
        [FP8, ({}, (68, 5))],
        TMA,
    ),
    "forwarded, exact": (
        4,
        Config(9, 3, 24, 5, reduction="exact", ranks_per_node=2, forward=True),
        [PLAIN],
        VECTORS,
    ),
    "masking": (3, Config(7, 5, 24, 10, reduction="exact", on_timeout="mask"), [PLAIN], TMA),
    "top 32": (5, Config(2100, 32, 16, 35), [POWER_OF_TWO], VECTORS),
}
# The same with windows of a few slots, so that long calls wrap around many times.
for name, window in {
    "small": 4,
    "one rank": 2,
    "uneven": 2,
    "exact": 4,
    "many windows": 48,
    "flat": 2,
    "flat, exact": 4,
    "forwarded": 4,
    "forwarded, exact": 2,
    "masking": 4,
}.items():
    ranks, config, payloads, tuning = SHAPES[name]
    SHAPES[f"{name}-window-{window}"] = (
        ranks,
        samples.with_window(config, ranks, window),
        payloads[:1],
        tuning,
    )
ACTIONS = ["combine", "replay", "dispatch", "combine weights", "combine"]
seeds = st.integers(0, 2**32)


def draw_schedule(draw, cluster, *others):
    rounds = -(-cluster.config.max_tokens // cluster.geometry.window)
    return draw(st.sampled_from([WHOLE_CALL, WHOLE_CALL, *others, Schedule(rounds=rounds)]))


def plan_dispatch(draw, cluster, payloads, earlier):
    """A Dispatch, and a function that makes inputs for it."""
    config = cluster.config
    options, given_format = draw(st.sampled_from(payloads))
    like = draw(st.none() | st.sampled_from(earlier)) if earlier else None
    if like:
        tokens = [len(x) for x in like.inputs.x]
        rows = {
            k: v for k, v in like.options.items() if k in ("layout", "expert_alignment", "capacity")
        }
    else:
        count = st.sampled_from([0, config.max_tokens]) | st.integers(0, config.max_tokens)
        tokens = [draw(count) for _ in cluster.ranks]
        rows = {"layout": draw(st.sampled_from(samples.LAYOUTS))}
        if rows["layout"] == "expert":
            rows["expert_alignment"] = draw(st.sampled_from([1, 1, 3, 8]))
        if rows["layout"] != "batched":
            rows["capacity"] = draw(st.none() | st.none() | st.integers(0, 2 * config.max_tokens))
    has_wide_scales = options.get("quantize") == "fp8" or given_format == "fp8"
    order = draw(st.sampled_from(["row", "column"])) if has_wide_scales else "row"
    traits = {
        "ids": draw(st.sampled_from(["int32", "int64"])),
        "weighted": draw(st.booleans()),
        "live": draw(st.booleans()),
        "given": given_format,
    }

    def make_batch(rng):
        kind = rng.choice(["uniform", "ragged", "ragged", "bad", "first experts", "none"])
        return samples.batch(rng, config, tokens, kind, **traits)

    shapes = make_batch(np.random.default_rng(0))
    how = {"like": like, "direct": draw(st.booleans()), "scale_order": order}
    how |= {"zero": draw(st.booleans()), "schedule": draw_schedule(draw, cluster, SPLIT_CALL)}
    return Dispatch(cluster, shapes, **how, **options, **rows), make_batch


def rewrites_y_too_early(latest, call):
    """Peers may read a direct y until the buffer's next call."""
    both_combine = isinstance(latest, Combine) and isinstance(call, Combine)
    return both_combine and call.dispatch is latest.dispatch and call.dispatch.direct


def run_program(draw, num_ranks, config, payloads, tuning, most_calls=6, replies=(None,)):
    seed = draw(seeds)
    rng = np.random.default_rng(seed)
    first_call = draw(st.sampled_from([0, 1, 2**32 - 3, 2**39 - 3]))
    sms = draw(st.integers(1, 4))
    nvshmem = not config.ranks_per_node or draw(st.sampled_from([True, True, False]))
    cluster = Cluster(
        config, num_ranks, sms=sms, first_call=first_call, tuning=tuning, nvshmem=nvshmem
    )
    dispatches, calls, latest = [], {}, None
    for _ in range(draw(st.integers(2, most_calls))):
        action = draw(st.sampled_from(ACTIONS)) if calls else "dispatch"
        if action == "dispatch":
            call, make_batch = plan_dispatch(draw, cluster, payloads, dispatches)
            dispatches.append(call)
            calls[call] = make_batch
        elif action == "combine":
            dispatch = draw(st.sampled_from(dispatches))
            weighted = draw(st.sampled_from([True, True, False]))
            new_weights = dispatch.plans[0].path.exact and weighted and draw(st.booleans())
            how = {
                "biases": draw(st.integers(0, 2)),
                "quantize": draw(st.sampled_from(replies)),
                "schedule": draw_schedule(draw, cluster, SPLIT_CALL),
            }
            call = Combine(dispatch, new_weights=new_weights, weighted=weighted, **how)
        elif action == "combine weights":
            call = CombineWeights(draw(st.sampled_from(dispatches)), draw_schedule(draw, cluster))
        else:
            call = draw(st.sampled_from([*calls]))
        if not rewrites_y_too_early(latest, call):
            calls.setdefault(call, lambda rng: rng)
            latest = call.play(calls[call](rng))
    cluster.run(seed)


@pytest.mark.parametrize("shape", SHAPES)
@given(data=st.data())
def test_any_sequence_of_calls_and_replays(shape, data):
    run_program(data.draw, *SHAPES[shape])


@pytest.mark.parametrize(
    "shape, payload",
    [
        ("small-window-4", NVFP4),
        ("one rank", MXFP8),
        ("uneven", NVFP4),
        ("exact", MXFP8),
        ("long rows", MXFP8),
        ("flat, exact-window-4", NVFP4),
        ("forwarded-window-4", MXFP8),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0]["quantize"],
)
@settings(max_examples=max(2, settings().max_examples // 2))
@given(data=st.data())
def test_any_sequence_in_the_narrow_formats(shape, payload, data):
    num_ranks, config, _, tuning = SHAPES[shape]
    run_program(data.draw, num_ranks, config, [payload], tuning, replies=["fp8"])


@settings(max_examples=max(2, settings().max_examples // 10))
@given(data=st.data())
def test_any_shape(data):
    draw = data.draw
    num_ranks = draw(st.integers(1, 9))
    num_experts = num_ranks + draw(st.integers(0, 70))
    config = Config(
        num_experts,
        draw(st.integers(1, min(num_experts, 32))),
        8 * draw(st.integers(1, 80)),
        draw(st.integers(1, 20)),
        dtype=draw(st.sampled_from(["bfloat16", "float16", "float32"])),
        reduction=draw(st.sampled_from(["partial", "exact"])),
        ranks_per_node=draw(st.none() | st.integers(1, num_ranks)),
        forward=draw(st.booleans()),
    )
    if (window := 2 * draw(st.integers(1, 8))) < config.max_tokens - 2:
        config = samples.with_window(config, num_ranks, window)
    payload = draw(st.sampled_from([PLAIN, FP8]))
    run_program(draw, num_ranks, config, [payload], draw(st.sampled_from([TMA, VECTORS])))


@pytest.mark.parametrize("seed, layout", list(enumerate(samples.LAYOUTS)))
def test_64_ranks(seed, layout):
    config, rng = Config(100, 6, 16, 3), np.random.default_rng(seed)
    cluster = Cluster(config, 64, sms=2)
    tokens = rng.integers(0, 4, 64)
    dispatch = Dispatch(cluster, samples.batch(rng, config, tokens), layout=layout, direct=seed > 0)
    combine = Combine(dispatch)
    for kind in ("uniform", "ragged"):
        dispatch.play(samples.batch(rng, config, tokens, kind))
        combine.play(rng)
    cluster.run(seed)


@settings(max_examples=max(2, settings().max_examples // 5))
@given(data=st.data())
def test_blocks_as_tuned_for_the_gpu(data):
    run_program(data.draw, 3, Config(32, 8, 2880, 5), [FP8], Tuning(), most_calls=3)
