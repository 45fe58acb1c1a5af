"""The cupy-ep command."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import Error
from . import as_deep_ep, bench, demo, doctor, plan


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="cupy-ep", description="Expert-parallel dispatch and combine for MoE models."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (demo, bench, plan, doctor, as_deep_ep):
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except (Error, ValueError, OSError) as error:
        print(f"cupy-ep: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
