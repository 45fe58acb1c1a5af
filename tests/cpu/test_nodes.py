"""Finding nodes, and `cupy-ep plan`."""

import json

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep.cli import main
from cupy_ep.cli.bench.cases import CASES
from cupy_ep.config import geometry_of
from cupy_ep.group import _with_nodes
from cupy_ep.plan.formats import Payload
from cupy_ep.plan.traffic import Forecast


def mapped(hosts):
    return [[one == other for other in hosts] for one in hosts]


@pytest.mark.parametrize(
    "hosts, size", [("aaaa", None), ("aaabbb", 3), ("aaabb", 3), ("aabbbb", 2), ("abab", 1)]
)
def test_nodes_are_the_longest_runs_that_map_each_other(hosts, size):
    assert _with_nodes(ep.Config(8, 2, 8, 1), mapped(hosts)).ranks_per_node == size


def test_a_node_that_is_too_large_is_refused():
    with pytest.raises(ValueError, match=r"ranks_per_node=3 puts ranks 0 and 2 on one .* pass 2"):
        _with_nodes(ep.Config(8, 2, 8, 1, ranks_per_node=3), mapped("aabb"))


@pytest.mark.parametrize("max_tokens, forwards", [(256, False), (257, True)])
def test_large_buffers_forward_by_default(max_tokens, forwards):
    assert geometry_of(ep.Config(8, 2, 8, max_tokens, ranks_per_node=2), 4).forwards == forwards


def plan(tmp_path, *arguments):
    assert main(["plan", *arguments, "--json", str(tmp_path / "plan.json")]) == 0
    return json.loads((tmp_path / "plan.json").read_text())


def test_plan_predicts_the_benchmarks_case(tmp_path, capsys):
    figures = plan(tmp_path, "--nodes", "2", "--gpus", "4")["forwarded"]
    assert capsys.readouterr().out.startswith("A calculation, not a measurement")
    case = CASES["nodes-2x4-forward"].exchange
    geometry = geometry_of(case.config, 8)
    payload = Payload.choose(geometry, None, None, "fp8", "float32")
    forecast = Forecast(geometry, payload, [*map(case.routing, range(8))])
    assert figures["buffer_bytes"] == case.config.buffer_bytes(8)
    assert figures["dispatch"]["put_bytes"] == forecast.dispatch.put_bytes.sum()
    assert figures["combine"]["put_bytes"] == forecast.combine.put_bytes.sum()


def test_plan_on_a_case_that_can_be_done_by_hand(tmp_path):
    """Every token goes to all of 2 x 2 ranks, a row is 2000 bytes, and an index 128."""
    shape = "--experts 4 --top-k 4 --hidden 1000 --tokens 10 --gpus 2 --network-rate 1"
    flat, forwarded = (way["combine"] for way in plan(tmp_path, *shape.split()).values())
    names = "puts", "put_bytes", "node_bytes", "puts_by_token", "puts_by_expert", "floor_us"
    assert [flat[name] for name in names] == [8, 161_024, 80_000, 80, 8, 40.256]
    assert [forwarded[name] for name in names] == [4, 80_512, 160_000, 80, 8, 20.128]


def test_plan_counts_the_narrow_formats(tmp_path):
    plain = plan(tmp_path, "--dispatch", "bfloat16")["forwarded"]
    narrow = plan(tmp_path, "--dispatch", "nvfp4", "--combine", "fp8")["forwarded"]
    for link in ("put_bytes", "node_bytes"):
        assert 0.28 < narrow["dispatch"][link] / plain["dispatch"][link] < 0.30
        assert 0.50 < narrow["combine"][link] / plain["combine"][link] < 0.53


def test_plan_reaches_256_ranks(tmp_path):
    figures = plan(tmp_path, "kimi-k2", "--nodes", "32", "--max-buffer-bytes", str(2 << 30))
    assert [way["dispatch"]["puts"] for way in figures.values()] == [256 * 248, 256 * 31]
    assert np.isfinite(figures["flat"]["combine"]["floor_us"])


def test_plan_counts_a_put_for_each_wave(tmp_path):
    flat = plan(tmp_path, "--tokens", "100", "--gpus", "1", "--max-buffer-bytes", "1500000")["flat"]
    assert (flat["window"], flat["dispatch"]["puts"]) == (20, 2 * 10)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("GPT-2", "there is no model GPT-2"),
        ("--nodes 33", "--nodes times --gpus must be from 1 to 256, got 264"),
        ("--network-rate 0", "--network-rate must be positive"),
    ],
)
def test_plan_refuses_by_name(arguments, message, capsys):
    assert main(["plan", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
