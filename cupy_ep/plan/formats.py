"""What a dispatch sends for each token, and the arrays in which it arrives."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

from .checks import Shaped, check_array, check_choice, check_integer
from .sizes import FP8, ITEM_BYTES, Geometry, Slot, ceil_div, round_up

LAYOUTS = ("expert", "batched", "rank")
CASTS = ("fp8", "mxfp8", "nvfp4")
MXFP8_CHANNELS, NVFP4_CHANNELS = 32, 16  # That share a scale.
SCALE_FORMATS = ("float32", "power_of_two", "ue8m0")
SCALE_ORDERS = ("row", "column")
RESULT_FIELDS = (
    "x",
    "scales",
    "counts",
    "offsets",
    "num_rows",
    "source",
    "source_counts",
    "topk_idx",
    "topk_weights",
)
GIVEN_SCALE_DTYPES = ("float32", "int32", "bfloat16", "float16", "uint8", FP8)

# With these, every row number fits in 31 bits.
MAX_ALIGNMENT = 1 << 16
MAX_CAPACITY = 1 << 30


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    # If not 0, the last two axes are column-major, with so many items from a column to the next.
    column_stride: int = 0

    @property
    def storage(self) -> ArraySpec:
        """The contiguous array that holds this one."""
        if not self.column_stride:
            return self
        *batches, _, columns = self.shape
        return ArraySpec((*batches, columns, self.column_stride), self.dtype)

    def within(self, storage: Any) -> Any:
        """This array, as a view of any framework's `storage`."""
        if not self.column_stride:
            return storage
        rows = self.shape[-2]
        return (storage if rows == self.column_stride else storage[..., :rows]).swapaxes(-1, -2)


class Payload(NamedTuple):
    """A token's row and scales in the result. The dispatch kernels are compiled for one."""

    dtype: str
    width: int
    scale_dtype: str | None = None
    scale_width: int = 0
    cast: str | None = None  # If the send casts: "mxfp8", "nvfp4", or FP8's scale format.

    @classmethod
    def choose(
        cls,
        geometry: Geometry,
        x: Shaped | None,
        scales: Shaped | None,
        quantize: str | None,
        scale_format: str,
    ) -> Payload:
        """Checks `x`, if there is one, and `scales` on the way."""
        check_choice("quantize", quantize, (None, *CASTS))
        check_choice("scale_format", scale_format, SCALE_FORMATS)
        if quantize != "fp8" and scale_format != "float32":
            raise ValueError(f"scale_format={scale_format!r} needs quantize='fp8'")
        if scales is not None:
            if quantize is not None:
                raise ValueError("quantize must be None with scales, which say that x is quantized")
            return cls._given(geometry, x, scales)
        if x is not None:
            if x.dtype in (FP8, "uint8"):
                raise TypeError(f"x must have dtype {geometry.dtype}; {x.dtype} needs scales=")
            check_array("x", x, (None, geometry.hidden), (geometry.dtype,))
        if quantize is None:
            return cls(geometry.dtype, geometry.hidden)
        if quantize == "mxfp8":
            blocks = ceil_div(geometry.hidden, MXFP8_CHANNELS)
            return cls(FP8, geometry.hidden, "uint8", blocks, quantize)
        if quantize == "nvfp4":
            blocks = ceil_div(geometry.hidden, NVFP4_CHANNELS)
            return cls("uint8", geometry.hidden // 2, FP8, blocks, quantize)
        if scale_format == "ue8m0":
            words = ceil_div(geometry.scales_per_row, 4)
            return cls(FP8, geometry.hidden, "int32", words, scale_format)
        return cls(FP8, geometry.hidden, "float32", geometry.scales_per_row, scale_format)

    @classmethod
    def _given(cls, geometry: Geometry, x: Shaped | None, scales: Shaped) -> Payload:
        if x is None:
            raise TypeError("x must be given with scales, got None")
        check_array("x", x, (None, geometry.hidden if x.dtype == FP8 else None), (FP8, "uint8"))
        check_array("scales", scales, (x.shape[0], None), GIVEN_SCALE_DTYPES)
        payload = cls(x.dtype, x.shape[1], scales.dtype, scales.shape[1])
        if not (payload.width and payload.scale_width):
            raise ValueError(
                f"x and scales must have columns, got {list(x.shape)} and {list(scales.shape)}"
            )
        if payload.slot(geometry).nbytes > geometry.largest_slot_bytes:
            raise ValueError(
                f"a row of x and its scales must fit in the {geometry.row_bytes} bytes of an "
                f"unquantized token, got {payload.row_bytes} and {payload.scale_bytes} bytes"
            )
        return payload

    @property
    def row_bytes(self) -> int:
        return self.width * ITEM_BYTES[self.dtype]

    @property
    def scale_bytes(self) -> int:
        return self.scale_width * ITEM_BYTES[self.scale_dtype] if self.scale_dtype else 0

    def slot(self, geometry: Geometry) -> Slot:
        # These travel as float32, and are packed on arrival.
        scale_bytes = 4 * geometry.scales_per_row if self.cast == "ue8m0" else self.scale_bytes
        return Slot(self.row_bytes, scale_bytes, geometry.metadata_bytes)


class Rows(NamedTuple):
    """How one rank's result is laid out."""

    layout: str
    alignment: int
    shape: tuple[int, ...]  # Without the channels.
    capacity: int

    @classmethod
    def choose(
        cls, geometry: Geometry, rank: int, layout: Any, alignment: Any, capacity: Any
    ) -> Rows:
        check_choice("layout", layout, LAYOUTS)
        alignment = check_integer("expert_alignment", alignment, 1, MAX_ALIGNMENT)
        if alignment != 1 and layout != "expert":
            raise ValueError(f"expert_alignment must be 1 in the {layout} layout, got {alignment}")
        experts, arrivals = len(geometry.local_experts(rank)), geometry.most_arrivals

        if capacity is not None:
            capacity = check_integer("capacity", capacity, 0, MAX_CAPACITY)
        if layout == "batched":
            if capacity not in (None, experts * arrivals):
                raise ValueError(f"capacity must be None in the batched layout, got {capacity}")
            return cls(layout, alignment, (experts, arrivals), experts * arrivals)
        if capacity is None and layout == "rank":
            capacity = arrivals
        elif capacity is None:
            padded = arrivals * min(geometry.top_k, experts) + experts * (alignment - 1)
            capacity = min(padded // alignment * alignment, experts * round_up(arrivals, alignment))
        return cls(layout, alignment, (capacity,), capacity)

    def resized(self, capacity: int) -> Rows:
        return Rows(self.layout, self.alignment, (capacity,), capacity)


class ResultFormat(NamedTuple):
    """Everything that decides the arrays of a Dispatched."""

    payload: Payload
    rows: Rows
    scale_order: str = "row"

    def __str__(self) -> str:
        payload, rows = self.payload, self.rows
        text = f"{rows.layout} layout {[*rows.shape, payload.width]} of {payload.dtype}"
        if payload.scale_dtype:
            scales = payload.cast or f"given {payload.scale_dtype}"
            text += f" with {payload.scale_width} {scales} scales by {self.scale_order}"
        return text + (f" aligned to {rows.alignment}" if rows.alignment > 1 else "")

    def check(self) -> None:
        check_choice("scale_order", self.scale_order, SCALE_ORDERS)
        dtype = self.payload.scale_dtype
        if self.scale_order == "column" and dtype not in ("float32", "int32"):
            raise ValueError(f"scale_order='column' needs float32 or int32 scales, got {dtype}")

    @property
    def scale_column_stride(self) -> int:
        """0 if row-major. Columns start on 16 bytes, as tensor-memory loads require."""
        return round_up(self.rows.shape[-1], 4) if self.scale_order == "column" else 0


class Options(NamedTuple):
    """The arguments that decide a result's format. None leaves one to a handle, or the default."""

    layout: str | None = None
    quantize: str | None = None
    scale_format: str = "float32"
    scale_order: str = "row"
    expert_alignment: int | None = None
    capacity: int | None = None

    def choose(
        self,
        geometry: Geometry,
        rank: int,
        x: Shaped | None,
        scales: Shaped | None,
        like: Rows | None = None,
    ) -> ResultFormat:
        defaults = (like.layout, like.alignment, like.capacity) if like else ("expert", 1, None)
        asked = {name: getattr(self, name) for name in ("layout", "expert_alignment", "capacity")}
        chosen = []
        for (name, value), default in zip(asked.items(), defaults, strict=True):
            if like and value not in (None, default):
                raise ValueError(f"{name} must be {default!r}, as in handle or out, got {value!r}")
            chosen.append(default if value is None else value)
        form = ResultFormat(
            Payload.choose(geometry, x, scales, self.quantize, self.scale_format),
            Rows.choose(geometry, rank, *chosen),
            self.scale_order,
        )
        form.check()
        return form


@lru_cache(maxsize=256)
def result_arrays(geometry: Geometry, rank: int, form: ResultFormat) -> dict[str, ArraySpec]:
    """The arrays that a Dispatched has, by field name."""
    payload, rows = form.payload, form.rows.shape
    experts = len(geometry.local_experts(rank))
    arrays = {
        "x": ArraySpec((*rows, payload.width), payload.dtype),
        "counts": ArraySpec((experts,), "int32"),
        "num_rows": ArraySpec((1,), "int32"),
        "source": ArraySpec(rows, "int32"),
        "source_counts": ArraySpec((geometry.num_ranks,), "int32"),
    }
    if payload.scale_dtype:
        arrays["scales"] = ArraySpec(
            (*rows, payload.scale_width), payload.scale_dtype, form.scale_column_stride
        )
    if form.rows.layout == "rank":
        arrays["topk_idx"] = ArraySpec((*rows, geometry.top_k), "int32")
        arrays["topk_weights"] = ArraySpec((*rows, geometry.top_k), "float32")
    else:
        arrays["offsets"] = ArraySpec((experts + 1,), "int32")
        arrays["topk_weights"] = ArraySpec(rows, "float32")
    return arrays
