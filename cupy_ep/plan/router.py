"""The plan of a router: a GEMM for the logits, then one kernel for all the rest."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from .checks import check_array, check_choice, check_integer, check_number
from .codes import Dtype
from .experts import HALF_DTYPES
from .formats import ArraySpec
from .gemm import PANEL_ROWS, STEP_BYTES, Activations, Gemm, Groups, Hardware, Matrices, launch_gemm
from .kernels import Kernel, Launch
from .plans import Description, Operands, Operation, Plan
from .replicas import Replicas
from .sizes import MAX_EXPERTS, MAX_TOP_K, TOKEN_DTYPES, ceil_div, round_up
from .structs import Address, Argument
from .tokens import Tokens

ROUTER_ARRAYS = ("weight", "bias", "logit_bias")
# Split-K gives all SMs work. It never depends on the tokens, so neither do a token's bits.
_SLICES = 4
# So few tokens take small tiles, of which there are then enough.
_FEW_TOKENS = 512
_TOP_K_WARPS, _LOGIT_WARPS, _LOGIT_BLOCKS_PER_SM = 4, 4, 4


class Rule(NamedTuple):
    """How logits become experts and weights: a Router's arguments, less its arrays."""

    top_k: int
    scoring: str
    num_groups: int
    top_groups: int
    normalize: bool
    scale: float

    @classmethod
    def checked(cls, num_experts: int, **given: Any) -> "Rule":
        check_integer("the number of experts", num_experts, 1, MAX_EXPERTS)
        check_choice("scoring", given["scoring"], ("softmax", "sigmoid"))
        groups = check_integer("num_groups", given["num_groups"], 1, num_experts)
        if num_experts % groups:
            raise ValueError(f"num_groups must divide the {num_experts} experts, got {groups}")
        top_groups = check_integer("top_groups", given["top_groups"], 1, groups)
        most = min(MAX_TOP_K, num_experts // groups * top_groups)
        top_k = check_integer("top_k", given["top_k"], 1, most)
        if given["normalize"] not in (True, False):
            raise TypeError(f"normalize must be True or False, got {given['normalize']!r}")
        scale = check_number("scale", given["scale"])
        return cls(top_k, given["scoring"], groups, top_groups, bool(given["normalize"]), scale)


class Routing(NamedTuple):
    """A router's checked arrays, for tokens of one dtype."""

    rule: Rule
    dtype: str
    matrix: Description
    weight: Argument
    bias: Address
    logit_bias: Address

    @classmethod
    def of(cls, operands: Operands, prefix: str, rule: Rule, dtype: str) -> "Routing":
        matrix = operands.required(f"{prefix}weight")
        weight = operands.input(f"{prefix}weight", (None, None), TOKEN_DTYPES)
        assert isinstance(weight, Argument)
        # A framework may have given the same array another shape since the Router was made.
        Rule.checked(matrix.shape[0], **rule._asdict())
        biases = [
            operands.input(prefix + name, matrix.shape[:1], ("float32",), any_offset=True)
            for name in ("bias", "logit_bias")
        ]
        return cls(rule, dtype, matrix, weight, *biases)

    def scratch_bytes(self, tokens: int) -> int:
        gemm = self._gemm(tokens)
        # Large tiles pad a row of logits the most, so this also does for fewer tokens.
        return 4 * tokens * _stride(gemm) * (gemm.slices if self._suits_tensor_cores else 1)

    def launches(
        self, hardware: Hardware, batch: Tokens, scratch: Address, replicas: Replicas
    ) -> list[Launch]:
        """They write the batch's ids and weights."""
        x, tokens = batch.x, batch.rows
        if not tokens:
            return []
        gemm, slices = self._gemm(tokens), 1
        if self._suits_tensor_cores:
            rows, slices = Activations(x, tokens, gemm.row_bytes), gemm.slices
            logits = launch_gemm(
                gemm, hardware, Groups.dense(tokens), rows, Matrices(self.weight), scratch
            )
        else:
            logits = _logits_kernel(
                gemm.inputs, gemm.outputs, _stride(gemm), self.dtype, self.matrix.dtype
            ).launch(
                hardware.sms * _LOGIT_BLOCKS_PER_SM,
                x=x,
                weight=self.weight,
                logits=scratch,
                tokens=tokens,
            )
        rule = self.rule
        groups = (rule.num_groups, rule.top_groups) if rule.top_groups < rule.num_groups else (1, 1)
        shape = gemm.outputs, rule.top_k, *groups
        choose = _top_k_kernel(*shape, rule.scoring, slices, _stride(gemm)).launch(
            ceil_div(tokens, _TOP_K_WARPS),
            logits=scratch,
            logit_bias=self.logit_bias,
            bias=self.bias,
            topk_idx=batch.ids,
            topk_weights=batch.weights,
            replicas=replicas.for_tokens(batch),
            tokens=tokens,
            normalizes=rule.normalize,
            scale=rule.scale,
        )
        return [logits, choose]

    @property
    def _suits_tensor_cores(self) -> bool:
        is_half = self.dtype == self.matrix.dtype and self.dtype in HALF_DTYPES
        return is_half and self.matrix.shape[1] % 8 == 0

    def _gemm(self, tokens: int) -> Gemm:
        experts, hidden = self.matrix.shape
        steps = ceil_div(2 * hidden, STEP_BYTES)
        gemm = Gemm(self.dtype, hidden, experts, slices=ceil_div(steps, ceil_div(steps, _SLICES)))
        if tokens <= _FEW_TOKENS:
            return gemm._replace(tile_rows=64, tile_weights=32)
        return gemm._replace(tile_weights=PANEL_ROWS) if experts <= PANEL_ROWS else gemm


def _stride(gemm: Gemm) -> int:
    return round_up(gemm.outputs, gemm.tile_weights)


@cache
def _logits_kernel(hidden: int, experts: int, stride: int, tokens: str, weight: str) -> Kernel:
    constants = {
        "kThreads": 32 * _LOGIT_WARPS,
        "kHidden": hidden,
        "kExperts": experts,
        "kLogitStride": stride,
        "kTokenDtype": int(Dtype[tokens.upper()]),
        "kWeightDtype": int(Dtype[weight.upper()]),
    }
    return Kernel("router_logits", constants)


@cache
def _top_k_kernel(
    experts: int, top_k: int, groups: int, top_groups: int, scoring: str, slices: int, stride: int
) -> Kernel:
    constants = {
        "kThreads": 32 * _TOP_K_WARPS,
        "kExperts": experts,
        "kTopK": top_k,
        "kGroups": groups,
        "kTopGroups": top_groups,
        "kIsSigmoid": scoring == "sigmoid",
        "kSlices": slices,
        "kLogitStride": stride,
    }
    return Kernel("router_top_k", constants)


def plan_route(given: Mapping[str, Description], hardware: Hardware, rule: Rule) -> Plan:
    operands = Operands(given)
    x = operands.required("x")
    routing = Routing.of(operands, "", rule, x.dtype)
    check_array("x", x, (None, routing.matrix.shape[1]), TOKEN_DTYPES)
    tokens = x.shape[0]
    scratch = operands.output("scratch", ArraySpec((routing.scratch_bytes(tokens),), "uint8"))
    ids = operands.output("out[0]", ArraySpec((tokens, rule.top_k), "int32"))
    weights = operands.output("out[1]", ArraySpec((tokens, rule.top_k), "float32"))
    batch = Tokens(tokens, operands.input("x"), 0, ids, weights=weights)
    return Plan(operands, [routing.launches(hardware, batch, scratch, Replicas())])


ROUTE = Operation(plan_route, ("x", *ROUTER_ARRAYS, "scratch", "out[0]", "out[1]"))
