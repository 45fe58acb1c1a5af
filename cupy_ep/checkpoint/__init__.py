"""Reads the MoE layers of a Hugging Face folder, on the host."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ..compilers import untraced
from ..config import Config
from ..errors import Error
from ..experts import Experts
from ..plan.checks import check_choice, check_integer, dtype_name
from ..plan.experts import HALF_DTYPES
from ..router import Router
from .families import FAMILIES, Matrices
from .files import Tensors, find_tensors, read_json
from .weights import OUR_BLOCK, FeedForwardReader, rounded

_QUIET_SECONDS = 1
# What the kernels do. A config.json that asks for anything else is refused.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "swiglu_alpha": (1.702,),
    "topk_method": ("noaux_tc",),
    "quant_method": ("fp8", "mxfp4", "compressed-tensors"),
    "format": ("float-quantized", "naive-quantized"),
    "transform_config": ({}, None),
}
# Any other tensor of a MoE block that has not been read might change its result. Activations get
# scales of their own here, so the stored ones do not.
_MOE_MODULES = "mlp.", "block_sparse_moe.", "shared_mlp."
_HARMLESS = "input_scale", "activation_scale"


@untraced
class Checkpoint:
    """A folder with config.json and safetensors, in one file or in shards. Needs no GPU.

    Attributes:
        folder: Its path.
        layers: The numbers of the layers that have experts.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        if not self.folder.is_dir():
            raise Error(f"{folder} is no folder: pass the one that holds the model's config.json")
        self._json = read_json(self.folder / "config.json")
        model_type = self._setting("model_type", kind=str)
        if model_type not in FAMILIES:
            raise Error(
                f"{self.folder} has the model_type {model_type!r}, and cupy_ep knows "
                f"{', '.join(FAMILIES)}"
            )
        self._family = FAMILIES[model_type]
        self._quantization = self._setting("quantization_config", kind=dict, default={})
        for key, choices in (_SUPPORTED | {"scoring_func": (self._family.scoring,)}).items():
            if (value := (self._json | self._quantization).get(key, choices[0])) not in choices:
                raise Error(f"{self.folder} has {key}={value!r}, and cupy_ep knows {list(choices)}")
        self.layers = [n for n in range(self._setting("num_hidden_layers")) if self._has_experts(n)]
        self._files = find_tensors(self.folder)

    def config(self, *, max_tokens: int, **changes: Any) -> Config:
        """For a buffer that suits the model, with any of Config's other arguments."""
        is_float16 = self._setting("dtype", "torch_dtype", kind=str, default="") == "float16"
        fields = {
            "num_experts": self._setting("n_routed_experts", "num_experts", "num_local_experts"),
            "top_k": self._setting("num_experts_per_tok"),
            "hidden": self._setting("hidden_size"),
            "dtype": "float16" if is_float16 else "bfloat16",
        }
        with self._blaming_the_config():
            config = Config(**fields, max_tokens=1)
        return dataclasses.replace(config, max_tokens=max_tokens, **changes)

    def read(
        self,
        layer: int,
        experts: Sequence[int] | None = None,
        *,
        dtype: Any = None,
        progress: bool = True,
    ) -> tuple[Router, Experts, Experts | None]:
        """A layer's router, its experts and its shared expert or None, with NumPy arrays.

        Args:
            layer: One of `layers`.
            experts: The ones to read; all by default.
            dtype: For the weights that do not stay FP8; by default that of `config`.
            progress: Whether a read that takes long shows a bar.
        """
        if (layer := check_integer("layer", layer, 0, None)) not in self.layers:
            raise ValueError(f"layer must be one with experts, of {self.layers}, got {layer}")
        config, family = self.config(max_tokens=1), self._family
        check_choice("dtype", dtype := dtype_name(dtype or config.dtype), HALF_DTYPES)
        wanted = range(config.num_experts) if experts is None else experts
        if not isinstance(wanted, Iterable):
            raise TypeError(f"experts must be a sequence of ids, got {experts!r}")
        if not (
            wanted := [check_integer("experts", one, 0, config.num_experts - 1) for one in wanted]
        ):
            raise ValueError("experts must name at least one, got none")

        limit = (
            self._setting("swiglu_limit", kind=float, default=7.0) if family.is_gpt_oss else None
        )
        with Tensors.under(self._files, self._prefix(layer)) as tensors:
            router, shared = self._router(tensors, config, dtype), None
            names = max(family.experts, key=lambda names: _present(tensors, names))
            stacked = None if "{}" in names.down else config.num_experts
            intermediate = self._setting("moe_intermediate_size", "intermediate_size")
            reader = FeedForwardReader(
                tensors,
                names,
                stacked,
                config.hidden,
                intermediate,
                self._block(),
                family.is_gpt_oss,
            )
            options = {"unit": "expert", "leave": False, "delay": _QUIET_SECONDS}
            with tqdm(wanted, f"layer {layer}", disable=not progress, **options) as bar:
                routed = Experts(**reader.read(bar, len(wanted), dtype), limit=limit)
            if family.shared and (count := self._setting(family.shared_if, default=0)):
                width = count if family.shared_if.endswith("_size") else count * intermediate
                reader = reader._replace(names=family.shared, stacked=None, intermediate=width)
                shared = Experts(**reader.read([0], 1, dtype))
            _require_all_used(tensors, set(range(config.num_experts)) - set(wanted))
        return router, routed, shared

    @contextlib.contextmanager
    def _blaming_the_config(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            raise Error(f"{self.folder / 'config.json'} does not suit cupy_ep: {error}") from None

    def _block(self) -> tuple[int, ...]:
        """The rows and columns that share an FP8 scale, where those come in blocks."""
        groups = self._quantization.get("config_groups") or {}  # Of compressed-tensors.
        stated = [(group.get("weights") or {}).get("block_structure") for group in groups.values()]
        block = next(
            filter(None, [self._quantization.get("weight_block_size"), *stated]), OUR_BLOCK
        )
        with self._blaming_the_config():
            if not isinstance(block, list | tuple) or len(block) != 2:
                raise ValueError(f"weight_block_size must be two numbers, got {block!r}")
            return tuple(check_integer("weight_block_size", one, 1, None) for one in block)

    def _setting(self, *keys: str, kind: type = int, default: Any = None) -> Any:
        """The first of these keys that config.json has a value for."""
        key = next((key for key in keys if self._json.get(key) is not None), keys[-1])
        value = default if self._json.get(key) is None else self._json[key]
        if not isinstance(value, int | float if kind is float else kind):
            problem = "no value" if value is None else f"{value!r}, which is no {kind.__name__},"
            raise Error(f"{self.folder / 'config.json'} has {problem} for {key}")
        return value

    def _has_experts(self, layer: int) -> bool:
        return (
            layer >= self._setting("first_k_dense_replace", default=0)
            and layer % max(1, self._setting("moe_layer_freq", default=1)) == 0
            and (layer + 1) % max(1, self._setting("decoder_sparse_step", default=1)) == 0
            and layer not in self._setting("mlp_only_layers", kind=list, default=[])
        )

    def _prefix(self, layer: int) -> str:
        """A model that was saved without its head has no "model." in its names."""
        is_bare = any(re.match(r"layers\.\d", name) for name in self._files)
        return f"{'' if is_bare else 'model.'}layers.{layer}."

    def _files_of(self, layer: int) -> set[str]:
        prefix = self._prefix(layer)
        return {path.name for name, path in self._files.items() if name.startswith(prefix)}

    def _router(self, tensors: Tensors, config: Config, dtype: str) -> Router:
        family, name = self._family, max(self._family.routers, key=tensors.__contains__)

        def floats(name: str, *shape: int) -> Any:
            values = tensors.read(name, (config.num_experts, *shape))
            return rounded(tensors.prefix + name, values, "float32")

        # Rounding would change some tokens' experts.
        weight = floats(name, config.hidden)
        with np.errstate(over="ignore"):
            if np.array_equal(narrow := weight.astype(dtype), weight):
                weight = narrow
        options = {
            key: floats(name) for key in ("bias", "logit_bias") if (name := getattr(family, key))
        }
        for argument, key in family.settings.items():
            if key not in self._json:
                raise Error(f"{self.folder / 'config.json'} has no value for {key}")
            if self._json[key] is not None or argument == "normalize":
                options[argument] = self._json[key]
        with self._blaming_the_config():
            return Router(weight, config.top_k, scoring=family.scoring, **options)


def _require_all_used(tensors: Tensors, other_experts: set[int]) -> None:
    for name in tensors.unused():
        expert = re.search(r"\.experts\.(\d+)\.", name)
        is_anothers = expert and int(expert[1]) in other_experts
        if name.startswith(_MOE_MODULES) and not (is_anothers or name.endswith(_HARMLESS)):
            raise Error(
                f"{tensors.prefix}{name} would be ignored: config.json does not ask for it, or "
                "cupy_ep does not know what it is for"
            )


def _present(tensors: Tensors, names: Matrices) -> int:
    every = [name.format(expert) for name in (*names.gate_up, names.down) for expert in (0, 1)]
    return sum(name in tensors for name in every)
