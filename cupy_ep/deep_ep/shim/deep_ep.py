"""What `import deep_ep` finds under `cupy-ep as-deep-ep`, which puts this folder first on the path.

Every module that any release of DeepEP has its interface in holds all of ours.
"""

import contextlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from cupy_ep import deep_ep as _ours

# As DeepEP does, so that `topk_idx_t` is PyTorch's.
with contextlib.suppress(ImportError):
    import torch  # noqa: F401

_INTERFACE = {name: getattr(_ours, name) for name in _ours.__all__}
_SUBMODULES = (
    "buffer",
    "buffers",
    "buffers.legacy",
    "buffers.elastic",
    "utils",
    "utils.event",
    "_C",
)

__path__: list[str] = []
__all__ = [*_INTERFACE]
__version__ = "2.1.0"  # Of the release that has both interfaces.
globals().update(_INTERFACE)

for _name in (f"{__name__}.{name}" for name in _SUBMODULES):
    _parent, _, _child = _name.rpartition(".")
    sys.modules[_name] = module_from_spec(ModuleSpec(_name, None, is_package=True))
    vars(sys.modules[_name]).update(_INTERFACE)
    setattr(sys.modules[_parent], _child, sys.modules[_name])
