"""The plan of a whole layer: router, dispatch, experts and combine, piece by piece.

A rank does not know the others' numbers of tokens. So the pieces follow from `max_tokens` alone,
and the scratch holds the most rows that one piece can bring.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

from .checks import check_array
from .codes import Zeroing
from .exchange import Destination, Planner, Sums
from .experts import EXPERT_ARRAYS, HALF_DTYPES, FeedForward
from .formats import ArraySpec, Payload, ResultFormat, Rows
from .gemm import Activations, Groups, Hardware
from .kernels import Kernel, Launch, Overlap, Phase
from .plans import Description, Operands, Operation, Plan
from .replicas import ASSIGN_SLOTS, Replicas
from .router import ROUTER_ARRAYS, Routing, Rule
from .sizes import CACHE_LINE_BYTES, ceil_div, round_up
from .steps import WHOLE_CALL, Schedule
from .structs import Address
from .tokens import Tokens

DEFAULT_SCRATCH_BYTES = 3 << 30
# From so many tokens on, two pieces each keep the GEMMs busy, and one's exchange can be hidden.
_OVERLAP_FROM_TOKENS = 2048
# An exchange beside a GEMM gets one SM in so many.
_SMS_FOR_ONE_OF_EXCHANGE = 8


class Recipe(NamedTuple):
    """All that makes a layer, besides its arrays."""

    rule: Rule
    limit: float | None
    shared_limit: float | None
    max_scratch_bytes: int
    has_fp8_replies: bool


class Layer:
    """A rank's checked weights, and where all else lies in the scratch.

    Attributes:
        piece_tokens, pieces: The same on every rank.
    """

    def __init__(self, operands: Operands, planner: Planner, recipe: Recipe) -> None:
        self.planner, self.geometry = planner, (geometry := planner.geometry)
        hidden, dtype, local = geometry.hidden, geometry.dtype, geometry.local_experts(planner.rank)
        if dtype not in HALF_DTYPES:
            raise TypeError(f"the buffer's dtype must be bfloat16 or float16, got {dtype}")
        self.routing = Routing.of(operands, "router.", recipe.rule, dtype)
        matrix = self.routing.matrix
        (num_experts,) = operands.required("load").shape
        check_array("router.weight", matrix, (num_experts, hidden), (matrix.dtype,))
        # Kernels add to `load`, but nothing else touches it before the GPU is idle.
        table, load = operands.input("table"), operands.input("load")
        self.replicas = Replicas(num_experts, geometry.num_experts, table, load, planner.rank)
        self.has_fp8_replies = recipe.has_fp8_replies
        if recipe.rule.top_k != geometry.top_k:
            raise ValueError(
                f"router.top_k must be the buffer's, {geometry.top_k}, got {recipe.rule.top_k}"
            )

        has_all = operands.required("experts.down").shape[:1] == (geometry.num_experts,)
        held = (geometry.num_experts, local.start) if has_all else (len(local), 0)
        self.experts = FeedForward.of(operands, "experts.", hidden, dtype, recipe.limit, *held)
        self.signature = operands.input("signature", (1,), ("int32",))
        self.shared = None
        if any(name.startswith("shared.") for name in operands.given):
            self.shared = FeedForward.of(operands, "shared.", hidden, dtype, recipe.shared_limit, 1)
        self.payload = Payload.choose(
            geometry, None, None, "fp8" if self.experts.is_fp8 else None, "float32"
        )

        self.pieces = self._fewest_pieces(recipe.max_scratch_bytes)
        self.piece_tokens = ceil_div(geometry.max_tokens, self.pieces)
        sizes = self._region_bytes(self.piece_tokens)
        *starts, self.scratch_bytes = accumulate(sizes.values(), initial=0)
        self.offsets = dict(zip(sizes, starts, strict=True))

    def most_arrivals(self, tokens: int) -> int:
        return self.geometry.num_ranks * tokens

    def most_rows(self, tokens: int) -> int:
        """If every token of every rank chooses as many of one rank's experts as it can."""
        geometry = self.geometry
        return geometry.num_ranks * tokens * min(geometry.top_k, geometry.most_local_experts)

    def _fewest_pieces(self, max_bytes: int) -> int:
        most = self.geometry.max_tokens

        def needed(tokens: int) -> int:
            return sum(self._region_bytes(tokens).values())

        if not (tokens := bisect_right(range(1, most + 1), max_bytes, key=needed)):
            raise ValueError(f"max_scratch_bytes must be at least {needed(1)}, got {max_bytes}")
        hides_exchange = self.geometry.num_ranks > 1 and most >= _OVERLAP_FROM_TOKENS
        return max(ceil_div(most, tokens), 1 + hides_exchange)

    def _region_bytes(self, tokens: int) -> dict[str, int]:
        """Nothing here may depend on the rank or its GPU, or ranks would cut different pieces."""
        geometry, rows = self.geometry, self.most_rows(tokens)
        arrivals = self.most_arrivals(tokens)
        sizes = {
            "logits": self.routing.scratch_bytes(tokens),
            "topk_idx": 4 * tokens * geometry.top_k,
            "topk_weights": 4 * tokens * geometry.top_k,
            "x": arrivals * self.payload.row_bytes,
            "scales": arrivals * self.payload.scale_bytes,
            "source": 4 * rows,
            "num_rows": 4,
            "between": self.experts.scratch_bytes(rows),
            "y": rows * geometry.row_bytes,
        }
        if self.shared:
            sizes["shared.x"] = self.shared.is_fp8 * tokens * geometry.row_bytes
            sizes["shared.between"] = self.shared.scratch_bytes(tokens)
        # A piece's dispatch runs while the piece before still needs these.
        for half in range(2):
            sizes[f"handle{half}"] = self.planner.most_handle_bytes(rows)
            sizes[f"counts{half}"] = sizes[f"offsets{half}"] = 4 * (geometry.most_local_experts + 1)
        return {name: round_up(nbytes, CACHE_LINE_BYTES) for name, nbytes in sizes.items()}


class _Piece:
    """Each step's launches, for one piece of a call's tokens. It may have none of this rank's."""

    def __init__(
        self, layer: Layer, number: int, batch: Tokens, out: Address, scratch: Address
    ) -> None:
        self._layer, self._geometry = layer, (geometry := layer.geometry)
        first = min(number * layer.piece_tokens, batch.rows)
        self._at = at = {name: scratch + offset for name, offset in layer.offsets.items()}
        at |= {name: at[f"{name}{number % 2}"] for name in ("handle", "counts", "offsets")}
        self._out = out + first * geometry.row_bytes
        self._given = given = batch.part(geometry, first, layer.piece_tokens)
        weights = given.weights if given.ids else at["topk_weights"]
        self.tokens = given._replace(ids=at["topk_idx"], ids_are_wide=False, weights=weights)
        capacity = layer.most_rows(layer.piece_tokens)
        arrivals = layer.most_arrivals(layer.piece_tokens)
        self._form = ResultFormat(layer.payload, Rows("indexed", 1, (arrivals,), capacity))

    def route(self, hardware: Hardware) -> list[Launch]:
        """They give each token its slots."""
        layer = self._layer
        if self._given.ids:
            return layer.replicas.assign(self._given, self._geometry.top_k, self.tokens.ids)
        return layer.routing.launches(hardware, self.tokens, self._at["logits"], layer.replicas)

    def dispatch(self, schedule: Schedule, planner: Planner, pauses: bool = False) -> list[Phase]:
        """If it `pauses`, its first phase waits for no peer."""
        layer, tokens, path = self._layer, self.tokens, planner.path("dispatch", "indexed")
        to = Destination(self._form, self._at, self._at["handle"], Zeroing.GAPS)
        to = to._replace(agreed=(layer.pieces, layer.piece_tokens), layer_signature=layer.signature)
        first, rest = planner.dispatch_steps(schedule, path, layer.payload, tokens.rows, pauses)
        phases = planner.dispatch(schedule, path, first + rest, tokens, to, opens=True, closes=True)
        return [[*planner.number_tokens(tokens, to), *phases[0]], *phases[1:]]

    def shared_experts(self, hardware: Hardware) -> list[Launch]:
        """They write to `out`, which the combine then takes as its bias."""
        shared, count = self._layer.shared, self.tokens.rows
        if not (shared and count):
            return []
        groups, x = Groups.dense(count), Activations(self.tokens.x, count, self._geometry.row_bytes)
        casts, x = shared.cast_rows(hardware, groups, x, self._at["shared.x"])
        return casts + shared.launches(
            hardware, groups, x, self._at["shared.between"], self._out, count
        )

    def experts(self, hardware: Hardware) -> list[Launch]:
        """The two GEMMs. The first gathers its rows, so a token lies here once."""
        layer, at, payload = self._layer, self._at, self._layer.payload
        count = len(self._geometry.local_experts(layer.planner.rank))
        groups = Groups(at["counts"], at["offsets"], count, self._form.rows.capacity)
        (arrivals,) = self._form.rows.shape
        x = Activations(at["x"], arrivals, payload.row_bytes, at["scales"], payload.scale_width)
        return layer.experts.launches(
            hardware,
            groups,
            x._replace(gather=at["source"]),
            at["between"],
            at["y"],
            self.tokens.rows * self._geometry.top_k,
        )

    def combine(self, schedule: Schedule, planner: Planner) -> list[Phase]:
        bias = self._out if self._layer.shared else 0
        sums = Sums(self.tokens.rows, self._out, (bias, 0), None, True, 0, biases_only_tokens=True)
        sums = sums._replace(is_fp8=self._layer.has_fp8_replies)
        path, at = planner.path("combine", "indexed"), self._at
        return planner.combine(schedule, path, self._form.rows, at["y"], sums, at["handle"], None)


def plan_moe(
    given: Mapping[str, Description],
    planner: Planner,
    hardware: Hardware,
    recipe: Recipe,
    may_overlap: bool,
    schedule: Schedule = WHOLE_CALL,
) -> Plan:
    """With one piece: route, dispatch, two GEMMs and combine. With more, each exchange runs beside
    a GEMM of a neighbouring piece:

        compute:   route 0 | shared 0   | GEMM 1 of 0, route 1 | GEMM 2 of 0, shared 1 | GEMM 1 of 1
        exchange:          | dispatch 0 |                      | dispatch 1            | combine 0
    """
    operands = Operands(given)
    layer = Layer(operands, planner, recipe)
    batch = _check_batch(operands, layer)
    out = operands.output("out", ArraySpec(given["x"].shape, layer.geometry.dtype))
    if given["scratch"].nbytes < layer.scratch_bytes:
        raise ValueError("a weight has changed its shape or dtype since this MoE was made")
    scratch = operands.output("scratch", ArraySpec(given["scratch"].shape, "uint8"))
    pieces = [_Piece(layer, number, batch, out, scratch) for number in range(layer.pieces)]

    few_sms = max(1, hardware.sms // _SMS_FOR_ONE_OF_EXCHANGE)
    other_sms = hardware._replace(sms=max(1, hardware.sms - few_sms))
    # Ranks need not agree on this: either way their exchanges come in the same order.
    is_long = batch.rows > min(layer.geometry.window, layer.piece_tokens)

    def beside(
        compute: Callable[[Hardware], list[Launch]],
        exchange: Callable[[Schedule, Planner], list[Phase]] | None,
    ) -> list[Sequence[Launch | Overlap]]:
        """On two streams that share out the SMs where that pays, else one after the other."""
        if exchange and may_overlap and is_long and (launches := compute(other_sms)):
            aside = chain.from_iterable(exchange(schedule, planner.narrowed(few_sms)))
            return [[Overlap(launches, [*aside], planner)]]
        return [compute(hardware), *(exchange(schedule, planner) if exchange else ())]

    phases: list[Sequence[Launch | Overlap]] = [pieces[0].route(hardware)]
    if layer.shared and layer.geometry.num_ranks > 1 and not (may_overlap and is_long):
        # Short sends hold no SM while their rows are under way.
        sends, *receives = pieces[0].dispatch(schedule, planner, pauses=True)
        phases += [sends, pieces[0].shared_experts(hardware), *receives]
    else:
        phases += beside(pieces[0].shared_experts, pieces[0].dispatch)
    for before, piece, after in zip([None, *pieces], pieces, [*pieces[1:], None], strict=False):
        phases += beside(partial(_up_projection, piece, after), before.combine if before else None)
        phases += beside(partial(_down_projection, piece, after), after.dispatch if after else None)
    phases += pieces[-1].combine(schedule, planner)
    return Plan(operands, phases, tokens=pieces[0].tokens.rows)


def kernels_of_layer(
    weights: Mapping[str, Description], planner: Planner, hardware: Hardware, recipe: Recipe
) -> list[Kernel]:
    """For any number of tokens."""
    layer, geometry = Layer(Operands(weights), planner, recipe), planner.geometry
    launches = []
    for tokens in (1, layer.piece_tokens):
        arrays = {
            "x": Description.of(ArraySpec((tokens, geometry.hidden), geometry.dtype)),
            "scratch": Description.of(ArraySpec((layer.scratch_bytes,), "uint8")),
        }
        launches += plan_moe({**weights, **arrays}, planner, hardware, recipe, False).launches
    kernels = dict.fromkeys(one.kernel for one in launches if isinstance(one, Launch))
    return [*kernels, ASSIGN_SLOTS]


def _up_projection(piece: _Piece, after: _Piece | None, hardware: Hardware) -> list[Launch]:
    """The first GEMM. It does not write `y`, so the piece before can be combined meanwhile."""
    return piece.experts(hardware)[:-1] + (after.route(hardware) if after else [])


def _down_projection(piece: _Piece, after: _Piece | None, hardware: Hardware) -> list[Launch]:
    """The second GEMM. It does not read `x`, so the piece after can be dispatched meanwhile."""
    return piece.experts(hardware)[-1:] + (after.shared_experts(hardware) if after else [])


def _check_batch(operands: Operands, layer: Layer) -> Tokens:
    geometry, given = layer.geometry, operands.given
    check_array("x", operands.required("x"), (None, geometry.hidden), (geometry.dtype,))
    if "topk_weights" in given and "topk_idx" not in given:
        raise TypeError("topk_weights must come with topk_idx, or both be left to the router")
    return Tokens.checked(operands, geometry)


INPUTS = ("x", "topk_idx", "topk_weights", "num_tokens")
LAYER_ARRAYS = (
    *(f"router.{name}" for name in ROUTER_ARRAYS),
    *(f"{owner}.{name}" for owner in ("experts", "shared") for name in EXPERT_ARRAYS),
    *("table", "load"),  # Of its Slots.
    "signature",  # On the GPU, so that all layers of one shape have one plan.
)
MOE = Operation(plan_moe, (*INPUTS, *LAYER_ARRAYS, "scratch", "out"))
