"""A case's inputs, and the check of its results against the reference and plain CuPy."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ... import reference
from ...buffer import Buffer
from ...cluster import LocalCluster
from ...config import geometry_of
from ...results import Dispatched
from ...runtime.dlpack import Fp8Array
from ...runtime.libraries import cupy
from .cases import Exchange
from .tools import fill_randomly, random_bfloat16, require

_CASTS: dict[str, Callable[[Any], tuple[Any, Any]]] = {
    "fp8": reference.quantize,
    "mxfp8": reference.quantize_mxfp8,
    "nvfp4": reference.quantize_nvfp4,
}


class Workload:
    """A case's inputs on the GPU, and where the reference puts each row."""

    def __init__(self, case: Exchange) -> None:
        self.case, self.geometry = case, geometry_of(case.config, case.ranks)
        ranks = range(case.ranks)
        ids = [case.routing(rank) for rank in ranks]
        weights = [
            np.random.default_rng(case.origin(rank)).random(ids[rank].shape, np.float32)
            for rank in ranks
        ]
        self.topk_idx = [cupy.asarray(own) for own in ids]
        self.topk_weights = [cupy.asarray(own) for own in weights]

        # Rows do not depend on their width, so the reference runs on narrow ones.
        narrow = dataclasses.replace(case.config, hidden=8)
        tokens = [np.zeros((case.tokens, 8), "bfloat16")] * case.ranks
        self.options: dict[str, Any] = {"layout": case.layout}
        if case.layout == "expert":
            # The worst case would not fit on smaller GPUs.
            self.options["capacity"] = max(case.tokens, 128) * case.top_k * 5 // 4
        self.expected = reference.dispatch(narrow, tokens, ids, weights, **self.options)

        # All ranks' tokens as they must arrive: the rows, then any scales.
        self.arriving = self._make_tokens()

    def _make_tokens(self) -> list[Any]:
        case = self.case
        count = case.ranks * case.tokens
        x = random_bfloat16((count, case.hidden), 0)
        self.x = cupy.split(x, case.ranks)
        if case.payload == "bfloat16":
            return [x]
        if case.quantize:
            self.options["quantize"] = case.quantize
            return [cupy.asarray(part.view("uint8")) for part in _CASTS[case.quantize](x.get())]
        fp8 = random_bfloat16((count, case.hidden // 2), 1).view("uint8")
        scales = random_bfloat16((count, self.geometry.scales_per_row), 2).astype("float32")
        self.x = [Fp8Array(own) for own in cupy.split(fp8, case.ranks)]
        self.options["scales"] = cupy.split(scales, case.ranks)
        return [fp8, scales]

    def dispatch(self, cluster: LocalCluster, out: Any = None) -> list[Dispatched]:
        return cluster.dispatch(self.x, self.topk_idx, self.topk_weights, out=out, **self.options)

    def dispatch_on(self, buffer: Buffer, rank: int, out: Any = None) -> Dispatched:
        options = dict(self.options)
        if "scales" in options:
            options["scales"] = options["scales"][rank]
        tokens = self.x[rank], self.topk_idx[rank], self.topk_weights[rank]
        return buffer.dispatch(*tokens, out=out, **options)

    def expert_outputs(self, got: Sequence[Dispatched] = ()) -> list[Any]:
        """Every rank's. Those of a direct case are part of its results."""
        if self.case.direct:
            y = [own.y for own in got]
        else:
            shapes = [(*own.source.shape, self.case.hidden) for own in self.expected]
            y = [cupy.empty(shape, "bfloat16") for shape in shapes]
        return [fill_randomly(own, 3 + rank) for rank, own in enumerate(y)]

    def rows_of(self, rank: int) -> tuple[Any, Any]:
        """The rows that hold a token, and those tokens' numbers among all ranks'."""
        source = self.expected[rank].source.ravel()
        (rows,) = np.nonzero(source >= 0)
        home, token = np.divmod(source[rows], self.case.max_tokens)
        origins = np.array([*map(self.case.origin, range(self.case.ranks))])
        return rows, origins[home] * self.case.tokens + token


class Baseline:
    """Plain CuPy: a gather and a scatter-add, with the cast and all indices made beforehand."""

    def __init__(self, work: Workload, y: list[Any]) -> None:
        self._work, self._y = work, [own.reshape(-1, work.case.hidden) for own in y]
        self._indices, self._weights = [], []
        for rank, expected in enumerate(work.expected[: len(y)]):
            rows, tokens = work.rows_of(rank)
            weights = (
                np.ones(len(rows))
                if expected.offsets is None
                else expected.topk_weights.ravel()[rows]
            )
            self._indices.append((cupy.asarray(rows), cupy.asarray(tokens)))
            self._weights.append(cupy.asarray(weights[:, None], "float32"))

    def gather(self, rank: int) -> list[Any]:
        return [array.view("uint32")[self._indices[rank][1]] for array in self._work.arriving]

    def dispatch(self) -> None:
        for rank in range(len(self._y)):
            self.gather(rank)

    def combine(self) -> Any:
        out = cupy.zeros((len(self._work.arriving[0]), self._work.case.hidden), "float32")
        for y, (rows, tokens), weights in zip(self._y, self._indices, self._weights, strict=True):
            cupy.add.at(out, tokens, y[rows].astype("float32") * weights)
        return out

    def check(self, rank: int, got: Dispatched, out: Any, has_fp8_replies: bool = False) -> None:
        for field in ("counts", "offsets", "num_rows", "source", "topk_idx", "topk_weights"):
            if (wanted := getattr(self._work.expected[rank], field)) is not None:
                require(np.array_equal(getattr(got, field).get(), wanted), f"rank {rank}'s {field}")
        arrays = (getattr(array, "bytes", array) for array in (got.x, got.scales))
        for array, wanted in zip(arrays, self.gather(rank), strict=False):
            words = array.reshape(-1, array.shape[-1]).view("uint32")
            require((words[self._indices[rank][0]] == wanted).all(), f"rank {rank}'s rows")
        wanted = self._combined[rank]
        error = abs(out.astype("float32") - wanted).max(axis=1)
        # Two roundings, of the ranks' sums and of the total.
        bound = 2**-3 if has_fp8_replies else 2**-6
        require((error <= bound * abs(wanted).max(axis=1)).all(), f"rank {rank}'s combined tokens")

    def check_all(self, got: list[Dispatched], out: list[Any]) -> None:
        for rank in range(self._work.case.ranks):
            self.check(rank, got[rank], out[rank], bool(self._work.case.combine_quantize))

    @cached_property
    def _combined(self) -> list[Any]:
        return cupy.split(self.combine(), self._work.case.ranks)
