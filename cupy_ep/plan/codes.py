"""The codes that kernels and host share, read from their declarations in CUDA."""

from .kernels import read_sources
from .structs import read_enum

_STATE = read_sources()["protocol/state.cuh"]

Phase = read_enum("Phase", _STATE)
Loss = read_enum("Loss", _STATE)
BadInput = read_enum("BadInput", _STATE)
LayoutKind = read_enum("LayoutKind", read_sources()["stages/row_layout.cuh"])
Zeroing = read_enum("Zeroing", read_sources()["stages/map_rows.cuh"])
MaskEdit = read_enum("MaskEdit", read_sources()["entry/edit_masks.cu"])
Dtype = read_enum("Dtype", read_sources()["entry/router_logits.cu"])
Half = read_enum("Half", read_sources()["entry/combine.cu"])
