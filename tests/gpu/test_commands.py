import json

import pytest

from cupy_ep.cli import main

pytestmark = pytest.mark.gpu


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


def test_bench_checks_the_narrow_formats_and_a_placement(tmp_path):
    path = tmp_path / "figures.json"
    assert main(["bench", "mirrored-nvfp4", "balance", "--json", str(path)]) == 0
    mirrored, skewed = json.loads(path.read_text())["cases"].values()
    assert mirrored["FP8 combine"]["time_us"] > 0
    assert skewed["balanced"]["load_over_mean"] < 1.05 < skewed["in order"]["load_over_mean"]


def test_bench_draws_the_sweep(tmp_path):
    pytest.importorskip("matplotlib")
    assert main(["bench", "--plot", str(tmp_path / "sweep.svg")]) == 0
    assert (tmp_path / "sweep.svg").read_text().count("tokens a rank") == 2


def test_bench_times_the_host(tmp_path):
    path = tmp_path / "figures.json"
    assert main(["bench", "host", "--json", str(path)]) == 0
    steps = json.loads(path.read_text())["cases"]["host"]
    for step in ("dispatch", "start_combine", "combine, new addresses", "dispatch, allocating"):
        assert steps[step]["cupy_us"] > 0


def test_bench_times_whole_calls_and_processes(tmp_path):
    path = tmp_path / "figures.json"
    assert main(["bench", "decode-direct-whole", "processes-1", "--json", str(path)]) == 0
    whole, processes = json.loads(path.read_text())["cases"].values()
    assert whole["dispatch"]["time_us"] > 0
    assert all(processes[step]["time_us"] > 0 for step in ("alone", "in a row"))
