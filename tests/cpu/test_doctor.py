"""`cupy-ep doctor` on libraries that do not fit together, and on machines that are set up badly."""

from types import SimpleNamespace

import pytest

from cupy_ep.cli import main, world
from cupy_ep.cli.doctor import findings
from cupy_ep.runtime.settings import Place
from tests.conftest import needs_nvrtc

pytestmark = needs_nvrtc


@pytest.mark.parametrize(
    "owner, name, fake, subject, fact",
    [
        (findings, "_driver_version", lambda: (11, 8), "NVRTC", "too new for a CUDA 11 driver"),
        (findings.nvjitlink, "version", lambda: (11, 0), "nvJitLink", "11.0 is older than NVRTC"),
        (findings.linker, "loaded_version", lambda: "3.1.4", "NVSHMEM", "but the headers"),
    ],
)
def test_versions_that_disagree_fail_with_a_remedy(owner, name, fake, subject, fact, monkeypatch):
    monkeypatch.setattr(owner, name, fake)
    monkeypatch.setattr(findings, "_link", str)  # It takes seconds, and has a test of its own.
    (finding,) = [one for one in findings.of_software() if one.subject == subject]
    assert finding.verdict == findings.FAILED
    assert fact in finding.fact
    assert "cupy_ep[cu13]" in finding.remedy


def test_the_link_is_tried_for_the_gpus_that_are_there(monkeypatch):
    tried = []
    monkeypatch.setattr(findings, "why_no_gpu", lambda: None)
    monkeypatch.setattr(findings, "count_gpus", lambda: 2)
    monkeypatch.setattr(findings, "gpu_at", lambda index: SimpleNamespace(architecture=103))
    monkeypatch.setattr(findings.compiler, "cached_cubin", lambda _, target: tried.append(target))
    assert findings._link().endswith("for sm_103")
    assert tried == [103]


@pytest.mark.parametrize("hosts, verdict", [("aa", findings.WARNING), ("ab", findings.OK)])
def test_ranks_on_one_host_should_map_each_other(hosts, verdict):
    places = [Place(host, "0", ["0"], None) for host in hosts]
    assert findings.of_mapping(0, [[True, False], [False, True]], places).verdict == verdict


@pytest.mark.parametrize(
    "nic, transports, verdict, words",
    [
        ("mlx5", ["ibgda", "ibrc"], findings.OK, "ibgda and ibrc"),
        ("mlx5", ["ibrc"], findings.WARNING, "for IBGDA"),
        ("efa", ["libfabric"], findings.OK, "IBGDA is for mlx5"),
    ],
)
def test_ibgda_is_used_or_explained(nic, transports, verdict, words):
    finding = findings.of_network(True, nic, transports)
    assert finding.verdict == verdict
    assert words in finding.fact + finding.remedy


@pytest.mark.parametrize("command", ["doctor", "bench"])
def test_torchruns_variables_without_pytorch_get_a_sentence(command, monkeypatch, capsys):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(world, "find_spec", lambda name: None)
    assert main([command]) == 1
    assert "has no PyTorch" in capsys.readouterr().err
