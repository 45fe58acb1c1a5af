"""Imports a few modules of an engine from its wheel, and stands in for all the others."""

import os
import sys
import zipimport
from importlib.machinery import ModuleSpec
from pathlib import Path

FOLDER_VARIABLE = "CUPY_EP_TEST_ENGINES"

_FUSED_MOE = "vllm.model_executor.layers.fused_moe"
REAL_MODULES = {
    "vllm": [
        "vllm.distributed.device_communicators.all2all",
        "vllm.distributed.device_communicators.base_device_communicator",
        "vllm.envs",
        f"{_FUSED_MOE}.all2all_utils",
        f"{_FUSED_MOE}.modular_kernel",
        f"{_FUSED_MOE}.prepare_finalize.deepep_ht",
        f"{_FUSED_MOE}.prepare_finalize.deepep_ll",
        f"{_FUSED_MOE}.prepare_finalize.deepep_v2",
        f"{_FUSED_MOE}.topk_weight_and_reduce",
        "vllm.utils.math_utils",
        "vllm.v1.worker.ubatching",
    ],
    "sglang": [
        "sglang.srt.environ",
        "sglang.srt.layers.moe.token_dispatcher.base",
        "sglang.srt.layers.moe.token_dispatcher.deepep",
        "sglang.srt.layers.moe.token_dispatcher.deepep_v2",
        "sglang.srt.layers.moe.utils",
    ],
}


def find_wheel(engine):
    folder = os.environ.get(FOLDER_VARIABLE)
    return max(Path(folder).resolve().glob(f"{engine}-*.whl"), default=None) if folder else None


class Missing:
    """What a name without a stand-in gives. It may be imported or annotated with, but not run."""

    def __init__(self, *args, **kwargs):
        raise NotImplementedError(f"{type(self).__name__} has no stand-in")


class Importer:
    """Serves every module of `engine`. One that is not real has all the names of `stand_ins`."""

    def __init__(self, engine, stand_ins):
        self.engine, self.stand_ins, self.wheel = engine, stand_ins, find_wheel(engine)

    def find_spec(self, name, path=None, target=None):
        package, *inner = name.split(".")
        if name in REAL_MODULES[self.engine]:
            folder = self.wheel.joinpath(package, *inner[:-1])
            return zipimport.zipimporter(str(folder)).find_spec(name)
        return ModuleSpec(name, self, is_package=True) if package == self.engine else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def stand_in(name):
            if name.startswith("__") or f"{module.__name__}.{name}" in REAL_MODULES[self.engine]:
                raise AttributeError(name)  # Python then looks for a submodule.
            return self.stand_ins[name] if name in self.stand_ins else type(name, (Missing,), {})

        module.__getattr__ = stand_in


def install(engine, **stand_ins):
    sys.meta_path.insert(0, Importer(engine, stand_ins))
