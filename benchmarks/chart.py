"""The comparison as a picture."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.stats import Spread, number


def draw(panels: Mapping[str, Mapping[str, Spread]], path: Path) -> None:
    """For each title, a bar for each system: the median, with whiskers to the lowest and highest run."""
    figure = Figure(figsize=(8, 1.6 * len(panels)), layout="constrained")
    for axes, (title, bars) in zip(
        figure.subplots(len(panels), squeeze=False).flat, panels.items(), strict=True
    ):
        for name, bar in bars.items():
            whiskers = [[bar.median - bar.low], [bar.high - bar.median]]
            drawn = axes.barh(
                name, bar.median, xerr=whiskers, color="#2563eb" if "toolbus" in name else "#9ca3af"
            )
            axes.bar_label(drawn, [number(bar.median)], padding=4)
        axes.set_title(title, loc="left", fontsize=11)
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=130)
