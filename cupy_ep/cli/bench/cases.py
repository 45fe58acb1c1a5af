"""The benchmark's cases. docs/benchmarks.md has the peers' figures for them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...config import Config
from ...plan.formats import CASTS
from ..models import MODELS


@dataclass(frozen=True)
class Exchange:
    """A dispatch and a weighted combine, on all ranks of a LocalCluster."""

    tokens: int = 128
    max_tokens: int = 128
    schedule: str = "lockstep"
    payload: str = "fp8"  # What the send casts to; or FP8 that is "given"; or "bfloat16".
    layout: str = "batched"
    ranks: int = 8
    hidden: int = 7168
    experts: int = 256
    top_k: int = 8
    direct: bool = False
    num_sms: int | None = None
    skew: str | None = None  # A few "hot experts", or every token to "one rank".
    ranks_per_node: int | None = None
    forward: bool | None = None
    whole_calls: bool = False  # If concurrent: no join between a call's sends and its receives.
    combine_quantize: str | None = None

    @property
    def quantize(self) -> str | None:
        return self.payload if self.payload in CASTS else None

    @property
    def config(self) -> Config:
        shape = self.experts, self.top_k, self.hidden, self.max_tokens
        nodes: dict[str, Any] = {"ranks_per_node": self.ranks_per_node, "forward": self.forward}
        return Config(*shape, num_sms=self.num_sms, **nodes)

    def origin(self, rank: int) -> int:
        """The rank whose tokens and weights this one has."""
        return rank

    def routing(self, rank: int) -> Any:
        scores = np.random.default_rng(rank).random((self.tokens, self.experts))
        if self.skew == "hot experts":
            # Expert e is drawn with a weight of 1 / (e + 1).
            scores = -np.log(scores) * np.arange(1, self.experts + 1)
        elif self.skew == "one rank":
            scores[:, self.experts // self.ranks :] = np.inf
        return np.ascontiguousarray(np.argsort(scores, axis=1)[:, : self.top_k])


@dataclass(frozen=True)
class Mirrored:
    """One rank of `exchange` with the whole GPU. What it sends to a peer comes back from there."""

    exchange: Exchange
    flushes_l2: bool = False


@dataclass(frozen=True)
class Layer:
    """One rank whose tokens choose among its own experts, or else a router over all experts."""

    hidden: int
    intermediate: int
    experts: int
    tokens: int = 128
    is_fp8: bool = True
    is_router: bool = False
    groups: int = 1  # With more, the router is DeepSeek-V3's.
    top_k: int = 8


@dataclass(frozen=True)
class Layout:
    """One rank's `get_dispatch_layout` of the ids of `exchange`."""

    exchange: Exchange


@dataclass(frozen=True)
class Crossings:
    """What `exchange` sends over the network."""

    exchange: Exchange


@dataclass(frozen=True)
class Host:
    """The host's share of the calls of `exchange`, on one rank."""

    exchange: Exchange


@dataclass(frozen=True)
class Processes:
    """The calls of `exchange`, with a process and a `Buffer` for each rank."""

    exchange: Exchange


@dataclass(frozen=True)
class DeepEp:
    """The shape of `exchange` through DeepEP's interfaces, with a process for each rank."""

    exchange: Exchange


@dataclass(frozen=True)
class Compiled:
    """A step through so many of `layer`, under the frameworks' compilers."""

    layer: Layer
    layers: int = 4


@dataclass(frozen=True)
class Skewed:
    """`layer` on each of several ranks, with some experts much busier than others."""

    layer: Layer
    ranks: int = 8
    extra: int = 8


Case = (
    Exchange | Mirrored | Layer | Skewed | Layout | Crossings | Host | Processes | DeepEp | Compiled
)

_DECODE = Exchange()
_PREFILL = Exchange(4096, 4096, "concurrent", "given", "rank")
_DECODE_EXPERT = replace(_DECODE, schedule="concurrent", payload="given", layout="expert")
_DECODE_DIRECT = replace(_DECODE_EXPERT, layout="rank", direct=True)
# Narrower, so that eight ranks of ten times the tokens fit on one GPU.
_LONG = replace(_PREFILL, hidden=2048)
_FAR_PREFILL = replace(_PREFILL, schedule="lockstep", ranks_per_node=4)
# An eighth of the experts of DeepSeek-V3 and of Qwen3-30B.
_DEEPSEEK, _QWEN = Layer(7168, 2048, 32), Layer(2048, 768, 16)
_DEEPSEEK_BF16, _QWEN_BF16 = replace(_DEEPSEEK, is_fp8=False), replace(_QWEN, is_fp8=False)
# What --plot draws.
SWEEP = {
    f"tokens-{tokens}": replace(
        _PREFILL, tokens=tokens, max_tokens=max(tokens, 128), schedule="lockstep"
    )
    for tokens in (1, 8, 32, 128, 512, 4096)
}

CASES: dict[str, Case] = {
    "decode": _DECODE,
    "decode-32": replace(_DECODE, tokens=32),
    "decode-1": replace(_DECODE, tokens=1),
    "decode-expert": _DECODE_EXPERT,
    "decode-direct": _DECODE_DIRECT,
    "decode-direct-whole": replace(_DECODE_DIRECT, whole_calls=True),
    "decode-alone": replace(_DECODE, ranks=1),
    "decode-skewed": replace(_DECODE, skew="hot experts"),
    "decode-one-rank": replace(_DECODE, skew="one rank"),
    "decode-bf16": replace(_DECODE, payload="bfloat16"),
    "decode-h4096": replace(_DECODE, hidden=4096, experts=128),
    "decode-h2048": replace(_DECODE, hidden=2048, experts=512, top_k=10),
    **{
        name.lower(): replace(_DECODE, **MODELS[name]._asdict())
        for name in ("Kimi-K2", "Qwen3-30B", "gpt-oss-120b", "Mixtral-8x7B", "Llama-4-Scout")
    },
    "prefill": _PREFILL,
    "prefill-cast": replace(_PREFILL, payload="fp8"),
    "prefill-expert": replace(_PREFILL, layout="expert"),
    "prefill-direct": replace(_PREFILL, direct=True),
    "prefill-4sm": replace(_PREFILL, direct=True, num_sms=4),
    "prefill-skewed": replace(_PREFILL, schedule="lockstep", skew="hot experts"),
    "prefill-one-rank": replace(_PREFILL, schedule="lockstep", skew="one rank"),
    "mirrored-1": Mirrored(replace(_DECODE, tokens=1)),
    "mirrored-32": Mirrored(replace(_DECODE, tokens=32)),
    "mirrored": Mirrored(_DECODE),
    "mirrored-flushed": Mirrored(_DECODE, flushes_l2=True),
    "mirrored-prefill": Mirrored(_PREFILL),
    "mirrored-prefill-16sm": Mirrored(replace(_PREFILL, num_sms=16)),
    "mirrored-mxfp8": Mirrored(replace(_DECODE, payload="mxfp8")),
    "mirrored-nvfp4": Mirrored(replace(_DECODE, payload="nvfp4")),
    "length-4096": _LONG,
    "length-16384": replace(_LONG, tokens=16384, max_tokens=16384),
    "length-40960": replace(_LONG, tokens=40960, max_tokens=40960),
    **SWEEP,
    "layout": Layout(_PREFILL),
    "layout-32768": Layout(replace(_PREFILL, tokens=32768)),
    "layout-64-ranks": Layout(replace(_PREFILL, ranks=64)),
    "experts": _DEEPSEEK_BF16,
    "experts-prefill": replace(_DEEPSEEK_BF16, tokens=4096),
    "experts-h2048": _QWEN_BF16,
    "experts-h2048-prefill": replace(_QWEN_BF16, tokens=4096),
    **{
        f"{name}-{tokens}": replace(layer, tokens=tokens)
        for name, layer in (("deepseek", _DEEPSEEK), ("qwen", _QWEN))
        for tokens in (1, 128, 4096)
    },
    **{
        f"router-{name}-{tokens}": replace(layer, tokens=tokens, is_router=True)
        for name, layer in (
            ("deepseek", replace(_DEEPSEEK, experts=256, groups=8)),
            ("qwen", replace(_QWEN, experts=128)),
        )
        for tokens in (128, 4096)
    },
    "balance": Skewed(replace(_QWEN, experts=128, tokens=4096)),
    "host": Host(Exchange(32, ranks=1, experts=32, payload="bfloat16", layout="expert")),
    "compilers": Compiled(_QWEN),
    "processes": Processes(replace(_DECODE, layout="expert")),
    "processes-1": Processes(replace(_DECODE, layout="expert", tokens=1)),
    "deep-ep": DeepEp(replace(_DECODE, ranks=4, experts=128)),
    "deep-ep-alone": DeepEp(replace(_DECODE, ranks=1, experts=32)),
    "nodes-8x1": Crossings(replace(_DECODE, ranks_per_node=1)),
    "nodes-4x2": Crossings(replace(_DECODE, ranks_per_node=2)),
    "nodes-4x2-forward": Crossings(replace(_DECODE, ranks_per_node=2, forward=True)),
    "nodes-2x4": Crossings(replace(_DECODE, ranks_per_node=4)),
    "nodes-2x4-forward": Crossings(replace(_DECODE, ranks_per_node=4, forward=True)),
    "nodes-2x4-narrow": Crossings(
        replace(_DECODE, ranks_per_node=4, payload="nvfp4", combine_quantize="fp8")
    ),
    "nodes-2x4-prefill": Crossings(replace(_FAR_PREFILL, forward=False)),
    "nodes-2x4-prefill-forward": Crossings(_FAR_PREFILL),
}
