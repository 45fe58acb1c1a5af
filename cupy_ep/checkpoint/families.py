"""Where each family of models keeps a MoE layer, and how it routes."""

from collections.abc import Mapping
from typing import NamedTuple


class Matrices(NamedTuple):
    """The names of a feed-forward's tensors, within a layer.

    With "{}" in them there are tensors for each expert. Otherwise one has all experts.
    """

    gate_up: tuple[str, ...]  # The gate and the up matrix, or one with both.
    down: str

    def under(self, module: str) -> "Matrices":
        return Matrices(tuple(f"{module}.{name}" for name in self.gate_up), f"{module}.{self.down}")


class Family(NamedTuple):
    """Published checkpoints and transformers' own differ in their names, so several may be listed.

    Attributes:
        settings: For some of a Router's arguments, the key of config.json that has it.
        shared_if: The key that says whether there are `shared` experts.
        is_gpt_oss: The matrices are transposed, with gate and up rows in turn, and have biases. The
            activation is the clamped one.
    """

    routers: tuple[str, ...]
    experts: tuple[Matrices, ...]
    scoring: str = "softmax"
    settings: Mapping[str, str] = {}
    bias: str | None = None
    logit_bias: str | None = None
    shared: Matrices | None = None
    shared_if: str = ""
    is_gpt_oss: bool = False


_PROJECTIONS = Matrices(("gate_proj.weight", "up_proj.weight"), "down_proj.weight")
_NUMBERED = Matrices(("w1.weight", "w3.weight"), "w2.weight")
_STACKED = Matrices(("gate_up_proj",), "down_proj")
_LINEARS = Matrices(("input_linear.weight",), "output_linear.weight")
_IN_MLP = _PROJECTIONS.under("mlp.experts.{}"), _STACKED.under("mlp.experts")

_DEEPSEEK = Family(
    ("mlp.gate.weight",),
    _IN_MLP,
    scoring="sigmoid",
    settings={
        "num_groups": "n_group",
        "top_groups": "topk_group",
        "normalize": "norm_topk_prob",
        "scale": "routed_scaling_factor",
    },
    bias="mlp.gate.e_score_correction_bias",
    shared=_PROJECTIONS.under("mlp.shared_experts"),
    shared_if="n_shared_experts",
)
_GRANITE = Family(
    ("block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"),
    (_LINEARS.under("block_sparse_moe"), _STACKED.under("block_sparse_moe.experts")),
)

# By the model_type of config.json.
FAMILIES = {
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK,
    "gpt_oss": Family(
        ("mlp.router.weight",), _IN_MLP[1:], logit_bias="mlp.router.bias", is_gpt_oss=True
    ),
    "granitemoe": _GRANITE,
    "granitemoeshared": _GRANITE._replace(
        shared=_LINEARS.under("shared_mlp"), shared_if="shared_intermediate_size"
    ),
    "kimi_k2": _DEEPSEEK,
    "mixtral": Family(
        ("block_sparse_moe.gate.weight", "mlp.gate.weight"),
        (_NUMBERED.under("block_sparse_moe.experts.{}"), _IN_MLP[1]),
    ),
    "qwen3_moe": Family(("mlp.gate.weight",), _IN_MLP, settings={"normalize": "norm_topk_prob"}),
}
