"""Checks this machine or, started on every rank by mpirun, srun or torchrun, a whole cluster."""

import argparse
from collections import defaultdict

from ...errors import Error
from ...group import init
from ...runtime.collectives import Collectives
from ...runtime.communicators import Communicator
from .. import world
from . import findings, round_trips
from .findings import Finding

add_arguments = world.add_arguments


def run(options: argparse.Namespace) -> int:
    with world.launched(options) as comm:
        return _check_world(comm, options.ranks_per_node)


def _check_world(comm: Communicator, ranks_per_node: int | None) -> int:
    if not _report(comm, findings.of_software()):
        return 1
    with init(comm) as group:
        _report(comm, findings.of_group(group))
        try:
            is_right = round_trips.check_all(group, ranks_per_node)
        except Error as error:
            raise Error(f"{error}. docs/faults.md has the remedy for each error") from error
    if comm.rank == 0:
        print("Every result is right." if is_right else round_trips.REMEDY)
    return 0 if is_right else 1


def _report(comm: Communicator, own: list[Finding]) -> bool:
    """Collective. Rank 0 prints each finding once, and says whose it is unless it is everyone's."""
    ranks_with = defaultdict(list)
    for rank, theirs in enumerate(Collectives(comm).gather("comparing findings", own)):
        for finding in theirs:
            ranks_with[Finding(*finding)].append(rank)
    for finding, ranks in ranks_with.items() if comm.rank == 0 else ():
        whose = "" if len(ranks) == comm.size else f" (ranks {', '.join(map(str, ranks))})"
        print(f"{finding.verdict:<8}{finding.subject}: {finding.fact}{whose}", flush=True)
        if finding.remedy:
            print(f"{'':<8}Remedy: {finding.remedy}.", flush=True)
    return all(finding.verdict != findings.FAILED for finding in ranks_with)
