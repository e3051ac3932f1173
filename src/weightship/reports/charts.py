"""Where the page's marks go, in percent of each chart, so that text keeps its size on a phone."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from weightship.release.evaluation import Comparison, percent
from weightship.reports.sections import split_indices

MAX_MODULES = 40  # Of one stack of layers.
MAX_LAYERS = 200
_LABELLED_LAYERS = 8

# A position, and its label.
Tick = tuple[float, str]


@dataclass(frozen=True)
class Series:
    name: str
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class CurveChart:
    """`chosen` is where the released step lies, and `value` where its held-out loss does."""

    series: list[Series]
    across: list[Tick]
    up: list[Tick]
    chosen: float | None
    value: float | None


@dataclass(frozen=True)
class IntervalChart:
    """A difference from the rival, with better to the right. The rival lies in the middle."""

    point: float
    low: float
    high: float
    limit: float


@dataclass(frozen=True)
class Cell:
    shade: float | None  # From 0 to 1. None where the layer has no such tensor.
    label: str


@dataclass(frozen=True)
class Stack:
    """Numbered layers, with a row of cells for each kind of tensor in them."""

    name: str
    layers: list[str]
    rows: dict[str, list[Cell]]


@dataclass(frozen=True)
class LayerChart:
    """`others` are the tensors in no layer, and `unchanged` the kinds that differ in none."""

    stacks: list[Stack]
    others: dict[str, Cell]
    unchanged: list[str]
    largest: str


def curve_chart(curve: Mapping[str, Mapping[int, float]], step: int | None) -> CurveChart | None:
    steps = [each for series in curve.values() for each in series]
    if len(set(steps)) < 2:
        return None
    losses = [loss for series in curve.values() for loss in series.values()]
    across = _ticks(0, max(*steps, step or 0))
    up = _ticks(min(losses), max(losses))
    last = max(*steps, step or 0, 1)

    def height(loss: float) -> float:
        return round(100 - 100 * (loss - up[0]) / (up[-1] - up[0]), 2)

    held_out = next((series for name, series in curve.items() if name != "loss"), {})
    return CurveChart(
        series=[
            Series(name, [(round(100 * x / last, 2), height(y)) for x, y in sorted(series.items())])
            for name, series in curve.items()
        ],
        across=[(100 * x / last, f"{x:,.0f}") for x in across if x <= last and x == int(x)],
        up=[(height(y), f"{y:g}") for y in up],
        chosen=None if step is None else 100 * step / last,
        value=height(held_out[step]) if step is not None and step in held_out else None,
    )


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range, at most seven."""
    span = (high - low) or abs(high) or 1.0
    unit = 10 ** math.floor(math.log10(span / 5))
    size = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= span / 5)
    first = math.floor(low / size)
    return [size * n for n in range(first, max(math.ceil(high / size), first + 1) + 1)]


def interval_chart(comparison: Comparison, max_regression: float) -> IntervalChart:
    gain, margin = -comparison.worsening, comparison.margin or 0.0
    allowed = comparison.allowance(max_regression)
    reach = 1.15 * max(abs(gain) + margin, abs(allowed)) or 1.0
    places = (gain, gain - margin, gain + margin, -allowed)
    return IntervalChart(*(round(50 + 50 * each / reach, 2) for each in places))


def layer_chart(changes: Mapping[str, float], labels: Mapping[str, str]) -> LayerChart:
    """By each tensor's relative change. Of several experts, the one that moved most stands."""
    largest = max(changes.values(), default=0.0)

    def cell(name: str | None) -> Cell:
        if name is None:
            return Cell(None, "")
        change = changes[name]
        label = labels.get(name) or (percent(change) if change else "unchanged")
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
        named = ["" if place % every else str(layer) for place, layer in enumerate(layers)]
        stacks += [Stack(stack, named, rows)] if rows else []
    shown = dict(sorted([*others.items()][-MAX_MODULES:]))
    return LayerChart(stacks, shown, sorted({*unchanged}), percent(largest))
