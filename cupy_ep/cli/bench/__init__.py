"""Checks and times dispatch, combine and the experts, with all ranks on one GPU."""

import argparse
import contextlib
import dataclasses
import gc
import json
import sys
from typing import Any

from ...runtime.devices import current_gpu
from ...runtime.libraries import cupy
from . import exchange, experts, layout
from .cases import CASES, Exchange, Experts, Layout
from .tools import Figure

_MODULES: dict[type, Any] = {Exchange: exchange, Experts: experts, Layout: layout}
_COLUMNS = "{:<18}{:<10}{:>10}{:>10}{:>12}{:>10}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; default: all"
    )
    parser.add_argument("--json", metavar="FILE", help="also write the results to this file")


def run(options: argparse.Namespace) -> int:
    names = list(dict.fromkeys(options.cases or CASES))
    if unknown := [name for name in names if name not in CASES]:
        raise ValueError(f"there is no case {unknown[0]}; the cases are {', '.join(CASES)}")
    gpu = current_gpu()
    report: dict[str, Any] = {"gpu": gpu.name, "cupy": cupy.__version__, "cases": {}}

    # Opened first, so that a bad path fails before the measurements and not after.
    with open(options.json, "w") if options.json else contextlib.nullcontext() as file:
        print(f"{gpu.name}: median microseconds for all ranks together, in loopback on this GPU.")
        print("Floor: a memory copy of the fewest bytes. Link: what would pass between GPUs.\n")
        print(_COLUMNS.format("case", "step", "time", "floor", "plain CuPy", "link MB"), flush=True)
        for number, name in enumerate(names, 1):
            _show_progress(f"[{number}/{len(names)}] checking and timing {name}")
            figures = _measure(name)
            _show_progress("")
            for figure in figures:
                print(_format(name, figure), flush=True)
            steps = {figure.step: figure._asdict() for figure in figures}
            report["cases"][name] = {"case": dataclasses.asdict(CASES[name]), **steps}
        if file:
            json.dump(report, file, indent=2)
    return 0


def _measure(name: str) -> list[Figure]:
    case = CASES[name]
    with cupy.cuda.Stream(non_blocking=True):
        figures = _MODULES[type(case)].measure(case)
    gc.collect()
    current_gpu().synchronize("the benchmark")
    cupy.get_default_memory_pool().free_all_blocks()
    return figures


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)


def _format(name: str, figure: Figure) -> str:
    megabytes = None if figure.link_bytes is None else figure.link_bytes / 1e6
    numbers = figure.time_us, figure.floor_us, figure.baseline_us, megabytes
    return _COLUMNS.format(name, figure.step, *("-" if n is None else f"{n:.1f}" for n in numbers))
