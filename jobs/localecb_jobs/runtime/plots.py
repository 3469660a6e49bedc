"""Figures for MLflow runs, in one style."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import mlflow
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure


@contextmanager
def log_figure(title: str, x_label: str = "", y_label: str = "") -> Iterator[Axes]:
    """Yield axes to draw on, then log the figure to the active run as a PNG named after `title`."""
    figure = Figure(figsize=(7.5, 4.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, parse_math=False)
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    yield axes
    file_name = "".join(character if character.isalnum() else " " for character in title)
    mlflow.log_figure(figure, f"{' '.join(file_name.split())}.png")


def log_curves(
    title: str, x_label: str, y_label: str, curves: Mapping[str, tuple[Any, Any]]
) -> None:
    """Log a line chart to the active run. `curves` maps each legend label to its x and y values."""
    with log_figure(title, x_label, y_label) as axes:
        for index, (label, (xs, ys)) in enumerate(curves.items()):
            style = "-" if index < 10 else "--"  # Matplotlib's colours repeat after ten lines.
            axes.plot(xs, ys, style, label=label.replace("$", r"\$"), marker="o" * (len(xs) < 20))
        axes.grid(alpha=0.25)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")


def downsample_curve(values: np.ndarray, point_count: int = 200) -> tuple[np.ndarray, np.ndarray]:
    """Return `point_count` evenly spaced points of a curve, as 1-based x values and y values.

    The first interval is skipped, because a running average is noisy there.
    """
    indices = np.linspace(0, len(values) - 1, point_count + 1).astype(int)[1:]
    return indices + 1, values[indices]
