"""The layer that the demo runs: a checkpoint's, or one with seeded weights."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..buffer import Buffer
from ..checkpoint import Checkpoint
from ..checkpoint.files import INDEX
from ..config import Config
from ..errors import Error
from ..experts import Experts
from ..moe import MoE
from ..router import Router

TOKENS = 64
_HIDDEN, _INTERMEDIATE, _TOP_K, _FEWEST_EXPERTS = 1024, 512, 4, 32

Parts = tuple[Router, Experts, Experts | None]


def _normal(seed: tuple[int, ...], rows: int, columns: int, spread: float = 1.0) -> Any:
    return spread * np.random.default_rng(seed).standard_normal((rows, columns), np.float32)


def tokens(config: Config, rank: int, step: int) -> Any:
    return _normal((0, rank, step), TOKENS, config.hidden).astype(config.dtype)


class SeededLayer(NamedTuple):
    config: Config
    name: str = "A layer with random weights"

    @classmethod
    def for_ranks(cls, num_ranks: int) -> "SeededLayer":
        return cls(Config(max(_FEWEST_EXPERTS, num_ranks), _TOP_K, _HIDDEN, TOKENS))

    def read(self, experts: Sequence[int]) -> Parts:
        def matrix(seed: tuple[int, ...], rows: int, columns: int) -> Any:
            return _normal(seed, rows, columns, columns**-0.5).astype("bfloat16")

        gate_up = np.stack([matrix((2, e), 2 * _INTERMEDIATE, _HIDDEN) for e in experts])
        down = np.stack([matrix((3, e), _HIDDEN, _INTERMEDIATE) for e in experts])
        router = Router(matrix((1,), self.config.num_experts, _HIDDEN), _TOP_K)
        return router, Experts(gate_up, down), None

    def load(self, buffer: Buffer) -> MoE:
        return MoE(buffer, *self.read(buffer.local_experts))


class TrainedLayer(NamedTuple):
    config: Config
    name: str
    checkpoint: Checkpoint
    number: int

    @classmethod
    def of(cls, model: str, number: int | None) -> "TrainedLayer":
        """`model` is a folder, or a name on the Hugging Face Hub."""
        is_local = Path(model).expanduser().exists() or model.startswith((".", "/", "~"))
        folder = model if is_local else _download(model, "config.json", INDEX, "model.safetensors")
        checkpoint = Checkpoint(folder)
        number = next(iter(checkpoint.layers), 0) if number is None else number
        if number not in checkpoint.layers:
            raise ValueError(
                f"--layer must be one with experts, of {checkpoint.layers}, got {number}"
            )
        if not is_local:
            _download(model, "config.json", *checkpoint._files_of(number))
        return cls(
            checkpoint.config(max_tokens=TOKENS), f"Layer {number} of {model}", checkpoint, number
        )

    def read(self, experts: Sequence[int]) -> Parts:
        return self.checkpoint.read(self.number, experts)

    def load(self, buffer: Buffer) -> MoE:
        return MoE.load(buffer, self.checkpoint, self.number)


def _download(name: str, *files: str) -> str:
    try:
        hub = importlib.import_module("huggingface_hub")
    except ImportError:
        raise Error(f'{name} is no folder, and downloading it needs the "hub" extra') from None
    try:
        return hub.snapshot_download(name, allow_patterns=[*files])
    except Exception as error:  # Its HTTP library's, too.
        raise Error(f"{name} is no folder, and cannot be downloaded: {error}") from None
