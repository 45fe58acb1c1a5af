"""Draws a report's times against the tokens."""

from typing import Any

from .cases import SWEEP


def draw(figure: Any, report: dict[str, Any]) -> None:
    cases = [report["cases"][name] for name in SWEEP]
    tokens = [case["case"]["tokens"] for case in cases]
    figure.suptitle(f"Eight ranks together, in loopback on one {report['gpu']}")
    for axes, step in zip(figure.subplots(1, 2, sharey=True), ("dispatch", "combine"), strict=True):
        axes.loglog(tokens, [case[step]["time_us"] for case in cases], "o-", label="cupy_ep")
        floors = [case[step]["floor_us"] for case in cases]
        axes.loglog(tokens, floors, "--", color="gray", label="floor: a copy of the fewest bytes")
        axes.set(title=step, xlabel="tokens a rank", ylabel="microseconds")
        axes.set_xticks(tokens, map(str, tokens))
        axes.label_outer()
        axes.grid(alpha=0.3)
    axes.legend()
