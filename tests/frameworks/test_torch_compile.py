"""cupy_ep.torch, Router and MoE under torch.compile, and what the other calls do there."""

import copy
import dataclasses
from functools import partial

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from tests import compare
from tests.host.support import small_config, to_gpu
from tests.host.test_moe import SHAPE, sample_layer, sample_tokens

from .layers import HIDDEN, LAYERS, Problem, calls_a_layer, calls_so_far, config, experts

torch = pytest.importorskip("torch")

from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts  # noqa: E402

import cupy_ep.torch  # noqa: E402

# All of tracing and autograd, without the seconds that Inductor's kernels take to build.
QUICK = "aot_eager"


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


def layer(buffer, x, ids, weights, matrices, **options):
    got = ep.torch.dispatch(buffer, x, ids, weights, **options)
    numbers = torch.arange(got.source.numel(), device=x.device)
    return x + ep.torch.combine(buffer, experts(torch, got, matrices, numbers), got)


def model(layer, x, weights, matrices, ids):
    for number in range(LAYERS):
        x = layer(x, ids[number], weights[number], matrices[number])
    return x


def tensor(array, device):
    if array.dtype == "bfloat16":
        return tensor(array.view("int16"), device).view(torch.bfloat16)
    return torch.from_numpy(array).to(device)


def on_host(tensor):
    return tensor.detach().float().cpu().numpy()


def check_step(step, buffer, device, tokens, rank=0, seed=0):
    whole = Problem.draw(tokens, seed)
    own = Problem(*(tensor(one, device) for one in whole.of_rank(buffer, tokens, rank)))
    leaves = [one.requires_grad_() for one in own[:3]]
    out = step(*leaves, own.ids)
    gradients = torch.autograd.grad(out, leaves, own.out_gradient)
    whole.solved().of_rank(buffer, tokens, rank).assert_is(on_host(out), map(on_host, gradients))


def train(group, device, mode, all_tokens):
    with ep.Buffer(group, config()) as buffer:
        step = torch.compile(partial(model, partial(layer, buffer)), fullgraph=True, mode=mode)
        for seed, tokens in enumerate(all_tokens):
            before = calls_so_far(buffer)
            check_step(step, buffer, device, tokens, group.rank, seed)
            assert calls_so_far(buffer) - before == calls_a_layer(buffer) * LAYERS
    return torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_three_layers_in_one_graph_equal_dense_ones(spawn, device):
    spawn(train, 2, device, None, [[24, 7]] * 2)


@pytest.mark.gpu
def test_replays_of_reduce_overhead_follow_the_routing(spawn, device):
    assert spawn(train, 2, device, "reduce-overhead", [[24, 7]] * 5) == [0, 0]


def train_in_every_way(group, device):
    ways = [
        ({}, {"layout": "rank"}, False),
        ({"reduction": "exact"}, {"layout": "batched"}, False),
        ({}, {"expert_alignment": 4, "capacity": 72}, True),
        ({}, {"sync": True}, False),
    ]
    for changes, options, has_checkpoints in ways:
        with ep.Buffer(group, config(**changes)) as buffer:
            one = partial(layer, buffer, **options)
            one = partial(checkpoint, one, use_reentrant=False) if has_checkpoints else one
            step, is_whole = partial(model, one), "sync" not in options
            # Ranks need not agree on whether to compile, unless they recompute.
            if group.rank == 0 or has_checkpoints:
                step = torch.compile(step, fullgraph=is_whole, backend=QUICK)
            check_step(step, buffer, device, [9, 24], group.rank)
            assert calls_so_far(buffer) == calls_a_layer(buffer) * LAYERS
        torch.compiler.reset()


def test_layouts_checkpoints_and_a_rank_that_does_not_compile(spawn, device):
    spawn(train_in_every_way, 2, device)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_an_eager_checkpoint_makes_the_exchanges_again(alone, device, use_reentrant):
    whole = Problem.draw([9])
    own = Problem(*(tensor(one, device) for one in whole))
    leaves = [one.requires_grad_() for one in own[:3]]
    one = partial(checkpoint, partial(layer, alone), use_reentrant=use_reentrant)
    (out := model(one, *leaves, own.ids)).backward(own.out_gradient)
    whole.solved().assert_is(on_host(out), [on_host(leaf.grad) for leaf in leaves])
    assert calls_so_far(alone) == 7 * LAYERS


def test_a_changing_token_count_compiles_twice(alone, device):
    counter = CompileCounterWithBackend(QUICK)
    step = torch.compile(partial(model, partial(layer, alone)), fullgraph=True, backend=counter)
    for tokens in (5, 9, 24, 2, 17):
        check_step(step, alone, device, [tokens], seed=tokens)
    assert counter.frame_count == 2


def test_a_selective_checkpoint_keeps_the_results_of_its_exchanges(alone, device):
    policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])
    one = partial(checkpoint, partial(layer, alone), use_reentrant=False, context_fn=policy)
    check_step(
        torch.compile(partial(model, one), fullgraph=True, backend=QUICK), alone, device, [9]
    )
    assert calls_so_far(alone) == 5 * LAYERS


def test_a_memory_budget_is_refused(alone, device):
    step = torch.compile(partial(model, partial(layer, alone)), fullgraph=True, backend=QUICK)
    with (
        torch._functorch.config.patch(activation_memory_budget=0.5),
        pytest.raises(RuntimeError, match="activation_memory_budget must be 1"),
    ):
        check_step(step, alone, device, [9])


def test_the_batched_layout_with_every_size_dynamic(alone, device):
    def step(*inputs):
        return model(partial(layer, alone, layout="batched"), *inputs)

    check_step(torch.compile(step, fullgraph=True, dynamic=True, backend=QUICK), alone, device, [9])


def test_a_forward_mode_gradient_is_refused(alone, device):
    x, ids, weights = inputs_of(device)
    with pytest.raises(ep.Error, match="no forward-mode gradients"):
        torch.func.jvp(lambda x: ep.torch.dispatch(alone, x, ids, weights).x, (x,), (x,))


def test_a_copy_of_a_router_has_its_own_weights(device):
    x, weight = inputs_of(device)[0], np.eye(6, HIDDEN, dtype="float32")
    router = ep.Router(to_gpu(weight), 1)
    other = copy.deepcopy(router, {id(router.weight): to_gpu(-weight)})
    ids, _ = torch.compile(lambda x: other(x), fullgraph=True, backend=QUICK)(x)
    assert ids[:, 0].tolist() == x[:, :6].argmin(1).tolist()


def inputs_of(device, tokens=9):
    x, weights, _, ids, _ = (tensor(one, device) for one in Problem.draw([tokens]))
    return x, ids[1], weights[1]


def crossed_calls(group, device):
    """Only the order of the program says which of two dispatches is first."""

    def step(x, ids):
        ep.torch.dispatch(buffer, 5 * x, ids)  # Nothing here needs it, but the peer makes it.
        late, early = (ep.torch.dispatch(buffer, one, ids) for one in ((x + 1).exp().log(), x))
        return [ep.torch.combine(buffer, got.x, got) for got in (early, late)]

    with ep.Buffer(group, config()) as buffer:
        x, ids, _ = inputs_of(device)
        early, late = (step if group.rank else torch.compile(step, fullgraph=True))(x, ids)
        assert calls_so_far(buffer) == 5
    torch.testing.assert_close([early, late], [2 * x, 2 * (x + 1)])


def test_calls_are_neither_dropped_nor_reordered(spawn, device):
    spawn(crossed_calls, 2, device)


def test_only_gradients_that_are_needed_are_exchanged(alone, device):
    def step(x, ids, weights, factor):
        got = ep.torch.dispatch(alone, x, ids, weights)
        return ep.torch.combine(alone, got.x * factor, got)

    for run in (step, torch.compile(step, fullgraph=True, backend=QUICK)):
        before, (x, ids, weights) = calls_so_far(alone), inputs_of(device)
        factor = torch.ones((), device=device, requires_grad=True)
        run(x, ids, weights, factor).sum().backward()
        torch.testing.assert_close(factor.grad, (x.sum(1) * weights.sum(1)).sum())
        assert calls_so_far(alone) - before == 3


@pytest.mark.parametrize("way", ["replace", "in place", "foreach"])
def test_weights_that_change_after_the_dispatch_count(alone, device, way):
    @torch.compile(fullgraph=True, backend=QUICK)
    def step(x, ids, weights):
        got = ep.torch.dispatch(alone, x, ids, weights)
        if way == "in place":
            got.topk_weights.mul_(2)
        elif way == "foreach":
            torch._foreach_mul_([got.topk_weights], 2)
        else:
            got = dataclasses.replace(got, topk_weights=2 * got.topk_weights)
        return ep.torch.combine(alone, got.x, got)

    x, ids, weights = inputs_of(device)
    with torch.inference_mode():
        torch.testing.assert_close(step(x, ids, weights), 2 * x * weights.sum(1, keepdim=True))
    step(x, ids, weights.requires_grad_()).sum().backward()
    torch.testing.assert_close(weights.grad, 2 * x.sum(1, keepdim=True).expand(-1, 2))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast_and_fp8_with_a_straight_through_gradient(device, is_compiled):
    def step(x, ids, weights):
        with torch.autocast(device, torch.bfloat16):
            got = ep.torch.dispatch(cluster.buffers[0], x, ids, weights, quantize="fp8")
            return got.x, ep.torch.combine(cluster.buffers[0], got.x.float(), got)

    x, ids, _ = inputs_of(device)
    weights = torch.full(ids.shape, 2.0, device=device, dtype=torch.bfloat16, requires_grad=True)
    with ep.LocalCluster(config(dtype="bfloat16"), 1) as cluster:
        run = torch.compile(step, fullgraph=True, backend=QUICK) if is_compiled else step
        rows, out = run(x.requires_grad_(), ids, weights)
        out.sum().backward()
        cluster.check()
    arrived = reference.dequantize(*reference.quantize(on_host(x).astype("bfloat16")))
    arrived = arrived.astype("bfloat16").astype("float32")
    assert out.dtype == torch.bfloat16
    assert (rows[ids.numel() :] == 0).all()
    np.testing.assert_array_equal(on_host(out), 4 * arrived)
    np.testing.assert_array_equal(on_host(x.grad), np.full((9, HIDDEN), 4))
    np.testing.assert_allclose(on_host(weights.grad)[:, 0], arrived.sum(1), rtol=2**-7)


@pytest.mark.parametrize("layout", ["expert", "rank", "batched"])
def test_opcheck(alone, device, layout):
    ops, name = torch.ops.cupy_ep, alone._endpoint.name
    x, ids, weights = inputs_of(device)
    given = x.requires_grad_(), ids, weights.requires_grad_(), name, layout, 1, None, None, False
    untraced = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(ops.dispatch, (*given, True), test_utils=untraced)
    # The last check compares two calls' results, but a handle holds the number of its call.
    with torch.library._scoped_library("tests", "DEF") as library:
        schema = str(ops.dispatch.default._schema).removeprefix("cupy_ep::")
        library.define(schema.replace("(Tensor, ", "("))
        library.impl("dispatch", lambda *all: ops.dispatch(*all)[:-1], "CompositeImplicitAutograd")
        torch.library.opcheck(torch.ops.tests.dispatch, (*given, True))

    rows, row_weights, *_, source, _, handle = (one.detach() for one in ops.dispatch(*given, True))
    routed = handle, name, layout, 1, source.numel(), len(x), True
    torch.library.opcheck(ops.combine_weights, (row_weights, *routed))
    is_weighted = layout != "rank"
    kept = rows if is_weighted else None
    torch.library.opcheck(
        ops.combine_backward, (x.detach(), kept, row_weights if is_weighted else None, *routed)
    )
    row_weights = row_weights.requires_grad_() if is_weighted else None
    torch.library.opcheck(ops.combine, (rows.requires_grad_(), row_weights, *routed))
    alone.check()


def test_opcheck_of_the_router_and_the_layer(device):
    shape = small_config(**SHAPE)
    with ep.LocalCluster(shape, 1) as cluster:
        moe = ep.MoE(cluster.buffers[0], *sample_layer(shape))
        x, router = tensor(sample_tokens(shape, 9, 0), device), moe.router
        routing = x, None, None, None, router._name, *router._rule, True
        torch.library.opcheck(torch.ops.cupy_ep.route, routing)
        weights = [None] * len(moe._weights)
        torch.library.opcheck(torch.ops.cupy_ep.moe, (x, *[None] * 3, weights, moe._name, True))


def as_tensors(part, device):
    own = {k: tensor(v, device) for k, v in vars(part).items() if isinstance(v, np.ndarray)}
    return dataclasses.replace(part, **own)


def infer(group, device, mode):
    shape = small_config(**SHAPE, timeout=240)
    first, second = sample_layer(shape), sample_layer(shape, shared={}, seed=1)
    with ep.Buffer(group, shape) as buffer:
        ours = ep.MoE(buffer, *first)
        theirs = ep.MoE(buffer, *(as_tensors(part, device) for part in second))

        @torch.compile(fullgraph=True, mode=mode)
        def step(x):
            return ours(x, *theirs.router(x)), theirs(-x), ours.router(x)[0]

        for seed, tokens in enumerate((40, 9, 9, 9, 9)):
            x = sample_tokens(shape, tokens - group.rank, seed + 9 * group.rank)
            with torch.inference_mode():
                mixed, plain, ids = map(on_host, step(tensor(x, device)))
            theirs_ids, weights = reference.route(x, second[0].weight, shape.top_k)
            wanted = reference.moe(x, *first, topk_idx=theirs_ids, topk_weights=weights)
            compare.rows_are_near(mixed, wanted)
            compare.rows_are_near(plain, reference.moe(-x, *second))
            np.testing.assert_array_equal(ids, reference.route(x, first[0].weight, shape.top_k)[0])
        buffer.check()
    return torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_routers_and_layers_in_one_graph(spawn, device):
    assert spawn(infer, 2, device, "reduce-overhead" if device == "cuda" else None) == [0, 0]


def test_a_layer_refuses_to_cut_gradients_off(device):
    shape = small_config(**SHAPE)
    with ep.LocalCluster(shape, 1) as cluster:
        moe = ep.MoE(cluster.buffers[0], *sample_layer(shape))
        x = tensor(sample_tokens(shape, 9, 0), device).requires_grad_()
        for call in (moe, moe.router):
            with pytest.raises(ValueError, match="x must not require grad"):
                torch.compile(lambda x, call=call: call(2 * x), backend=QUICK)(x)


def native_calls(buffer, x, ids):
    def allocator(shape, dtype):
        return x.new_empty(shape, dtype=getattr(torch, dtype))

    got = buffer.start_dispatch(2 * x, ids, allocator=allocator).wait()
    out = buffer.combine(got.x + 1, got.handle, allocator=allocator)
    layout = ep.get_dispatch_layout(ids, buffer.config.num_experts, 1, allocator=allocator)
    buffer.check()
    return out + layout.tokens_per_rank


def test_other_calls_break_the_graph_or_say_what_to_use(alone, device):
    x, ids, _ = inputs_of(device)
    out = torch.compile(native_calls, backend=QUICK)(alone, x, ids)
    torch.testing.assert_close(out, 2 * (2 * x + 1) + len(x))
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"those of cupy_ep\.torch"):
        torch.compile(native_calls, fullgraph=True, backend=QUICK)(alone, x, ids)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="pass capacity="):
        torch.compile(lambda: ep.torch.dispatch(alone, x, ids, sync=True).x, fullgraph=True)()
