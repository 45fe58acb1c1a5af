"""Draws speed.png, which heads the README, from the table in benchmarks.md."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parent
CASES = ["decode-1", "decode-32", "decode", "decode-expert", "decode-direct-whole"]
CASES += ["prefill", "prefill-expert", "prefill-direct", "prefill-4sm"]


def figures_of(case: str) -> list[list[int]]:
    """Dispatch and combine: ours, the floor's and the best peer's."""
    page = (DOCS / "benchmarks.md").read_text()
    row = re.findall(rf"^\| `{case}` \|.*", page, re.MULTILINE)[0]
    return [[*map(int, pair)] for pair in re.findall(r"(\d+) / (\d+)", row)]


def draw() -> Figure:
    ours, _, peers = np.array([*map(figures_of, CASES)]).transpose(1, 2, 0)
    figure = Figure(figsize=(9, 2.7), layout="constrained")
    figure.suptitle("Time against the best peer's: eight ranks in loopback on one H100", size=11)
    columns = figure.subplots(1, 2, sharey=True), ("dispatch", "combine"), ours, peers
    for axes, step, own, theirs in zip(*columns, strict=True):
        bars = axes.barh(CASES, own / theirs, color=np.where(own < theirs, "C0", "C1"))
        labels = [f"{a} against {b} µs" for a, b in zip(own, theirs, strict=True)]
        axes.bar_label(bars, labels, label_type="center", color="white", size=8)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xlim=(0, 1.25), ylim=(len(CASES) - 0.5, -0.5))
        axes.set_xticks([0, 0.5, 1], ["0", "half", "best peer"])
        axes.set_title(step, size=10)
        axes.tick_params(labelsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    draw().savefig(DOCS / "speed.png", dpi=110)
