"""Renders a release's report as one HTML page, which runs no script and loads nothing.

page.html is the template, and page.css its style. The charts are laid out here, with positions in
percent of each chart, so that their text keeps its size on a phone.
"""

import contextlib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from weightship import __version__
from weightship.checkpoints.checkpoint import open_checkpoint
from weightship.checkpoints.distances import SAMPLE_ELEMENTS, tensor_distances
from weightship.errors import InputError
from weightship.markdown import split_code_spans
from weightship.redaction import redacted
from weightship.release.evaluation import ScoreComparison, format_percent, format_score
from weightship.release.promotion.catalogue import Entry, entries_beside
from weightship.release.promotion.history import ids_in
from weightship.reports import facts
from weightship.reports.facts import chain_of_proof
from weightship.reports.output_files import open_output
from weightship.reports.release import changes_section, inputs_section, key_facts, times_section
from weightship.reports.sections import split_indices

MAX_MODULES = 40  # Of one stack of layers.
MAX_LAYERS = 200
_LABELLED_LAYERS = 8

# A position on an axis, and its label.
Tick = tuple[float, str]


@dataclass(frozen=True)
class Series:
    """One line of the loss chart: a logged metric's name, and its points as (x, y)."""

    name: str
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class CurveChart:
    """The chart of loss by training step. Positions are in percent, from the left and the top.

    Attributes:
        release_x: Where the released step lies. None if the step is unknown.
        release_y: Where that step's held-out loss lies. None if none was logged at that step.
    """

    series: list[Series]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    release_x: float | None
    release_y: float | None


@dataclass(frozen=True)
class IntervalChart:
    """A score's difference from the baseline, in percent of the chart's width.

    The baseline lies in the middle, and better is to the right.

    Attributes:
        point: The release's score.
        low: The worse end of its 95% interval.
        high: The better end.
        limit: The worst score that passes.
    """

    point: float
    low: float
    high: float
    limit: float


@dataclass(frozen=True)
class Cell:
    """One tensor in the chart of layers.

    Attributes:
        shade: The tensor's change as a share of the largest one. None if the layer has no such
            tensor.
        label: The change as a percentage, or the steps that caused it.
    """

    shade: float | None
    label: str


@dataclass(frozen=True)
class Stack:
    """A series of numbered layers, such as an encoder's, as a grid of cells.

    Attributes:
        name: What the tensors' names have before the layer's number.
        layers: The label of each column. Most are empty if there are many layers.
        rows: For each kind of tensor that changed, a cell for each layer.
    """

    name: str
    layers: list[str]
    rows: dict[str, list[Cell]]


@dataclass(frozen=True)
class LayerChart:
    """The chart of what changed in each layer.

    Attributes:
        others: The changed tensors that are in no layer, such as embeddings.
        unchanged: The kinds of tensor that changed in no layer.
        largest: The largest change as a percentage, for the end of the scale.
    """

    stacks: list[Stack]
    others: dict[str, Cell]
    unchanged: list[str]
    largest: str


def write_page(entry: Entry, target: str) -> Path:
    """Writes a release's report as an HTML page to `target`, and returns the file's path.

    An empty `target` means NAME-ID.html in the working folder. Raises InputError unless the name
    ends in .html or .htm and lies outside the release.
    """
    own_name = re.sub(r"[^\w.-]+", "_", f"{entry.manifest.name}-{entry.manifest.id}")
    path = Path(target or f"{own_name}.html").expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"Cannot write the page to {redacted(target)}: end its name in .html.")
    if path.resolve().is_relative_to(Path(entry.location).resolve()):
        raise InputError(
            f"{path} lies inside the release, which would then fail `verify`.\nName another file."
        )
    with open_output(target or str(path), ()) as stream:
        stream.write(render_page(entry).encode(errors="backslashreplace"))
    return path


def render_page(entry: Entry) -> str:
    """Returns a release's report as one HTML page, by filling in the template page.html."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "prose": _prose_as_html,
        "figure": format_score,
        "percent": format_percent,
        "when": facts.format_time,
    }
    own_files = resources.files(__package__)
    manifest, evaluation, tensors = entry.manifest, entry.evaluation, facts.read_tensor_rows(entry)
    return environment.from_string((own_files / "page.html").read_text("utf-8")).render(
        style=Markup((own_files / "page.css").read_text("utf-8")),
        version=__version__,
        manifest=manifest,
        state=entry.state,
        evaluation=evaluation,
        headline=facts.headline(entry.state, manifest, evaluation),
        sentences=facts.verdict_sentences(entry.state, manifest, evaluation),
        key_facts=key_facts(manifest, tensors),
        chain=chain_of_proof(manifest, evaluation, entry.rollout),
        curve=curve_chart(manifest.curve, manifest.origin.step),
        interval_chart=interval_chart,
        samples=entry.verdict.samples if entry.verdict else (),
        inputs=inputs_section(manifest),
        changes=changes_section(manifest),
        times=times_section(manifest),
        moves=facts.moves_to(entry),
        **_layer_variables(entry, tensors),
    )


def curve_chart(curve: Mapping[str, Mapping[int, float]], step: int | None) -> CurveChart | None:
    """Computes the points and ticks of the chart of training loss, with the released `step`.

    `curve` has each metric's value by step. The result is None if fewer than two steps were logged.
    """
    steps = [each for series in curve.values() for each in series]
    if len(set(steps)) < 2:
        return None
    losses = [loss for series in curve.values() for loss in series.values()]
    x_ticks = _round_ticks(0, max(*steps, step or 0))
    y_ticks = _round_ticks(min(losses), max(losses))
    last = max(*steps, step or 0, 1)

    def height(loss: float) -> float:
        """Returns where `loss` lies on the chart, in percent from the top."""
        return round(100 - 100 * (loss - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 2)

    held_out = next((series for name, series in curve.items() if name != "loss"), {})
    return CurveChart(
        series=[
            Series(name, [(round(100 * x / last, 2), height(y)) for x, y in sorted(series.items())])
            for name, series in curve.items()
        ],
        x_ticks=[(100 * x / last, f"{x:,.0f}") for x in x_ticks if x <= last and x == int(x)],
        y_ticks=[(height(y), f"{y:g}") for y in y_ticks],
        release_x=None if step is None else 100 * step / last,
        release_y=height(held_out[step]) if step is not None and step in held_out else None,
    )


def interval_chart(comparison: ScoreComparison, max_regression: float) -> IntervalChart:
    """Computes where to draw a score's gain over the baseline, its 95% interval and its limit.

    The limit is the worst score that `max_regression` allows. Positions are in percent of the
    chart's width, with the baseline at 50 and better to the right.
    """
    gain, margin = -comparison.regression, comparison.margin or 0.0
    allowed = comparison.allowance(max_regression)
    reach = 1.15 * max(abs(gain) + margin, abs(allowed)) or 1.0
    positions = (gain, gain - margin, gain + margin, -allowed)
    return IntervalChart(*(round(50 + 50 * each / reach, 2) for each in positions))


def layer_chart(changes: Mapping[str, float], labels: Mapping[str, str]) -> LayerChart:
    """Arranges the tensors' changes as a heat map: a row for each module, a column for each layer.

    Where a layer has several experts, the most changed one is shown. A stack of layers shows at
    most its `MAX_MODULES` most changed modules and its first `MAX_LAYERS` layers.

    Args:
        changes: Each tensor's relative change, by name.
        labels: For some tensors, a text to show in place of that percentage.
    """
    largest = max(changes.values(), default=0.0)

    def cell(name: str | None) -> Cell:
        """Returns the heat map's cell for the tensor `name`, or an empty cell for None."""
        if name is None:
            return Cell(None, "")
        change = changes[name]
        label = labels.get(name) or (format_percent(change) if change else "unchanged")
        return Cell(round(change / (largest or 1.0), 3), label)

    grids: dict[str, dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    others, unchanged = {}, []
    for name in sorted(changes, key=lambda name: changes[name]):
        (stack, *rest), numbers = split_indices(name)
        if numbers:
            module = "*".join(rest).strip("._").removesuffix(".weight")
            grids[stack.strip("._")][module][numbers[0]] = name
        elif changes[name]:
            others[name.removesuffix(".weight")] = cell(name)
        else:
            unchanged.append(name.removesuffix(".weight"))
    stacks = []
    for stack, grid in sorted(grids.items()):
        moved = {module: max(changes[n] for n in row.values()) for module, row in grid.items()}
        unchanged += [module for module in grid if not moved[module]]
        modules = sorted(filter(moved.get, grid), key=lambda module: -moved[module])[:MAX_MODULES]
        layers = sorted({layer for row in grid.values() for layer in row})[:MAX_LAYERS]
        every = -(-len(layers) // _LABELLED_LAYERS)
        rows = {module: [cell(grid[module].get(n)) for n in layers] for module in sorted(modules)}
        named = ["" if position % every else str(layer) for position, layer in enumerate(layers)]
        stacks += [Stack(stack, named, rows)] if rows else []
    shown = dict(sorted([*others.items()][-MAX_MODULES:]))
    return LayerChart(stacks, shown, sorted({*unchanged}), format_percent(largest))


def _layer_variables(entry: Entry, tensors: facts.TensorRows) -> dict[str, Any]:
    """Returns the variables that page.html needs for its chart of what changed in each layer.

    The chart shows how far each tensor is from the gate's baseline, or from another release that
    has been live. If there is no such model, it shows which steps of the run, such as a LoRA merge,
    changed each tensor.
    """
    changes, measured_against = _find_distances(entry)
    labels = {}
    if not changes:
        labels = {row["name"]: ", ".join(row["changed_by"] or ()) for row in tensors}
        changes, measured_against = (
            {name: float(bool(label)) for name, label in labels.items()},
            None,
        )
    return {
        "layers": layer_chart(changes, labels),
        "measured_against": measured_against,
        "causes": sorted({cause for row in tensors for cause in row["changed_by"] or ()}),
        "sample_elements": SAMPLE_ELEMENTS,
    }


def _find_distances(entry: Entry) -> tuple[dict[str, float], str | None]:
    """Returns how far each of a release's tensors is from another model's, and that model's name.

    The distances are relative. Those that the gate stored, from its baseline, are used if there are
    any. Otherwise they are measured from the release that was live before this one, or that is live
    now if this one never was. If no such release can be read, the result is ({}, None).
    """
    if entry.verdict and entry.verdict.changes:
        return entry.verdict.changes, entry.verdict.evaluation.baseline_in_words
    served = ids_in(entry.history or ())
    before = next((a for a, b in itertools.pairwise(served) if b == entry.manifest.id), None)
    if served and entry.manifest.id not in served:
        before = served[-1]
    for other in entries_beside(entry) if before else ():
        if other.manifest.id == before:
            with contextlib.suppress(InputError):  # A bundle, or `keep` has just removed it.
                description = f"the release `{before}` of `{other.manifest.origin.name}`"
                return tensor_distances(
                    *map(open_checkpoint, (other.location, entry.location))
                ), description
    return {}, None


def _prose_as_html(sentence: str) -> Markup:
    """Escapes a sentence for HTML, and turns the names in backticks into `<code>`."""
    return Markup().join(
        Markup("<code>{}</code>").format(part) if is_code else escape(part)
        for part, is_code in split_code_spans(sentence)
    )


def _round_ticks(low: float, high: float) -> list[float]:
    """Returns at most seven round, evenly spaced ticks for an axis that covers `low` to `high`."""
    span = (high - low) or abs(high) or 1.0
    unit = 10 ** math.floor(math.log10(span / 5))
    size = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= span / 5)
    first = math.floor(low / size)
    return [size * n for n in range(first, max(math.ceil(high / size), first + 1) + 1)]
