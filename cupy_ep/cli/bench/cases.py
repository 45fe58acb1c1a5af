"""The benchmark's cases. docs/benchmarks.md has the peers' figures for them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...config import Config


@dataclass(frozen=True)
class Exchange:
    """A dispatch and a weighted bfloat16 combine, on all ranks of a LocalCluster."""

    tokens: int = 128
    max_tokens: int = 128
    schedule: str = "lockstep"
    payload: str = "cast"  # To FP8 in the send; or FP8 that is "given"; or "bfloat16".
    layout: str = "batched"
    ranks: int = 8
    hidden: int = 7168
    experts: int = 256
    top_k: int = 8

    @property
    def config(self) -> Config:
        return Config(self.experts, self.top_k, self.hidden, self.max_tokens)

    def routing(self, rank: int) -> Any:
        scores = np.random.default_rng(rank).random((self.tokens, self.experts))
        return np.ascontiguousarray(np.argsort(scores, axis=1)[:, : self.top_k])


@dataclass(frozen=True)
class Experts:
    """One rank's `experts.swiglu` on the rows that `exchange` brings it."""

    exchange: Exchange
    intermediate: int


_DECODE = Exchange()
_PREFILL = Exchange(4096, 4096, "concurrent", "given", "rank")

CASES: dict[str, Exchange | Experts] = {
    "decode": _DECODE,
    "decode-32": replace(_DECODE, tokens=32),
    "decode-1": replace(_DECODE, tokens=1),
    "decode-expert": replace(_DECODE, schedule="concurrent", payload="given", layout="expert"),
    "decode-bf16": replace(_DECODE, payload="bfloat16"),
    "decode-h4096": replace(_DECODE, hidden=4096, experts=128),
    "decode-h2048": replace(_DECODE, hidden=2048, experts=512, top_k=10),
    "prefill": _PREFILL,
    "prefill-expert": replace(_PREFILL, layout="expert"),
    "experts": Experts(_DECODE, 2048),
    "experts-h2048": Experts(replace(_DECODE, hidden=2048, experts=128), 768),
}
