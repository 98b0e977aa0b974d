"""The thesis's studies (figures 4.6, 5.4 and 5.5) as sweeps, and their plots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from sfda.benchmarks.cells import Cell
from sfda.benchmarks.sweep_directory import JobDirectory
from sfda.runtime.errors import InputError
from sfda.runtime.settings import Overrides

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RunsByVariant = dict[str, list[JobDirectory]]  # the finished cells of each variant, one per seed


def plot_refinement(figure: "Figure", runs: RunsByVariant) -> None:
    noise_axes, gamma_axes = figure.subplots(1, 2)
    for variant, directories in runs.items():
        epochs = pd.concat(pd.read_csv(directory.history_path) for directory in directories).query("stage == 'refine'")
        mean = epochs.groupby("epoch")[["accuracy", "gamma"]].mean()
        final_accuracy = np.mean([directory.read_result()["accuracy"] for directory in directories])
        noise_axes.plot(100 - mean["accuracy"], label=f"{variant}: final model {final_accuracy:.1f}%")
        gamma_axes.plot(mean["gamma"])
    noise_axes.set(xlabel="epoch", ylabel="wrong labels (%)", ylim=(0, None))
    gamma_axes.set(xlabel="epoch", ylabel="gamma", ylim=(0, 1))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)


def plot_noise(figure: "Figure", runs: RunsByVariant) -> None:
    figure.set_figheight(8)
    columns = figure.subplots(3, len(runs), squeeze=False).T
    for (variant, directories), (matrix_axes, wrong_axes, right_axes) in zip(runs.items(), columns, strict=True):
        measurements = [directory.read_result()["measurements"] for directory in directories]
        totals = {name: np.sum([entry[name] for entry in measurements], axis=0) for name in measurements[0]}
        matrix_axes.imshow(totals["confusion"], cmap="Blues")
        error_rate = totals["wrong"].sum() / totals["confusion"].sum()
        matrix_axes.set(title=f"{variant}: {error_rate:.0%} wrong", xlabel="given label", ylabel="true class")
        for axes, name, colour in [(wrong_axes, "wrong", "tab:red"), (right_axes, "right", "tab:green")]:
            axes.stairs(totals[name], np.linspace(0, 1, len(totals[name]) + 1), fill=True, color=colour)
            axes.set(xlabel="confidence in the given label", ylabel=f"{name} labels")


@dataclass(frozen=True)
class Study:
    settings: Overrides  # list values are swept
    method: str = "nel"
    plot: Callable[["Figure", RunsByVariant], None] = plot_refinement

    def save_figures(self, name: str, cells: Sequence[Cell], output_directory: Path) -> list[Path]:
        """Save a PDF and a PNG figure for each task that has finished `cells`, and return their paths."""
        from sfda.benchmarks.reporting.plots import save_figure  # matplotlib is slow to import

        swept_settings = [setting for setting, values in self.settings.items() if isinstance(values, list)]
        runs_by_title: dict[str, RunsByVariant] = {}
        for cell in cells:
            if (directory := JobDirectory(output_directory / cell.directory)).result_path.exists():
                variant = ", ".join(f"{setting}={cell.settings[setting]}" for setting in swept_settings)
                title = "-".join([name, *cell.directory.parts[:2]])
                runs_by_title.setdefault(title, {}).setdefault(variant, []).append(directory)
        paths = []
        for title, runs in runs_by_title.items():
            paths += save_figure(partial(self._draw_figure, title, runs), output_directory / "plots" / title, (11, 5))
        return paths

    def _draw_figure(self, title: str, runs: RunsByVariant, figure: "Figure") -> None:
        figure.suptitle(title)
        self.plot(figure, runs)


_SINGLE_MEMBER = {"members": 1, "residual_labels": 1}  # negative learning without an ensemble
_FIXED_LABELS = _SINGLE_MEMBER | {"online": False, "fresh_heads": True}
STUDIES = {
    "alpha": Study(_SINGLE_MEMBER | {"alpha": [0.5, 0.7, 0.8, 0.9, 0.95]}),
    "residual-labels": Study(_SINGLE_MEMBER | {"residual_labels": [1, 2, 3, 4, 5, 6]}),
    "members": Study({"members": [1, 2, 3, 4, 5]}),
    "diversity": Study({"disjoint_labels": [True, False], "different_views": [True, False]}),
    "online": Study({"online": [True, False]}),
    "noise": Study(_FIXED_LABELS | {"noise": ["symmetric", "asymmetric", "shift"]}, "oracle-noise", plot_noise),
}


def find_study(name: str) -> Study:
    if name not in STUDIES:
        raise InputError(f"There is no study {name!r}. Choose from: {', '.join(STUDIES)}.")
    return STUDIES[name]
