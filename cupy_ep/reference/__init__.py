"""The exchange, the router and the experts in plain NumPy: the specification that the kernels meet.

`dispatch` and `combine` take and return a list with an entry for each rank, as `LocalCluster` does.
Where the kernels leave memory unwritten, the results here hold zeros.
"""

from .exchange import combine, combine_weights, dispatch, get_dispatch_layout
from .formats import dequantize, quantize, quantize_mxfp8, quantize_nvfp4
from .layer import moe, route, swiglu

__all__ = [
    "combine",
    "combine_weights",
    "dequantize",
    "dispatch",
    "get_dispatch_layout",
    "moe",
    "quantize",
    "quantize_mxfp8",
    "quantize_nvfp4",
    "route",
    "swiglu",
]
