"""The shapes of well-known MoE layers."""

from typing import NamedTuple


class Model(NamedTuple):
    hidden: int
    experts: int
    top_k: int


MODELS = {
    "DeepSeek-V3": Model(7168, 256, 8),
    "Kimi-K2": Model(7168, 384, 8),
    "Qwen3-235B": Model(4096, 128, 8),
    "Qwen3-30B": Model(2048, 128, 8),
    "Qwen3-Next": Model(2048, 512, 10),
    "gpt-oss-120b": Model(2880, 128, 4),
    "Mixtral-8x7B": Model(4096, 8, 2),
    "GLM-4.5-Air": Model(4096, 128, 8),
    "Llama-4-Scout": Model(5120, 16, 1),
}
