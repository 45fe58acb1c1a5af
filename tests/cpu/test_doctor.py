"""`cupy-ep doctor` on libraries that do not fit together."""

import pytest

from cupy_ep.cli.doctor import findings
from tests.conftest import needs_nvrtc

pytestmark = needs_nvrtc


@pytest.mark.parametrize(
    "owner, name, fake, subject, fact",
    [
        (findings, "_driver_version", lambda: (11, 8), "NVRTC", "too new for a CUDA 11 driver"),
        (findings.nvjitlink, "version", lambda: (11, 0), "nvJitLink", "11.0 is older than NVRTC"),
        (findings.nvshmem, "vendor_get_version_info", lambda *_: 0, "NVSHMEM", "but the headers"),
    ],
)
def test_versions_that_disagree_fail_with_a_remedy(owner, name, fake, subject, fact, monkeypatch):
    monkeypatch.setattr(owner, name, fake)
    monkeypatch.setattr(findings, "_link", str)  # It takes seconds, and has a test of its own.
    (finding,) = [one for one in findings.of_software() if one.subject == subject]
    assert finding.verdict == findings.FAILED
    assert fact in finding.fact
    assert "cupy_ep[cu13]" in finding.remedy
