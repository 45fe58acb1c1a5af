"""Starts the ranks of a group on this host."""

import contextlib
import functools
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from .compilers import untraced
from .group import Group, give_up_all
from .plan.checks import check_integer
from .plan.sizes import MAX_RANKS
from .runtime import mps
from .runtime.devices import count_gpus
from .runtime.libraries import cupy
from .runtime.processes import Link, run_ranks

Result = TypeVar("Result")


@untraced
def spawn(fn: Callable[..., Result], num_ranks: int, *args: Any) -> list[Result]:
    """Runs `fn(group, *args)` in a new process for each rank, and returns the results.

    Ranks share GPUs when there are too few, under a private MPS daemon if MPS is installed. If one
    rank raises, all are stopped and its exception is raised here. `fn`, `args` and the results are
    pickled, and a script must call this under `if __name__ == "__main__":`.
    """
    num_ranks = check_integer("num_ranks", num_ranks, 1, MAX_RANKS)
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    try:
        pickle.dumps(fn)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"fn must be defined at the top level of a module, got {fn!r}") from error

    with contextlib.ExitStack() as stack:
        sharing = num_ranks > count_gpus()
        environment = stack.enter_context(mps.private_daemon()) if sharing else {}
        return run_ranks(functools.partial(_rank_main, fn, args), num_ranks, environment)


def _rank_main(fn: Callable[..., Result], args: tuple[Any, ...], link: Link) -> Result:
    cupy.cuda.runtime.setDevice(link.rank % count_gpus())
    group = Group(link)
    link.interrupt = give_up_all
    result = fn(group, *args)
    # Here, since a destructor that runs at the process's exit may no longer be able to warn.
    for endpoint in [*group._endpoints]:
        endpoint.warn_of_unchecked_error()
    return result
