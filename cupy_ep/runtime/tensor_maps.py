"""The TMA's descriptions of matrices."""

import ctypes
from functools import lru_cache

from ..plan.structs import TENSOR_MAP_WORDS, TensorMap
from .libraries import checked, driver


@lru_cache(maxsize=1024)
def encode_tensor_map(shape: TensorMap, address: int) -> bytes:
    encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2,
        address,
        [*map(driver.cuuint64_t, (shape.row_bytes, shape.rows))],
        [driver.cuuint64_t(shape.stride)],
        [*map(driver.cuuint32_t, (shape.box_bytes, shape.box_rows))],
        [driver.cuuint32_t(1)] * 2,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        # The next step wants the next 128 bytes, and memory is quicker at reading both at once.
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(checked(encoded).getPtr(), 8 * TENSOR_MAP_WORDS)
