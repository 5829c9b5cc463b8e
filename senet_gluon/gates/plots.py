"""The plots of a gate report."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from senet_gluon.fonts import FontSelector
from senet_gluon.gates.statistics import GateStatistics

_DEPTHS, _CHANNELS, _MAX_CLASS_COUNT, _SAMPLED_CLASS_COUNT = 4, 48, 10, 5


def _select_evenly(count: int, max_count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int)


def plot_class_means(se_blocks: list[GateStatistics], labels: list[str], path: Path) -> None:
    fonts = FontSelector(labels)
    with fonts.apply_fonts():
        names = [fonts.label(label, number) for number, label in enumerate(labels)]
        _create_class_means_figure(se_blocks, names).savefig(path, dpi=90)


def _create_class_means_figure(se_blocks: list[GateStatistics], labels: list[str]) -> Figure:
    """Each class's mean gate by channel, at several depths. Of many classes: a few, and the range."""
    shown = [se_blocks[index] for index in _select_evenly(len(se_blocks), _DEPTHS)]
    present = np.flatnonzero(se_blocks[0].counts)
    many = len(present) > _MAX_CLASS_COUNT
    classes = present[_select_evenly(len(present), _SAMPLED_CLASS_COUNT)] if many else present
    figure = Figure(figsize=(9, 0.9 + 1.9 * len(shown)), layout="constrained")
    for axes, se_block in zip(figure.subplots(len(shown), squeeze=False)[:, 0], shown):
        channels = np.argsort(se_block.mean)[_select_evenly(len(se_block.mean), _CHANNELS)]
        means, x = se_block.class_means[:, channels], np.arange(len(channels))
        handles = [axes.plot(x, means[number], linewidth=1)[0] for number in classes]
        handles += axes.plot(x, se_block.mean[channels], "k--", linewidth=1.5)
        if many:
            handles.append(
                axes.fill_between(x, *np.percentile(means[present], [5, 95], axis=0), color="0.85")
            )
        axes.set(ylabel="mean gate", xticks=[])
        axes.set_title(
            f"{se_block.name}: {len(channels)} of {len(se_block.mean)} channels",
            fontsize=10,
            loc="left",
        )
    axes.set_xlabel("channels, sorted by their mean gate")
    names = [labels[number] for number in classes]
    names += ["all images", *([f"90% of {len(present)} classes"] if many else [])]
    figure.legend(handles, names, loc="outside right upper", frameon=False, fontsize=9)
    return figure


def plot_depth(se_blocks: list[GateStatistics], points_lost: list[float], path: Path) -> None:
    """By depth: how much the gates depend on the class, and what freezing them costs."""
    figure = Figure(figsize=(9, 5), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True)
    x = np.arange(len(se_blocks))
    upper.plot(x, [se_block.class_dependence for se_block in se_blocks], "o-")
    upper.set(title="Fraction of the gates' variance that the class explains", ylim=(-0.03, 1.03))
    lower.bar(x, points_lost, width=0.6)
    lower.axhline(0, color="k", linewidth=0.8)
    lower.set(title="Accuracy lost when one SE block's gates are frozen at their mean", ylabel="points")
    ticks = _select_evenly(len(se_blocks), 20)
    slant = {"rotation": 40, "ha": "right"} if len(se_blocks) > 5 else {}
    lower.set_xticks(ticks, [se_blocks[index].name for index in ticks], fontsize=9, parse_math=False, **slant)
    figure.savefig(path, dpi=90)
