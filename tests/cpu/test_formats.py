"""The reference's narrow formats, against each format's table of values from ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupy_ep import reference
from cupy_ep.reference.formats import as_fp8_reply
from tests import samples

E4M3 = np.arange(127, dtype="uint8").view(ml_dtypes.float8_e4m3fn).astype("float64")
E2M1 = np.arange(8, dtype="uint8").view(ml_dtypes.float4_e2m1fn).astype("float64")
E8M0 = np.arange(255, dtype="uint8").view(ml_dtypes.float8_e8m0fnu).astype("float64")

ROUND_TRIPS = {
    32: lambda x: reference.dequantize(*reference.quantize_mxfp8(x)),
    128: as_fp8_reply,
    16: lambda x: reference.dequantize(*reference.quantize_nvfp4(x)),
}


def nearest(table, values):
    """The codes of their magnitudes. The even ones come first, and so win a tie."""
    order = np.r_[: len(table) : 2, 1 : len(table) : 2]
    return order[abs(abs(np.asarray(values))[..., None] - table[order]).argmin(axis=-1)]


def blocks_of(row, channels):
    return np.split(row.astype("float64"), range(channels, len(row), channels))


@st.composite
def rows(draw, least, most):
    rng, size = np.random.default_rng(draw(st.integers(0, 2**32))), 8 * draw(st.integers(1, 40))
    values = rng.standard_normal(size) * 2.0 ** (draw(st.integers(least, most)))
    return (values * 2.0 ** rng.integers(-12, 1, size) * (rng.random(size) < 0.8)).astype(
        "bfloat16"
    )


@given(rows(-133, 124), st.sampled_from([32, 128]))
def test_a_microscaled_value_is_the_nearest_under_the_least_scale_that_fits(row, channels):
    wanted = []
    for block in blocks_of(row, channels):
        scale = E8M0[abs(block).max() <= 448 * E8M0][0]
        wanted += [*np.sign(block) * E4M3[nearest(E4M3, block / scale)] * scale]
    np.testing.assert_array_equal(ROUND_TRIPS[channels](row), wanted)


@given(rows(-14, 14), st.sampled_from([1.0, 2**-3, 64.0]))
def test_an_nvfp4_value_is_the_nearest_under_its_blocks_scale(row, factor):
    codes, scales = reference.quantize_nvfp4(row, factor)
    ours = blocks_of(reference.dequantize(codes, scales, factor), 16)
    for block, scale, got in zip(blocks_of(row, 16), scales.astype("float64"), ours, strict=True):
        # The cast multiplies by reciprocals in float32, which can tip a tie either way.
        nudges = np.array([[1 - 2**-22], [1 + 2**-22]])
        assert scale in E4M3[nearest(E4M3, nudges * abs(block).max() / 6 * factor)]
        magnitudes = E2M1[nearest(E2M1, nudges * block * factor / (scale or np.inf))]
        assert (np.sign(block) * magnitudes * scale / factor == got).any(axis=0).all()


def test_the_bits_of_known_values():
    x = np.zeros(40, "float32")
    x[:5], x[32] = (6, -0.5, 2.5, -0.0, 0.25), 449
    codes, scales = reference.quantize_nvfp4(x)
    assert codes[:3].tolist() == [0x97, 0x84, 0x00]
    assert scales.tolist() == [1, 0, 72]
    with pytest.raises(ValueError, match="view those of NVFP4 as float8_e4m3fn"):
        reference.dequantize(codes, scales.view("uint8"))
    codes, scales = reference.quantize_mxfp8(x)
    assert codes[[0, 1, 32]].tolist() == [384, -32, 224]
    assert scales.tolist() == [127 - 6, 127 + 1]


@pytest.mark.parametrize("channels", ROUND_TRIPS)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_value_spoils_no_other_block(channels, bad):
    x = samples.values(np.random.default_rng(0), (3, 384), "bfloat16")
    x[1, 130] = 0
    wanted = ROUND_TRIPS[channels](x)
    x[1, 130] = bad
    takes_its_block = channels == 16 or np.isinf(bad)
    wanted[1, slice(128, 128 + channels) if takes_its_block else 130] = np.nan
    np.testing.assert_array_equal(ROUND_TRIPS[channels](x), wanted)
