import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep.cli.bench import plot
from cupy_ep.cli.bench.cases import SWEEP

pytest.importorskip("matplotlib")


def statistics(experts, sources):
    waits = {"dispatch_wait_ns": None, "combine_wait_ns": None}
    return ep.Statistics(
        tokens_per_expert=np.array(experts), tokens_per_source=np.array(sources), **waits
    )


def test_traffic_is_drawn_from_rows_to_columns_and_load_by_expert(tmp_path):
    figure = ep.plots.draw_statistics([statistics([5, 6], [1, 2]), statistics([7], [3, 4])])
    traffic, load, _ = figure.axes
    assert traffic.images[0].get_array().tolist() == [[1, 3], [2, 4]]
    assert [bar.get_height() for bar in load.patches] == [5, 6, 7]
    figure.savefig(tmp_path / "load.png")


def test_one_ranks_statistics_are_not_enough():
    with pytest.raises(ValueError, match="by_rank must have 2 entries"):
        ep.plots.draw_statistics([statistics([5], [1, 2])])


def test_the_load_is_drawn_before_and_after_a_placement():
    figure = ep.plots.draw_placement([8, 2, 1, 1], ep.Placement([0, 1, 2, 0, 3, 1], 2))
    assert [[bar.get_height() for bar in axes.patches] for axes in figure.axes] == [[10, 2], [6, 6]]
    assert "1.67 times" in figure.axes[0].get_title()


def test_the_sweep_has_a_time_and_a_floor_for_each_step():
    steps = {"dispatch": {"time_us": 4, "floor_us": 1}, "combine": {"time_us": 8, "floor_us": 2}}
    cases = {name: {"case": {"tokens": case.tokens}, **steps} for name, case in SWEEP.items()}
    plot.draw(figure := ep.plots.new_figure(9, 4), {"gpu": "GPU", "cases": cases})
    assert [line.get_ydata()[0] for axes in figure.axes for line in axes.lines] == [4, 1, 8, 2]
