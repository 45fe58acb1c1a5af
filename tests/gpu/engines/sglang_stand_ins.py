"""What SGLang's real modules need of the rest of SGLang."""

import logging
import os
import sys
from types import SimpleNamespace
from unittest.mock import Mock

from . import formats, wheels
from .batches import MOST_TOKENS, RANKS

# The engine's global state, which a layer sets before it calls its dispatchers.
forward = SimpleNamespace(is_prefill=False)
resources = SimpleNamespace(buffers={})
deep_gemm = SimpleNamespace(ENABLE_JIT_DEEPGEMM=True)


def choose_scales(ue8m0):
    """SGLang takes UE8M0 scales on Blackwell, and float32 ones on Hopper."""
    deep_gemm.DEEPGEMM_BLACKWELL = deep_gemm.DEEPGEMM_SCALE_UE8M0 = ue8m0
    deep_gemm.DEEPGEMM_NEED_TMA_ALIGNED_SCALES = not ue8m0


def quantize(x, block, column_major_scales, scale_tma_aligned, scale_ue8m0):
    return formats.to_fp8(x, column_major_scales, scale_ue8m0)


class Struct:
    def __init_subclass__(cls, **options):
        pass


def install():
    for version in "", "_V2":
        os.environ[f"SGLANG_DEEPEP{version}_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = str(MOST_TOKENS)
    sys.modules.setdefault("msgspec", SimpleNamespace(Struct=Struct))
    logging.Logger.info_once = logging.Logger.info
    moe = SimpleNamespace(deepep_config="", deepep_v2_mode="direct", tbo_enabled=True)
    answers_of_no = "is_flashinfer_available", "is_hip", "is_npu", "is_sail", "use_aiter"
    wheels.install(
        "sglang",
        deep_gemm_wrapper=deep_gemm,
        get_exec=lambda: SimpleNamespace(moe=moe),
        get_flags=lambda: SimpleNamespace(moe=moe),
        get_global_expert_distribution_recorder=Mock,
        get_is_extend_in_batch=lambda: forward.is_prefill,
        get_parallel=lambda: SimpleNamespace(attn_dp_size=RANKS, tp_group=None),
        get_resources=lambda: resources,
        get_server_args=lambda: None,
        is_blackwell=lambda: deep_gemm.DEEPGEMM_BLACKWELL,
        sglang_per_token_group_quant_fp8=quantize,
        **dict.fromkeys(answers_of_no, lambda: False),
    )
