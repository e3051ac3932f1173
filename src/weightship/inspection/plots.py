"""Draws the pictures of `diff --plot` and `stats --plot` with matplotlib."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from weightship.errors import InputError
from weightship.redaction import redacted
from weightship.reports.dataset import bin_label
from weightship.reports.output_files import open_output
from weightship.reports.sections import split_indices
from weightship.storage.files import File

FORMATS = ("png", "svg", "pdf")
MAX_MODULES = 60
MAX_LAYERS = 400


@contextmanager
def saving_figure(target: str, inputs: Iterable[File]) -> Iterator[Figure]:
    """Yields an empty figure, and saves it to `target` when the block ends.

    Raises InputError at once if the suffix is not .png, .svg or .pdf, or if `target` is one of
    `inputs`, the files that the command reads.
    """
    kind = Path(target).suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        raise InputError(f"Cannot draw {redacted(target)}: end its name in .png, .svg or .pdf.")
    # Without this, a name with two dollar signs is read as a formula.
    with open_output(target, inputs) as stream, matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(layout="constrained")
        yield figure
        figure.savefig(stream, format=kind, dpi=150)


def change_grid(rows: list[dict[str, Any]]) -> tuple[list[str], list[int | None], np.ndarray]:
    """Arranges the relative errors in a diff's `rows` by module and layer, for a heat map.

    Returns the modules, the layers (None for tensors in no layer), and a grid with a row for each
    module and a column for each layer. A cell has the worst error among its tensors: infinity if
    that error has no finite value, and NaN if the cell has no tensor. Only the 60 modules that
    changed most, and the first 400 layers, are kept.
    """
    cells: dict[str, dict[int | None, float]] = defaultdict(dict)
    for row in rows:
        if "max_error" in row:
            texts, numbers = split_indices(row["name"])
            module, layer = "*".join(texts).removesuffix(".weight"), next(iter(numbers), None)
            unbounded = row["relative_error"] is None or row["non_finite"]
            change = math.inf if unbounded else row["relative_error"]
            cells[module][layer] = max(change, cells[module].get(layer, 0.0))
    modules = sorted(sorted(cells, key=lambda m: -max(cells[m].values()))[:MAX_MODULES])
    found = {layer for module in modules for layer in cells[module]}
    layers = sorted(found, key=lambda layer: -1 if layer is None else layer)[:MAX_LAYERS]
    grid = [[cells[module].get(layer, math.nan) for layer in layers] for module in modules]
    return modules, layers, np.array(grid).reshape(len(modules), len(layers))


def draw_changes(figure: Figure, comparison: dict[str, Any]) -> None:
    """Draws the relative errors in `comparison`, a diff, as a heat map by layer and module.

    It shows the 60 modules that changed most, in the first 400 layers. A cell is red if its error
    has no finite value, as for a tensor that was all zeros or now has a NaN.
    """
    modules, layers, grid = change_grid(comparison["tensors"])
    axes = figure.subplots()
    if not modules:
        axes.set_axis_off()
        axes.set_title("No tensor could be compared")
        return
    figure.set_size_inches(min(7 + 0.22 * len(layers), 24), 1.8 + 0.25 * len(modules))
    top = float(grid[np.isfinite(grid)].max(initial=0.0)) or 1.0
    colours = matplotlib.colormaps["viridis"].with_extremes(bad="0.92", over="red")
    image = axes.imshow(np.minimum(grid, 2 * top), colours, vmin=0, vmax=top, aspect="auto")
    ticks = range(0, len(layers), -(-len(layers) // 48))
    axes.set_xticks(ticks, ["-" if layers[at] is None else str(layers[at]) for at in ticks])
    axes.set_yticks(range(len(modules)), [module[-70:] for module in modules])
    axes.tick_params(labelsize=8)
    axes.set(title="Relative change by layer and module", xlabel="layer")
    extend = "max" if np.isinf(grid).any() else "neither"
    figure.colorbar(image, label="|b - a| / |a|", extend=extend)


def draw_histogram(figure: Figure, figures: dict[str, Any]) -> None:
    """Draws a bar chart of a dataset's sequence lengths in tokens, from the `figures` of `stats`.

    One series is for the bare text. A second is for the text under the chat template, if that was
    measured.
    """
    shown = {
        "text": figures["histogram"],
        "under the chat template": figures["templated_histogram"],
    }
    series = {label: bins for label, bins in shown.items() if bins}
    figure.set_size_inches(9, 4.5)
    axes = figure.subplots()
    positions, width = np.arange(len(figures["histogram"])), 0.8 / len(series)
    for number, (label, bins) in enumerate(series.items()):
        centres = positions + (number + 0.5) * width - 0.4
        bars = axes.bar(centres, [one["count"] for one in bins], width, label=label)
        axes.bar_label(bars, fmt="{:,.0f}", fontsize=8)
    axes.set_xticks(positions, map(bin_label, figures["histogram"]), fontsize=9)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(title="Sequence lengths", xlabel="tokens", ylabel="sequences")
    axes.legend()
