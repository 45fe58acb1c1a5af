"""Runs a command in which `import deep_ep` gives cupy_ep's, in its own workers too."""

import argparse
import os
from pathlib import Path
from typing import NoReturn

from .. import deep_ep

_SHIM = Path(deep_ep.__file__).with_name("shim")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", metavar="COMMAND")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGUMENT")


def run(options: argparse.Namespace) -> NoReturn:
    path = os.pathsep.join(filter(None, (str(_SHIM), os.environ.get("PYTHONPATH"))))
    # vLLM would otherwise require NCCL's GIN for V2, which only DeepEP's own kernels use.
    environment = {"EP_DISABLE_GIN": "1", **os.environ, "PYTHONPATH": path}
    try:
        os.execvpe(options.command, [options.command, *options.arguments], environment)
    except OSError as error:
        raise OSError(f"cannot run {options.command}: {error.strerror}") from None
