"""The ranks of a command that mpirun, srun or torchrun has started on every GPU."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from importlib.util import find_spec

from ..errors import Error
from ..runtime.communicators import Communicator, as_communicator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks-per-node", type=int, metavar="N", help="use puts between runs of N ranks")
    add("--init-method", default="env://", metavar="URL", help="for torch.distributed")


@contextlib.contextmanager
def launched(options: argparse.Namespace) -> Iterator[Communicator]:
    """One rank, if there is no launcher."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    if "TORCHELASTIC_RUN_ID" not in os.environ or size == 1:
        yield as_communicator(None)
        return
    if not find_spec("torch"):
        raise Error(
            "torchrun's variables are set, but this Python has no PyTorch, through which its ranks "
            "meet: install it, or unset TORCHELASTIC_RUN_ID"
        )
    from torch import distributed

    rank = int(os.environ.get("RANK", 0))
    try:
        distributed.init_process_group("gloo", options.init_method, rank=rank, world_size=size)
    except RuntimeError as error:
        raise Error(f"torchrun's ranks cannot meet: {error}") from error
    yield as_communicator(None)
    # Not after an error, when a gather may still be waiting in the group.
    distributed.destroy_process_group()
