"""The cast divides by a corrected reciprocal. Its FP8 must be that of a true division."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import settings

from cupy_ep.plan.builds import element_constants

from .machine import Machine, address
from .toolchain import Edit, KernelOfTests, needs_compiler

pytestmark = needs_compiler

# The long profile tries every scale.
STRIDE = 1 if settings().max_examples > 100 else 37


def count_wrong(dtype, *edits):
    constants = {"kThreads": 32}
    constants |= dict.fromkeys(("kTopK", "kExperts", "kRanks", "kRanksPerNode"), 1)
    kernel = KernelOfTests("division", constants | element_constants(dtype))
    end = int(np.array(ml_dtypes.finfo(dtype).max, dtype).view(np.uint16)) + 1
    wrong, machine = np.zeros(1, "int64"), Machine(1, 0, edits)
    machine.launch(0, kernel.launch(1, end=end, stride=STRIDE, wrong=address(wrong)))
    machine.run(0)
    return wrong[0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_value_rounds_as_in_a_true_division(dtype):
    assert count_wrong(dtype) == 0


def test_the_reciprocal_alone_would_not():
    plain = Edit("blocks.cuh", "return fmaf(-excess, reciprocal_, estimate);", "return estimate;")
    assert count_wrong("bfloat16", plain) > 0
