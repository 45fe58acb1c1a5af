"""What vLLM's real modules need of the rest of vLLM."""

import os
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import torch
import triton
import triton.language

from . import formats, wheels
from .batches import RANK, RANKS

# Each of two overlapped batches has a thread, and a context of its own.
forward_context = threading.local()


def set_forward_context(batch):
    sizes = torch.tensor(batch.sizes)
    forward_context.dp_metadata = SimpleNamespace(num_tokens_across_dp_cpu=sizes)


class Platform:
    def fp8_dtype(self):
        return formats.FP8

    def __getattr__(self, question):
        return lambda: question in ("is_cuda", "is_cuda_alike")


def quantize(x, scale, quant_dtype, *args, **kwargs):
    return (x, None) if quant_dtype is None else formats.to_fp8(x)


def install():
    os.environ.update(EP_DISABLE_GIN="1", VLLM_DEEPEPLL_NVFP4_DISPATCH="1")
    parallel_config = SimpleNamespace(enable_fault_tolerance=False)
    answers_of_no = "has_mooncake_ep", "has_moonep", "has_mori", "has_nixl_ep"
    wheels.install(
        "vllm",
        MoEActivation=Mock(),
        PIN_MEMORY=True,
        current_platform=Platform(),
        current_stream=torch.cuda.current_stream,
        get_current_vllm_config=lambda: SimpleNamespace(parallel_config=parallel_config),
        get_dp_group=lambda: SimpleNamespace(rank_in_group=RANK, world_size=RANKS),
        get_forward_context=lambda: forward_context,
        get_tp_group=lambda: None,
        has_deep_ep=lambda: True,
        has_deep_ep_v2=lambda: True,
        in_the_same_node_as=lambda group, source_rank: [True] * RANKS,
        init_logger=lambda name: Mock(),
        is_forward_context_available=lambda: True,
        moe_kernel_quantize_input=quantize,
        tl=triton.language,
        triton=triton,
        **dict.fromkeys(answers_of_no, lambda: False),
    )
