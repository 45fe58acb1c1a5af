import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from cupy_ep.cli import main

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("arguments", [[], ["-n", "3"]])
def test_demo(arguments, capsys):
    assert main(["demo", *arguments]) == 0
    assert "Every replay matches" in capsys.readouterr().out


def test_bench_writes_its_figures(tmp_path):
    path = tmp_path / "figures.json"
    assert main(["bench", "decode-h2048", "experts-h2048", "--json", str(path)]) == 0
    cases = json.loads(path.read_text())["cases"]
    assert list(cases) == ["decode-h2048", "experts-h2048"]
    for step in ("dispatch", "combine"):
        assert all(
            cases["decode-h2048"][step][name] > 0
            for name in ("time_us", "floor_us", "baseline_us", "link_bytes")
        )


def test_bench_counts_one_put_and_one_signal_for_each_peer(tmp_path):
    path = tmp_path / "figures.json"
    assert main(["bench", "nodes-2x4-forward", "--json", str(path)]) == 0
    (case,) = json.loads(path.read_text())["cases"].values()
    for step in ("dispatch", "combine"):
        assert (case[step]["puts"], case[step]["signals"]) == (8, 8)


def test_bench_draws_the_sweep(tmp_path):
    pytest.importorskip("matplotlib")
    assert main(["bench", "--plot", str(tmp_path / "sweep.svg")]) == 0
    assert (tmp_path / "sweep.svg").read_text().count("tokens a rank") == 2


@pytest.mark.parametrize("example", sorted(ROOT.glob("docs/examples/*.py")), ids=lambda p: p.name)
def test_example(example):
    for module in {"qwen3_moe": ["transformers"], "jax_layer": ["jax"]}.get(example.stem, []):
        if not find_spec(module):
            pytest.skip(f"needs {module}")
    paths = os.pathsep.join([str(ROOT), *sys.path])
    subprocess.run(
        [sys.executable, example], env=os.environ | {"PYTHONPATH": paths}, check=True, timeout=300
    )
