"""The router, the experts and a whole layer."""

from typing import Any

import ml_dtypes
import numpy as np

from ..compilers import untraced
from ..experts import Experts
from ..plan.checks import check_choice
from ..plan.experts import HALF_DTYPES
from ..plan.sizes import SCALE_CHANNELS
from ..results import Dispatched
from ..router import Router
from .formats import Array, as_fp8_reply, dequantize, quantize


@untraced
def route(x: Array, weight: Array, top_k: int, **options: Any) -> tuple[Array, Array]:
    """`Router(weight, top_k, **options)(x)`."""
    return _route(x, Router(weight, top_k, **options))


def _route(x: Array, router: Router) -> tuple[Array, Array]:
    logits = x.astype(np.float32) @ router.weight.astype(np.float32).T
    if router.logit_bias is not None:
        logits += router.logit_bias
    if router.scoring == "sigmoid":
        scores = _sigmoid(logits)
    else:
        scores = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)

    biased = scores if router.bias is None else scores + router.bias
    size = len(router.weight) // router.num_groups
    two_best = -np.sort(-biased.reshape(len(x), router.num_groups, size), axis=2)[:, :, :2]
    group_places = np.argsort(-two_best.sum(axis=2), axis=1, kind="stable").argsort(axis=1)
    is_out_of_play = np.repeat(group_places >= router.top_groups, size, axis=1)
    # Stable, so ties go to the lower id. NaN sorts last.
    ids = np.lexsort((-biased, is_out_of_play), axis=1)[:, : router.top_k]
    weights = np.take_along_axis(scores, ids, axis=1)
    if router.normalize:
        weights /= weights.sum(axis=1, keepdims=True) + np.float32(1e-20)
    return ids.astype(np.int32), weights * np.float32(router.scale)


@untraced
def swiglu(got: Dispatched, gate_up: Array, down: Array, **options: Any) -> Array:
    """`cupy_ep.experts.swiglu`, rounding where it does."""
    experts, x = Experts(gate_up, down, **options), got.x.reshape(-1, got.x.shape[-1])
    dtypes = down.dtype.name, x.dtype.name, getattr(got.handle, "dtype", None)
    y = np.zeros(x.shape, next((one for one in dtypes if one in HALF_DTYPES), "bfloat16"))
    for expert, (first, count) in enumerate(zip(got.offsets, got.counts, strict=False)):
        rows = slice(first, first + count)
        if got.scales is None:
            values = _as_operand(x[rows], experts)
        else:
            values = dequantize(x[rows], got.scales.reshape(len(x), got.scales.shape[-1])[rows])
            if experts.down_scales is None:
                values = _as_operand(values, experts)
        y[rows] = _feed_forward(values, experts, expert)
    return y.reshape(got.x.shape)


@untraced
def moe(
    x: Array,
    router: Router,
    experts: Experts,
    shared: Experts | None = None,
    *,
    topk_idx: Array | None = None,
    topk_weights: Array | None = None,
    combine_quantize: str | None = None,
) -> Array:
    """`MoE` with all experts, on any rank's tokens. It rounds as an exact reduction does."""
    ids, weights = _route(x, router) if topk_idx is None else (topk_idx, topk_weights)
    weights = np.ones(ids.shape, np.float32) if weights is None else weights
    weights = np.where(is_valid := (ids >= 0) & (ids < len(router.weight)), weights, 0)
    outputs, rows = np.zeros((*ids.shape, x.shape[1]), x.dtype), _as_operand(x, experts)
    for expert in np.unique(ids[is_valid]):
        tokens, choices = np.nonzero(ids == expert)
        outputs[tokens, choices] = _feed_forward(rows[tokens], experts, expert)
    check_choice("combine_quantize", combine_quantize, (None, "fp8"))
    outputs = as_fp8_reply(outputs) if combine_quantize else outputs
    total = np.zeros(x.shape, np.float32)
    for k in range(router.top_k):
        total += weights[:, k, None] * outputs[:, k].astype(np.float32)
    if shared is not None:
        total += _feed_forward(_as_operand(x, shared), shared, 0).astype(x.dtype).astype(np.float32)
    return total.astype(x.dtype)


def _feed_forward(rows: Array, experts: Experts, expert: int) -> Array:
    both = _linear(rows, experts.gate_up, experts.gate_up_scales, experts.gate_up_bias, expert)
    gate, up = np.split(both, 2, axis=1)
    if experts.limit is None:
        gated = gate * _sigmoid(gate) * up
    else:
        gate, up = np.minimum(gate, experts.limit), np.clip(up, -experts.limit, experts.limit)
        gated = gate * _sigmoid(1.702 * gate) * (up + 1)
    between = _as_operand(gated, experts)
    return _linear(between, experts.down, experts.down_scales, experts.down_bias, expert)


def _linear(rows: Array, weights: Array, scales: Any, bias: Any, expert: int) -> Array:
    matrix = weights[expert]
    if scales is not None:
        by_row = np.repeat(scales[expert], SCALE_CHANNELS, axis=0)[: len(matrix)]
        matrix = dequantize(matrix.view(ml_dtypes.float8_e4m3fn), by_row)
    sums = rows @ matrix.astype(np.float32).T
    return sums if bias is None else sums + bias[expert].astype(np.float32)


def _as_operand(values: Array, experts: Experts) -> Array:
    """Rounded to the weights' format, as float32."""
    if experts.down_scales is None:
        return values.astype(experts.down.dtype).astype(np.float32)
    return dequantize(*quantize(values))


def _sigmoid(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-values))
