"""Compares results, as NumPy arrays, with the reference's."""

import ml_dtypes
import numpy as np

LABELS = ("counts", "offsets", "num_rows", "source", "source_counts", "topk_idx", "topk_weights")


def same_bits(got, expected, what=""):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), what
    bits = f"uint{8 * got.itemsize}"
    np.testing.assert_array_equal(got.view(bits), expected.view(bits), err_msg=what)


def defined_rows(expected):
    """Those that hold a token, and in the expert layout the zeros between them."""
    if expected.offsets is not None and expected.source.ndim == 1:
        return np.arange(len(expected.source)) < expected.offsets[-1]
    return expected.source >= 0


def dispatch(got, expected, what="", zero_unused=False):
    """`got` maps the names of the fields that are not None to arrays."""
    fields = {name for name in ("x", "scales", *LABELS) if getattr(expected, name) is not None}
    assert set(got) == fields, what
    for name in sorted(fields, key=lambda name: name not in LABELS):
        ours, theirs = got[name], getattr(expected, name)
        if name not in LABELS and not zero_unused:
            assert ours.shape == theirs.shape, f"{what} {name}"
            ours, theirs = ours[defined_rows(expected)], theirs[defined_rows(expected)]
        same_bits(ours, theirs, f"{what} {name}")


def dispatches(got, expected, zero_unused=False):
    for rank, pair in enumerate(zip(got, expected, strict=True)):
        dispatch(*pair, f"rank {rank}", zero_unused)


def combine(got, expected, what=""):
    """The reference sums in the kernels' order, but rounds twice where they fuse a multiply-add.

    So a result is almost always the same bits, and otherwise a rounding step of a term away.
    """
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), what
    step = float(ml_dtypes.finfo(got.dtype).eps)
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    tolerance = step * np.abs(expected).max(axis=1, keepdims=True)
    assert (np.abs(got - expected) <= tolerance).all(), f"{what} combine is off"
    assert np.count_nonzero(got != expected) <= 1 + got.size // 1000, f"{what} combine is inexact"


def combines(got, expected):
    for rank, pair in enumerate(zip(got, expected, strict=True)):
        combine(*pair, f"rank {rank}")


def rows_are_near(rows, wanted, is_fp8=False):
    """Up to the order of the sums, which makes some values round the other way."""
    rows, wanted = rows.astype("float32"), wanted.astype("float32")
    errors, norms = np.linalg.norm(rows - wanted, axis=-1), np.linalg.norm(wanted, axis=-1)
    # One step of e4m3 is up to an eighth, and in a short row one value can be most of the norm.
    assert (errors <= (2**-3 if is_fp8 else 2**-7) * norms).all()
    assert np.linalg.norm(errors) <= (2**-6 if is_fp8 else 2**-7) * np.linalg.norm(norms)
