"""Checks and times the exchange and the layer, on one GPU or on all of a launcher's."""

import argparse
import contextlib
import dataclasses
import gc
import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...group import init
from ...plots import new_figure
from ...runtime.communicators import Communicator
from ...runtime.devices import current_gpu
from ...runtime.libraries import cupy
from .. import world
from . import (
    cluster,
    compilers,
    crossings,
    deep_ep,
    exchange,
    experts,
    host,
    layout,
    mirrored,
    plot,
    processes,
    skew,
)
from .cases import (
    CASES,
    SWEEP,
    Compiled,
    Crossings,
    DeepEp,
    Exchange,
    Host,
    Layer,
    Layout,
    Mirrored,
    Processes,
    Skewed,
)

_MODULES: dict[type, Any] = {
    Exchange: exchange,
    Mirrored: mirrored,
    Layer: experts,
    Skewed: skew,
    Layout: layout,
    Crossings: crossings,
    Host: host,
    Compiled: compilers,
    Processes: processes,
    DeepEp: deep_ep,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help=f"of {', '.join(CASES)}; default: all, or under a launcher decode and prefill",
    )
    parser.add_argument("--json", metavar="FILE", help="also write the results to this file")
    parser.add_argument(
        "--plot",
        metavar="FILE",
        nargs="?",
        const="bench.png",
        help="run the tokens-N cases, and draw time against tokens; default: bench.png",
    )
    world.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    names = list(dict.fromkeys([*options.cases, *(SWEEP if options.plot else ())]))
    if unknown := [name for name in names if name not in CASES]:
        raise ValueError(f"there is no case {unknown[0]}; the cases are {', '.join(CASES)}")
    with world.launched(options) as comm:
        if comm.size > 1:
            _run_on_every_rank(comm, names or cluster.DEFAULT_CASES, options)
        elif options.ranks_per_node is not None:
            raise ValueError("--ranks-per-node needs several ranks: start this with a launcher")
        else:
            _report(names or [*CASES], lambda case: _MODULES[type(case)].measure(case), options)
    return 0


def _run_on_every_rank(comm: Communicator, names: Sequence[str], options: Any) -> None:
    others = [name for name in names if not isinstance(CASES[name], Exchange)]
    if others or options.plot:
        raise ValueError(f"{[*others, '--plot'][0]} is for one process, without a launcher")
    with init(comm) as group:
        measure = partial(cluster.measure, group, ranks_per_node=options.ranks_per_node)
        if group.rank == 0:
            _report(names, measure, options)
        for name in names if group.rank else ():
            _measure(name, measure)


def _report(names: Sequence[str], measure: Callable[[Any], list[Any]], options: Any) -> None:
    gpu = current_gpu()
    if options.plot:
        # An empty picture at once, so that a bad path or format fails before the measurements.
        (picture := new_figure(9, 3.6)).savefig(options.plot)
    report: dict[str, Any] = {"gpu": gpu.name, "cupy": cupy.__version__, "cases": {}}

    # Opened first, so that a bad path fails before the measurements and not after.
    with open(options.json, "w") if options.json else contextlib.nullcontext() as file:
        print(gpu.name, flush=True)
        heading = None
        for number, name in enumerate(names, 1):
            _show_progress(f"[{number}/{len(names)}] checking and timing {name}")
            figures = _measure(name, measure)
            _show_progress("")
            if heading != figures[0].heading():
                legend, columns = heading = figures[0].heading()
                print(f"\n{legend}\n\n{_line('case', 'step', columns)}")
            for figure in figures:
                print(_line(name, figure.step, figure.cells()), flush=True)
            steps = {figure.step: figure._asdict() for figure in figures}
            report["cases"][name] = {"case": dataclasses.asdict(CASES[name]), **steps}
        if file:
            json.dump(report, file, indent=2)
    if options.plot:
        plot.draw(picture, report)
        picture.savefig(options.plot)


def _measure(name: str, measure: Callable[[Any], list[Any]]) -> list[Any]:
    with cupy.cuda.Stream(non_blocking=True):
        figures = measure(CASES[name])
    gc.collect()
    current_gpu().synchronize("the benchmark")
    cupy.get_default_memory_pool().free_all_blocks()
    return figures


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)


def _line(case: str, step: str, cells: Sequence[str]) -> str:
    label = f"{case:<{min(27, 36 - len(step))}}{step}"
    return f"{label:<37}" + "".join(f"{cell:>11}" for cell in cells)
