"""The README's chart: our steps a second as a multiple of each peer's."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.common import peers
from benchmarks.common.comparison import Line

COLOURS = {"sbx": "#0072b2", "stable_baselines3": "#e69f00", "rltools": "#009e73"}
TITLES = {
    "small": "DQN, 64-64",
    "wide": "DQN, 256-256",
    "td3": "TD3, 256-256",
    "sac": "SAC, 256-256",
    "sac64": "SAC, 64-64",
    "minatar": "DQN on MinAtar",
    "atari": "DQN on Atari",
}


def draw(lines: list[Line], file: Path) -> None:
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes, place, ticks = figure.subplots(), 0.0, {}
    for name, title in TITLES.items():
        bars = {line.rivalry[1]: line.ratio for line in lines if line.rivalry[:1] == (name,)}
        if not bars:
            continue
        ticks[place + (len(bars) - 1) / 2] = title
        for library, ratio in bars.items():
            axes.barh(place, ratio - 1, left=1, color=COLOURS[library])
            end = (max(ratio, 1), place)
            label = f"{ratio:.2g}x" if ratio >= 1.2 else f"{ratio:.2f}x"
            axes.annotate(label, end, (4, 0), textcoords="offset points", va="center")
            place += 1
        place += 0.7
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 3, 5, 10], ["as fast", "2x", "3x", "5x", "10x"])
    ratios = [line.ratio for line in lines if line.rivalry]
    axes.set_xlim(0.9 * min([1, *ratios]), 1.3 * max([10, *ratios]))
    axes.minorticks_off()
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.tick_params(axis="y", length=0)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_title("Our steps a second, as a multiple of each library's", loc="left")
    keys = [Patch(color=colour, label=peers.NAMES[name]) for name, colour in COLOURS.items()]
    axes.legend(handles=keys, loc="upper right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(file, metadata={"Date": None})
