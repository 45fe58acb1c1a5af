"""How NVSHMEM is started and left, on machines and with failures that have to be made up."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import cupy_ep as ep
from cupy_ep.runtime import bootstrap, communicators, deadlines, settings
from cupy_ep.runtime.collectives import Collectives
from cupy_ep.runtime.libraries import cupy
from cupy_ep.runtime.processes import run_ranks
from cupy_ep.runtime.settings import IBGDA, INTERFACE, NO_IDLE_PROXY, TRANSPORT, Place
from tests.conftest import needs_nvrtc
from tests.simulator.cuda import nvshmem, simulated_cuda
from tests.simulator.toolchain import needs_compiler

PROVIDER = "NVSHMEM_LIBFABRIC_PROVIDER"


def python(program, *arguments, **changes):
    return subprocess.run(
        [sys.executable, "-c", program, *arguments],
        env={name: value for name, value in (os.environ | changes).items() if value is not None},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def call_of(function):
    return f"import {__name__} as this; this.{function.__name__}()"


def two(hosts="ab", sees_peer=True, nics=("mlx5", "mlx5")):
    return [
        Place(host, gpu, "01" if sees_peer else gpu, nic)
        for host, gpu, nic in zip(hosts, "01", nics, strict=True)
    ]


@pytest.mark.parametrize(
    "places, users, wanted",
    [
        (two("aa"), {}, {INTERFACE: "lo", TRANSPORT: "none", NO_IDLE_PROXY: "1"}),
        (two("aa", sees_peer=False), {}, {INTERFACE: "lo", IBGDA: "1"}),
        (two("aa"), {TRANSPORT: "ucx"}, {INTERFACE: "lo"}),
        (two("aa"), {IBGDA: "1"}, {INTERFACE: "lo", TRANSPORT: "none"}),
        (two("aa"), {"NCCL_SOCKET_IFNAME": "eth1", TRANSPORT: "ucx"}, {INTERFACE: "lo"}),
        (two(), {}, {IBGDA: "1"}),
        (two(), {IBGDA: "0", "NCCL_SOCKET_IFNAME": "eth1"}, {INTERFACE: "eth1"}),
        (two(), {IBGDA: "0", "NCCL_SOCKET_IFNAME": "eth1", INTERFACE: "ib0"}, {}),
        (two(nics=("mlx5", None)), {}, {}),
        (two(nics=("efa", "efa")), {}, {TRANSPORT: "libfabric", PROVIDER: "efa"}),
        (two(nics=("cxi", "cxi")), {}, {TRANSPORT: "libfabric", PROVIDER: "cxi"}),
        (two(nics=("efa", "efa")), {TRANSPORT: "ucx"}, {}),
    ],
)
def test_the_transport_fits_the_machines_and_yields_to_the_user(places, users, wanted):
    chosen = settings.choose_settings(places, users)
    names = chosen.keys() & {INTERFACE, TRANSPORT, IBGDA, NO_IDLE_PROXY, PROVIDER}
    assert {name: chosen[name] for name in names} == wanted
    assert not chosen.keys() & users.keys()


@pytest.mark.parametrize(
    "drivers, nic", [("", None), ("mlx5_core", "mlx5"), ("mlx5_core efa", "efa"), ("irdma", None)]
)
def test_adapters_are_known_by_their_drivers(drivers, nic, tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "_DEVICE_CLASSES", tmp_path)
    for number, driver in enumerate(drivers.split()):
        (tmp_path / driver).mkdir()
        (device := tmp_path / f"infiniband/ib{number}/device").mkdir(parents=True)
        (device / "driver").symlink_to(tmp_path / driver)
    assert settings.find_nic() == nic


@needs_compiler
def test_each_start_gets_its_own_settings(monkeypatch):
    with simulated_cuda() as gpus:
        ep.init().close()
        monkeypatch.setattr(Place, "of", lambda gpu: Place("a", "0", [], "mlx5"))
        ep.init().close()
        monkeypatch.setenv(nvshmem.FAILING_RANK, "0")
        with pytest.raises(ep.Error, match="of a process's first start, which was none"):
            ep.init()
    first, second, _ = gpus.nvshmem.settings
    assert (first[TRANSPORT], second.get(TRANSPORT), second[IBGDA]) == ("none", None, "1")


@needs_compiler
def test_memory_of_an_applications_earlier_nvshmem_is_forgotten():
    with simulated_cuda() as gpus:
        application = gpus.nvshmem.bindings()

        def start():
            application.get_uniqueid(0)
            application.set_attr_uniqueid_args(0, 1)
            application.hostlib_init_attr()

        start()
        ep.Buffer(ep.init(), ep.Config(8, 2, 256, 8))
        gpus.nvshmem._finalize()
        start()
        theirs = gpus.nvshmem.malloc(1 << 20)
        assert ep.Buffer(ep.init(), ep.Config(8, 2, 256, 8))._endpoint.address >= theirs + (1 << 20)


def start_in_vain(link):
    with simulated_cuda():
        start = time.monotonic()
        with pytest.raises(ep.Error, match=f"rank 1 could not start NVSHMEM .* {TRANSPORT}"):
            ep.init(link)
        assert time.monotonic() - start < 15  # And not the 300 s for a rank that is only late.
        with pytest.raises(ep.Error, match="cannot try again"):
            ep.init(link)


@needs_compiler
def test_a_start_that_fails_in_silence_is_an_error_on_all_ranks():
    run_ranks(start_in_vain, 2, {nvshmem.FAILING_RANK: "1"})


def start_without_the_second_rank():
    comm = SimpleNamespace(rank=0, size=2, all_gather=lambda data: [data, data])
    bootstrap.status()
    bootstrap.Start(Collectives(comm), {})


def start_without_a_gpu():
    bootstrap.status()
    bootstrap.Start(Collectives(communicators.as_communicator(None)), {TRANSPORT: "none"})


@needs_nvrtc
@pytest.mark.parametrize(
    "program, interface, problem",
    [
        (start_without_the_second_rank, "nonesuch0", "could not open NVSHMEM's socket"),
        (start_without_the_second_rank, "lo", "no answer within 3 s"),
        (start_without_a_gpu, "lo", "could not start NVSHMEM"),
    ],
)
def test_the_real_library_says_what_to_set(program, interface, problem):
    changes = {INTERFACE: interface, deadlines.PATIENCE: "3", "CUDA_VISIBLE_DEVICES": ""}
    result = python(call_of(program), **changes)
    assert problem in result.stderr
    assert f"Set {INTERFACE} (there: {interface})" in result.stderr
    assert result.returncode == 1


def test_groups_on_a_host_start_in_turn_but_never_wait_for_good():
    start = time.monotonic()
    with bootstrap.turn_on_this_host(), bootstrap.turn_on_this_host(0.3):
        assert time.monotonic() - start >= 0.3


@pytest.mark.parametrize(
    "own, peers, expected",
    [
        (5, 4, 5),  # A subgroup, under torchrun.
        (0, 0, 1),  # Inherited from one task.
        (None, None, 1),
    ],
)
def test_a_rank_takes_its_launchers_local_rank(own, peers, expected):
    assert communicators.local_rank(2, [("a", peers), ("b", peers), ("b", own)]) == expected


def test_the_innermost_launcher_numbers_a_rank(monkeypatch):
    monkeypatch.setenv("SLURM_LOCALID", "0")
    monkeypatch.setenv("LOCAL_RANK", "5")
    assert communicators.launchers_local_rank() == 5


def start_under_nccl(link):
    os.environ["LOCAL_RANK"], gpus = str(1 - link.rank), set()

    def all_gather_object(gathered, data, group):
        gpus.add(cupy.cuda.runtime.getDevice())
        gathered[:] = link.all_gather(data)

    sys.modules["torch.distributed"] = SimpleNamespace(
        all_gather_object=all_gather_object,
        get_backend=lambda group: "nccl",
        get_rank=lambda: link.rank,
        group=SimpleNamespace(
            WORLD=SimpleNamespace(rank=lambda: link.rank, size=lambda: link.size)
        ),
        is_available=lambda: True,
        is_initialized=lambda: True,
    )
    with simulated_cuda() as simulated:
        simulated.thread.has_context = False
        ep.init().close()
    return gpus


@needs_compiler
def test_under_nccl_even_the_first_gather_is_on_the_local_ranks_gpu():
    assert run_ranks(start_under_nccl, 2, {}) == [{1}, {0}]


def end_right_after_a_gather():
    distributed = SimpleNamespace(all_gather_object=lambda *arguments, group: None)
    communicators._Torch(distributed, SimpleNamespace(rank=lambda: 0, size=lambda: 1)).all_gather(
        b""
    )
    worker = threading.Timer(0.1, os.write, (1, b"done"))
    worker.daemon = True
    worker.start()


def test_an_exit_gives_pytorchs_threads_time_to_finish_a_gather():
    assert python(call_of(end_right_after_a_gather)).stdout == "done"


def unlink_at_exit(path):
    """By an exit handler like a C++ library's."""
    libc = ctypes.CDLL(None)
    libc.strdup.restype = ctypes.c_void_p
    getattr(libc, "__cxa_atexit")(libc.unlink, ctypes.c_void_p(libc.strdup(bytes(path))), None)


def end_with_nvshmem_running():
    global simulation, group  # Both last until the process ends.
    unlink_at_exit(Path(sys.argv[1]))
    (simulation := simulated_cuda()).__enter__()
    for _ in range(int(sys.argv[2]) - 1):
        ep.init().close()
    group = ep.init()
    sys.exit(7)


@needs_compiler
@pytest.mark.parametrize(
    "no_proxy, starts, output",
    [("1", "1", ""), (None, "1", "abandoned\n"), (None, "2", "abandoned\n")],
)
def test_an_exit_keeps_its_code_and_runs_every_handler(no_proxy, starts, output, tmp_path):
    (witness := tmp_path / "witness").touch()
    result = python(call_of(end_with_nvshmem_running), witness, starts, **{NO_IDLE_PROXY: no_proxy})
    assert (result.returncode, result.stdout, witness.exists()) == (7, output, False)


@needs_nvrtc
@pytest.mark.parametrize("has_cache", [True, False])
def test_cupy_is_imported_under_a_home_that_cannot_be_written(has_cache, tmp_path):
    (home := tmp_path / "a file").touch()
    ours = str(tmp_path / "cache") if has_cache else None
    changes = {"HOME": str(home), "CUPY_EP_CACHE_DIR": ours, "CUPY_CACHE_DIR": None}
    result = python("import cupy_ep, cupy", **changes)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "cache/cupy").is_dir() == has_cache
