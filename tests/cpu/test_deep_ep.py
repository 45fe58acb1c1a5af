"""What of DeepEP's interface needs no GPU: its modules, and the bytes of its buffers."""

import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupy_ep import deep_ep
from cupy_ep.config import geometry_of
from cupy_ep.deep_ep.sizing import MIB, RANKS_PER_NODE, USUAL_TOP_K, ArenaSpec, split_bytes

from .test_package import python

IMPORTS = """
import importlib.util
assert importlib.util.find_spec("deep_ep")
from deep_ep.utils import EventHandle, EventOverlap
from deep_ep.utils.event import EventOverlap
from deep_ep.buffer import Buffer
from deep_ep.buffers.elastic import ElasticBuffer, EPHandle
from deep_ep_cpp import Config
import deep_ep.buffers.legacy, cupy_ep
assert deep_ep.buffers.legacy.Buffer is deep_ep.Buffer is cupy_ep.deep_ep.Buffer
"""


def test_a_commands_workers_import_ours_ahead_of_an_installed_package(tmp_path, monkeypatch):
    (tmp_path / "deep_ep").mkdir()
    (tmp_path / "deep_ep/__init__.py").write_text("raise SystemExit('the installed one')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    worker = (
        f"import subprocess as s, sys; sys.exit(7 + s.call([sys.executable, '-c', {IMPORTS!r}]))"
    )
    result = python("-m", "cupy_ep", "as-deep-ep", sys.executable, "-c", worker)
    assert (result.returncode, result.stderr) == (7, "")
    assert "the installed one" in python("-c", "import cupy_ep, deep_ep").stderr


def test_a_command_that_does_not_exist_is_named():
    result = python("-m", "cupy_ep", "as-deep-ep", "no-such-engine", "--help")
    assert result.returncode == 1
    assert result.stderr.startswith("cupy-ep: cannot run no-such-engine: ")


def arenas(num_ranks, nvl_bytes, rdma_bytes, masks=False):
    """V1's: the normal one, and each of the two for low-latency calls."""
    specs = (
        ArenaSpec.of(num_ranks, RANKS_PER_NODE, forwards=True, is_spare=not nvl_bytes),
        ArenaSpec.of(num_ranks, RANKS_PER_NODE, masks=masks, is_spare=not rdma_bytes),
    )
    sizes = split_bytes(*specs, nvl_bytes, rdma_bytes, rdma_bytes > 0)
    return [
        geometry_of(spec.config, num_ranks, spec.layout(nbytes))
        for spec, nbytes in zip(specs, sizes, strict=True)
    ]


@given(
    st.sampled_from([1, 2, 4, 8, 16, 64, 256]),
    st.integers(1, 1024),
    st.sampled_from([128, 2048, 7168]),
    st.sampled_from([1, 4, 16]),
    st.booleans(),
)
def test_the_low_latency_hint_holds_a_whole_call(num_ranks, tokens, hidden, local_experts, masks):
    experts = local_experts * num_ranks
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(tokens, hidden, num_ranks, experts)
    normal, each = arenas(num_ranks, 0, hint, masks)
    assert normal.buffer_bytes + 2 * each.buffer_bytes <= hint
    shape = replace(each, num_experts=experts, top_k=USUAL_TOP_K, hidden=hidden, exact=True)
    assert shape.in_arena(each.arena).window >= tokens


@pytest.mark.parametrize("num_ranks", [2, 8, 16, 64])
def test_normal_calls_stay_within_the_bytes_given(num_ranks):
    hint = deep_ep.Config().get_nvl_buffer_size_hint(2 * 7168, num_ranks)
    for nbytes in (hint, 1024 * MIB):
        normal, each = arenas(num_ranks, nbytes, 0)
        assert normal.buffer_bytes + 2 * each.buffer_bytes <= nbytes
        shape = replace(normal, num_experts=256, top_k=USUAL_TOP_K, hidden=7168)
        assert shape.in_arena(normal.arena).window >= 64
