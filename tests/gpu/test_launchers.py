"""Groups that mpirun, torchrun or the application itself has started."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cupy_ep as ep
from cupy_ep.runtime import mps
from cupy_ep.runtime.libraries import cupy
from cupy_ep.runtime.settings import NO_IDLE_PROXY

from .test_processes import round_trip

pytestmark = pytest.mark.gpu

SETTINGS = {
    # Every socket stays on loopback.
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo",
    "NVSHMEM_REMOTE_TRANSPORT": "none",
    # For containers.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def output_of(*command):
    with mps.private_daemon() as changes:
        environment = os.environ | SETTINGS | changes
        result = subprocess.run(
            command,
            env={name: value for name, value in environment.items() if value is not None},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=240,
            check=False,
        )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_side_by_side(programs, log):
    """Each of the Python `programs` in a process. Returns their exit codes."""
    with mps.private_daemon() as sharing, log.open("a") as output:
        # These end with NVSHMEM running, so its proxy thread is as a user has it.
        environment, processes = os.environ | SETTINGS | sharing | {NO_IDLE_PROXY: None}, []
        try:
            for text in programs:
                processes.append(
                    subprocess.Popen(
                        [sys.executable, "-c", text],
                        env={
                            name: value for name, value in environment.items() if value is not None
                        },
                        cwd=Path(__file__).parents[2],
                        stdout=output,
                        stderr=output,
                    )
                )
            return [process.wait(300) for process in processes]
        finally:
            for process in processes:
                process.kill()


def mpirun(ranks):
    if not shutil.which("mpirun"):
        pytest.skip("needs mpirun")
    pytest.importorskip("mpi4py")
    return "mpirun", "--oversubscribe", "--bind-to", "none", "-n", str(ranks)


def program(function, module=__name__):
    return sys.executable, "-c", f"import {module} as this; this.{function.__name__}()"


def report(group):
    round_trip(group, ranks_per_node=1)
    print(f"<{group.rank} of {group.size}>", flush=True)


def init_twice():
    for _ in range(2):
        with ep.init() as group:
            report(group)


def test_init_without_a_launcher_gives_one_rank():
    assert output_of(*program(init_twice)).count("<0 of 1>") == 2


def test_init_under_mpirun_gives_its_world():
    output = output_of(*mpirun(2), *program(init_twice))
    assert output.count("<0 of 2>") == output.count("<1 of 2>") == 2


def init_subgroups():
    from mpi4py import MPI

    with ep.init(MPI.COMM_WORLD.Split(MPI.COMM_WORLD.Get_rank() % 2)) as group:
        report(group)


def test_each_subgroup_is_a_group_of_its_own():
    output = output_of(*mpirun(4), *program(init_subgroups))
    assert output.count("<0 of 2>") == output.count("<1 of 2>") == 2


def join_the_applications_nvshmem():
    import nvshmem.core
    from cuda.core import Device
    from mpi4py import MPI

    rank, size = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
    device = Device(rank % cupy.cuda.runtime.getDeviceCount())
    device.set_current()
    uid = nvshmem.core.get_unique_id(empty=rank > 0)
    MPI.COMM_WORLD.Bcast(uid._data.view("int8"))
    nvshmem.core.init(device=device, uid=uid, rank=rank, nranks=size, initializer_method="uid")
    with pytest.raises(ep.Error, match="NVSHMEM is already running"):
        ep.init(MPI.COMM_SELF)
    init_twice()
    # It is still the application's to use and to end.
    nvshmem.core.free(nvshmem.core.buffer(1024))
    nvshmem.core.finalize()


def test_init_joins_a_running_nvshmem():
    output = output_of(*mpirun(2), *program(join_the_applications_nvshmem))
    assert output.count("<0 of 2>") == output.count("<1 of 2>") == 2


def assert_healthy(output, nodes):
    assert output.count(f"8 ranks in {nodes} node(s)") == 4
    assert output.count("forwarded") == 2
    assert " 0 puts" not in output
    for words in (
        "ok      NVSHMEM: 3.",
        "ok      mapped ranks: 0, 1, 2",
        "ok      MPS",
        "is right.",
    ):
        assert words in output


def test_doctor_under_mpirun():
    doctor = "-m", "cupy_ep", "doctor", "--ranks-per-node", "4"
    assert_healthy(output_of(*mpirun(8), sys.executable, *doctor), nodes=2)


def torchrun(ranks, command, folder):
    pytest.importorskip("torch")
    # Files in place of torchrun's TCP store, which would listen on every interface.
    launcher = (
        f"-m torch.distributed.run --nnodes 1 --nproc-per-node {ranks} --local-addr 127.0.0.1 "
        f"--rdzv-backend c10d --rdzv-conf store_type=file --rdzv-endpoint {folder}/agents"
    )
    ours = f"-m cupy_ep {command} --init-method file://{folder}/ranks"
    return output_of(sys.executable, *launcher.split(), *ours.split())


def test_doctor_under_torchrun(tmp_path):
    assert_healthy(torchrun(8, "doctor --ranks-per-node 2", tmp_path), nodes=4)


def test_bench_under_mpirun(tmp_path):
    bench = "-m", "cupy_ep", "bench", "--ranks-per-node", "2", "--json", tmp_path / "figures"
    output = output_of(*mpirun(4), sys.executable, *bench)
    print(output)
    assert output.count("latency") == 1
    decode, prefill = json.loads((tmp_path / "figures").read_text())["cases"].values()
    assert decode["dispatch"]["counted_bytes"] == 128 * 8 * (7168 + 224 + 16)
    assert decode["combine"]["counted_bytes"] == 128 * 8 * 2 * 7168
    # Nearly every token has experts on both nodes, and crosses to one.
    assert prefill["combine"]["counted_bytes"] == pytest.approx(2 * 4096 * 2 * 7168, rel=0.01)
    assert prefill["combine"]["link_bytes"] == pytest.approx(4096 * 2 * 7168, rel=0.01)


def test_bench_under_torchrun(tmp_path):
    output = torchrun(2, "bench decode-expert decode-direct", tmp_path)
    print(output)
    assert output.count("dispatch  ") == output.count("combine  ") == 2


def init_under_nccl():
    import torch

    torch.distributed.init_process_group(
        "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    init_twice()
    torch.distributed.destroy_process_group()


def test_init_gathers_through_nccl():
    pytest.importorskip("torch")
    assert output_of(*program(init_under_nccl)).count("<0 of 1>") == 2
