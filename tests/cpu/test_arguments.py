"""What is refused before any GPU is needed."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep.config import geometry_of
from cupy_ep.plan.formats import ArraySpec, Payload, Rows
from cupy_ep.plan.layout import LayoutShape

CONFIG = ep.Config(8, 2, 256, 128)
GEOMETRY = geometry_of(CONFIG, 2)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"num_experts": 4097}, ValueError, "num_experts must be from 1 to 4096, got 4097"),
        ({"num_experts": 8.0}, TypeError, "num_experts must be an integer, got 8.0"),
        ({"top_k": 33}, ValueError, "top_k must be from 1 to 32"),
        ({"top_k": 9}, ValueError, r"top_k must be at most num_experts \(8\)"),
        ({"top_k": True}, TypeError, "top_k must be an integer"),
        ({"hidden": 100}, ValueError, "hidden must be a multiple of 8, got 100"),
        ({"hidden": 32776}, ValueError, "hidden must be from 1 to 32768"),
        ({"max_tokens": 0}, ValueError, "max_tokens must be from 1 to 262144, got 0"),
        ({"dtype": np.float64}, ValueError, "dtype must be .*, got 'float64'"),
        ({"dtype": None}, ValueError, "dtype must be"),
        ({"reduction": "sum"}, ValueError, "reduction must be 'partial' or 'exact'"),
        ({"num_sms": 0}, ValueError, "num_sms must be at least 1"),
        ({"timeout": float("nan")}, ValueError, "timeout must be positive and finite"),
        ({"timeout": "1"}, TypeError, "timeout must be a number"),
        ({"forward": 1}, TypeError, "forward must be True, False or None"),
    ],
)
def test_a_bad_config_names_its_field(changes, error, message):
    with pytest.raises(error, match=message):
        dataclasses.replace(CONFIG, **changes)


def test_masking_never_forwards():
    with pytest.raises(ValueError, match="forward must not be True with on_timeout='mask'"):
        ep.Config(8, 2, 8, 4096, forward=True, on_timeout="mask")
    assert not geometry_of(
        ep.Config(8, 2, 8, 4096, ranks_per_node=2, on_timeout="mask"), 4
    ).forwards


def test_a_config_is_frozen_and_takes_any_name_for_its_dtype():
    class TorchDtype:
        def __str__(self):
            return "torch.bfloat16"

    for dtype in (ml_dtypes.bfloat16, np.dtype("bfloat16"), TorchDtype()):
        assert ep.Config(np.int64(8), 2, 256, 128, dtype=dtype) == CONFIG
    with pytest.raises(dataclasses.FrozenInstanceError):
        CONFIG.hidden = 8


def payload(x, scales=None, quantize=None, scale_format="float32"):
    specs = (spec and ArraySpec(*spec) for spec in (x, scales))
    return lambda: Payload.choose(GEOMETRY, *specs, quantize, scale_format)


def rows(*arguments):
    return lambda: Rows.choose(GEOMETRY, 0, *arguments)


def layout(shape, dtype, *arguments):
    return lambda: LayoutShape.of(ArraySpec(shape, dtype), *arguments)


TOKENS, BYTES, SCALES = ((4, 256), "bfloat16"), ((4, 256), "uint8"), ((4, 2), "float32")


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: CONFIG.buffer_bytes(9), ValueError, r"num_ranks must be at most num_experts"),
        (lambda: CONFIG.buffer_bytes(257), ValueError, "num_ranks must be from 1 to 256"),
        (lambda: ep.Buffer(None, CONFIG), TypeError, "group must come from init or spawn"),
        (lambda: ep.LocalCluster({}, 2), TypeError, "config must be a Config, got dict"),
        (lambda: ep.LocalCluster(CONFIG, 2, schedule="fast"), ValueError, "schedule must be"),
        (lambda: ep.init("world"), TypeError, "comm must be an mpi4py communicator"),
        (lambda: ep.spawn(lambda group: 0, 2), TypeError, "top level of a module"),
        (lambda: ep.spawn(print, 0), ValueError, "num_ranks must be from 1"),
        (payload(((4, 128), "bfloat16")), ValueError, r"\[any, 256\], got \[4, 128\]"),
        (payload(((4, 256), "float32")), TypeError, "x must have dtype bfloat16, got float32"),
        (payload(BYTES), TypeError, "uint8 needs scales="),
        (
            payload(TOKENS, quantize="int8"),
            ValueError,
            "quantize must be None, 'fp8', 'mxfp8' or 'nvfp4'",
        ),
        (payload(TOKENS, scale_format="ue8m0"), ValueError, "needs quantize='fp8'"),
        (payload(BYTES, SCALES, "fp8"), ValueError, "quantize must be None with scales"),
        (payload(BYTES, ((3, 2), "float32")), ValueError, r"scales must have shape \[4, any\]"),
        (payload(((4, 999), "uint8"), SCALES), ValueError, "must fit in the 512 bytes"),
        (rows("token", 1, None), ValueError, "layout must be 'expert', 'batched' or 'rank'"),
        (rows("rank", 8, None), ValueError, "expert_alignment must be 1 in the rank layout"),
        (rows("batched", 1, 5), ValueError, "capacity must be None in the batched layout"),
        (rows("expert", 1, -1), ValueError, "capacity must be from 0"),
        (layout((4, 2), "float32", 8, 2, None), TypeError, "topk_idx must have dtype int32"),
        (layout((4, 33), "int32", 64, 2, None), ValueError, "columns must be from 1 to 32"),
        (layout((4, 2), "int32", 8, 9, None), ValueError, "num_ranks must be from 1 to 8"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
