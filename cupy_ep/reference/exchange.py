"""Dispatch and combine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..compilers import untraced
from ..config import Config, geometry_of
from ..plan.checks import check_choice
from ..plan.formats import CASTS, Rows
from ..plan.sizes import experts_of
from ..results import Dispatched, DispatchLayout
from . import formats
from .formats import Array

# Part of a sum: for each token and choice a row or -1, the rows' values, and the choices' weights.
_Term = tuple[Array, Array, Array]
_Rounding = Callable[[Array], Array]


@dataclass(frozen=True)
class _Choices:
    """The top-k choices of all ranks' tokens, one rank after another, each [tokens, top_k]."""

    experts: Array  # -1 for none.
    weights: Array
    first_mention: Array  # The earliest choice of the token that names the same expert.
    summed_weights: Array  # At a first mention, of all mentions.

    @classmethod
    def of(cls, ids: Array, weights: Array, num_experts: int) -> "_Choices":
        experts = np.where((ids >= 0) & (ids < num_experts), ids, -1).astype(np.int32)
        first_mention = (experts[:, :, None] == experts[:, None, :]).argmax(axis=2)
        summed = weights.copy()
        for k in range(ids.shape[1]):
            (repeating,) = np.nonzero(first_mention[:, k] != k)
            summed[repeating, first_mention[repeating, k]] += weights[repeating, k]
        return cls(experts, weights, first_mention, summed)

    def local_ids(self, local: range) -> Array:
        """-1 for other ranks' experts and for repeats."""
        is_first = self.first_mention == np.arange(self.experts.shape[1])
        is_local = (self.experts >= local.start) & (self.experts < local.stop)
        return np.where(is_first & is_local, self.experts - local.start, -1).astype(np.int32)


@dataclass(frozen=True)
class _Handle:
    choices: _Choices
    home: slice  # This rank's tokens among them.
    local: range
    by_rank: bool
    rows: Array  # For each choice its row on this rank, or -1. In the rank layout: in column 0.
    dtype: str


@untraced
def dispatch(
    config: Config,
    x: Sequence[Array],
    topk_idx: Sequence[Array],
    topk_weights: Sequence[Array] | None = None,
    *,
    layout: str = "expert",
    quantize: str | None = None,
    scales: Sequence[Array] | None = None,
    scale_format: str = "float32",
    global_scale: float | Sequence[float] = 1.0,
    expert_alignment: int = 1,
    capacity: int | Sequence[int | None] | None = None,
    num_tokens: Sequence[int] | None = None,
) -> list[Dispatched]:
    """Ids out of range are skipped and rows past `capacity` dropped, without an error."""
    geometry = geometry_of(config, len(x))
    check_choice("quantize", quantize, (None, *CASTS))
    payload, all_scales = np.concatenate(x), None if scales is None else np.concatenate(scales)
    if quantize == "fp8":
        payload, all_scales = formats.quantize(payload, scale_format)
    elif quantize == "mxfp8":
        payload, all_scales = formats.quantize_mxfp8(payload)
    elif quantize == "nvfp4":
        each = map(formats.quantize_nvfp4, x, np.broadcast_to(global_scale, len(x)))
        payload, all_scales = map(np.concatenate, zip(*each, strict=True))

    lengths = [len(tokens) for tokens in x]
    ranks = np.repeat(np.arange(len(x)), lengths)
    tokens = np.concatenate([np.arange(length) for length in lengths])
    ids = np.concatenate(topk_idx)
    if num_tokens is not None:
        ids = np.where((tokens < np.repeat(num_tokens, lengths))[:, None], ids, -1)
    weights = np.ones(ids.shape) if topk_weights is None else np.concatenate(topk_weights)
    choices = _Choices.of(ids, weights.astype(np.float32), config.num_experts)
    sources = (ranks * config.max_tokens + tokens).astype(np.int32)

    results = []
    for rank in range(len(x)):
        own_capacity = capacity[rank] if isinstance(capacity, Sequence) else capacity
        shape = Rows.choose(geometry, rank, layout, expert_alignment, own_capacity)
        local = geometry.local_experts(rank)
        local_ids = choices.local_ids(local)
        rows, counts, offsets = _place(local_ids, len(local), shape)
        token, k = np.nonzero(rows >= 0)
        to = rows[token, k]

        local_weights = np.where(local_ids >= 0, choices.summed_weights, np.float32(0))
        senders, by_rank = ranks[(local_ids >= 0).any(axis=1)], layout == "rank"
        home = slice(sum(lengths[:rank]), sum(lengths[: rank + 1]))
        results.append(
            Dispatched(
                x=_spread(payload[token], to, shape),
                scales=None if all_scales is None else _spread(all_scales[token], to, shape),
                counts=counts,
                offsets=offsets,
                num_rows=np.array([len(to)], np.int32),
                source=_spread(sources[token], to, shape, -1),
                source_counts=np.bincount(senders, minlength=len(x)).astype(np.int32),
                topk_idx=_spread(local_ids[token], to, shape, -1) if by_rank else None,
                topk_weights=_spread(local_weights[token if by_rank else (token, k)], to, shape),
                handle=_Handle(choices, home, local, by_rank, rows, config.dtype),
            )
        )
    return results


def _place(local_ids: Array, num_local: int, shape: Rows) -> tuple[Array, Array, Array | None]:
    """The row of each choice, the counts and the offsets."""
    rows = np.full(local_ids.shape, -1)
    counts = np.bincount(local_ids[local_ids >= 0], minlength=num_local)
    if shape.layout == "rank":
        arrivals = np.nonzero((local_ids >= 0).any(axis=1))[0][: shape.capacity]
        rows[arrivals, 0] = np.arange(len(arrivals))
        return rows, counts.astype(np.int32), None

    spans = counts + -counts % shape.alignment
    if shape.layout == "batched":
        spans = np.full(num_local, shape.shape[1])
    offsets = np.concatenate([[0], np.cumsum(spans)])
    for expert in np.nonzero(counts)[0]:
        rows[local_ids == expert] = offsets[expert] + np.arange(counts[expert])
    rows[rows >= shape.capacity] = -1
    counts = np.clip(shape.capacity - offsets[:-1], 0, counts)
    return rows, counts.astype(np.int32), np.minimum(offsets, shape.capacity).astype(np.int32)


def _spread(values: Array, rows: Array, shape: Rows, unused: int = 0) -> Array:
    result = np.zeros((shape.capacity, *values.shape[1:]), values.dtype)
    if unused:
        result[...] = unused
    result[rows] = values
    return result.reshape(*shape.shape, *values.shape[1:])


@untraced
def combine(
    config: Config,
    y: Sequence[Array],
    handle: Sequence[Any],
    *,
    topk_weights: Sequence[Array] | None = None,
    bias: Sequence[Array | tuple[Array, ...]] | None = None,
    weighted: bool = True,
    quantize: str | None = None,
) -> list[Array]:
    """Sums in float32, in the kernels' order. `handle` holds those of this module's `dispatch`."""
    check_choice("quantize", quantize, (None, "fp8"))
    choices: _Choices = handle[0].choices

    def sent(rows: Array) -> Array:
        return formats.as_fp8_reply(rows) if quantize else rows.astype(config.dtype)

    if not weighted:
        if topk_weights is not None:
            raise ValueError("topk_weights must be None with weighted=False")
        once = (choices.first_mention == np.arange(config.top_k)).astype(np.float32)
        choices = replace(choices, weights=once, summed_weights=once)
        handle = [replace(own, choices=choices) for own in handle]
    outputs = [rows.reshape(-1, config.hidden) for rows in y]
    if config.reduction == "exact" and not handle[0].by_rank:
        weights = choices.weights if topk_weights is None else np.concatenate(topk_weights)
        rows = [np.take_along_axis(h.rows, choices.first_mention, axis=1) for h in handle]
        terms = [(own, sent(out), weights) for own, out in zip(rows, outputs, strict=True)]
    elif topk_weights is not None:
        raise ValueError("topk_weights needs reduction='exact' and the expert or batched layout")
    else:
        terms = [
            _partial_sums(config, h, out, sent) for h, out in zip(handle, outputs, strict=True)
        ]
        if (geometry := geometry_of(config, len(y))).relays_sum:
            terms = [
                term
                for node in geometry.nodes.spans
                for term in _relayed(config, handle, terms, node, sent)
            ]
    total = _sum(config, terms)

    results = [total[h.home] for h in handle]
    for result, biases in zip(results, bias or (), strict=False):
        for one in biases if isinstance(biases, tuple) else (biases,):
            result += one.astype(np.float32)
    return [result.astype(config.dtype) for result in results]


def _partial_sums(config: Config, handle: _Handle, y: Array, sent: _Rounding) -> _Term:
    """A rank's rounded sum for each token, as a term at the token's first choice on that rank."""
    is_local = handle.choices.local_ids(handle.local) >= 0
    (arrivals,) = np.nonzero(is_local.any(axis=1))
    ones = np.ones(is_local.shape, np.float32)
    weights = ones if handle.by_rank else handle.choices.summed_weights
    sums = np.zeros((len(arrivals), config.hidden), np.float32)
    for k in range(config.top_k):
        _add(sums, y, handle.rows[arrivals, k], weights[arrivals, k])
    rows = np.full(is_local.shape, -1)
    rows[arrivals, is_local[arrivals].argmax(axis=1)] = np.arange(len(arrivals))
    return rows, sent(sums), ones


def _relayed(
    config: Config, handle: Sequence[Any], terms: list[_Term], node: range, sent: _Rounding
) -> list[_Term]:
    """A node's terms as the homes get them: one rounded sum for a token from another node."""
    ours = [terms[rank] for rank in node]
    is_near = np.zeros((len(ours[0][0]), 1), bool)
    is_near[handle[node[0]].home.start : handle[node[-1]].home.stop] = True
    is_summed = np.any([rows >= 0 for rows, _, _ in ours], axis=0) & ~is_near
    (tokens,) = np.nonzero(is_summed.any(axis=1))
    rows = np.full(is_summed.shape, -1)
    rows[tokens, is_summed[tokens].argmax(axis=1)] = tokens
    relayed = rows, sent(_sum(config, ours)), ours[0][2]
    return [relayed, *((np.where(is_near, rows, -1), sums, ones) for rows, sums, ones in ours)]


def _sum(config: Config, terms: list[_Term]) -> Array:
    total = np.zeros((len(terms[0][0]), config.hidden), np.float32)
    for k in range(config.top_k):
        for rows, values, weights in terms:
            _add(total, values, rows[:, k], weights[:, k])
    return total


def _add(total: Array, values: Array, rows: Array, weights: Array) -> None:
    (tokens,) = np.nonzero(rows >= 0)
    # The product is exact in float64, which stands in for a fused multiply-add.
    total[tokens] = total[tokens] + weights[tokens, None] * values[rows[tokens]].astype(np.float64)


@untraced
def combine_weights(config: Config, values: Sequence[Array], handle: Sequence[Any]) -> list[Array]:
    """Each choice gets the number of its row, or 0 if it has none."""
    choices: _Choices = handle[0].choices
    total = np.zeros((len(choices.experts), config.top_k), np.float32)
    for own, numbers in zip(handle, values, strict=True):
        token, k = np.nonzero(own.choices.local_ids(own.local) >= 0)
        rows = own.rows[token, 0 if own.by_rank else k]
        token, k, rows = token[rows >= 0], k[rows >= 0], rows[rows >= 0]
        total[token, k] = numbers[rows, k] if own.by_rank else numbers.ravel()[rows]
    total = np.take_along_axis(total, choices.first_mention, axis=1)
    return [total[own.home] for own in handle]


@untraced
def get_dispatch_layout(
    topk_idx: Array, num_experts: int, num_ranks: int, ranks_per_node: int | None = None
) -> DispatchLayout:
    """For one rank's ids."""
    chosen = np.zeros((len(topk_idx), num_experts), bool)
    token, k = np.nonzero((topk_idx >= 0) & (topk_idx < num_experts))
    chosen[token, topk_idx[token, k]] = True
    first_experts = [experts_of(rank, num_ranks, num_experts).start for rank in range(num_ranks)]
    in_rank = np.logical_or.reduceat(chosen, first_experts, axis=1)
    first_ranks = np.arange(0, num_ranks, ranks_per_node or num_ranks)
    in_node = np.logical_or.reduceat(in_rank, first_ranks, axis=1)
    return DispatchLayout(
        tokens_per_rank=in_rank.sum(axis=0, dtype=np.int32),
        tokens_per_node=in_node.sum(axis=0, dtype=np.int32),
        tokens_per_expert=chosen.sum(axis=0, dtype=np.int32),
        token_in_rank=in_rank,
    )
