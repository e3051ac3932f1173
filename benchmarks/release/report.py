"""The table, the targets and the chart of a results file.

Usage: python -m benchmarks.release.report RESULTS.json [CHART.png]
"""

import json
import operator
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.release.contenders import CONTENDERS

Medians = dict[str, dict[str, float]]
CHARTED = ("floor", "hashes", "tokens", "checked", "unsloth", "peft", "axolotl", "resize")
COMPARE = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


def _ratio(above: str, below: str) -> Callable[[Medians], float]:
    return lambda medians: medians[above]["seconds"] / medians[below]["seconds"]


def _memory(name: str) -> Callable[[Medians], float]:
    return lambda medians: medians[name]["megabytes"]


def _rerun_share(medians: Medians) -> float:
    return _ratio("rerun", "hashes")(medians) - _ratio("start-up", "hashes")(medians)


def _scaling(medians: Medians) -> float:
    return _ratio("large", "large-floor")(medians) / _ratio("checked", "floor")(medians)


TARGETS = (
    ("Behaviour check off: times faster than unsloth-zoo", _ratio("unsloth", "hashes"), "at least", 1.6),  # noqa: E501
    ("Behaviour check off: times faster than PEFT", _ratio("peft", "hashes"), "at least", 2.2),
    ("Added tokens: times faster than PEFT", _ratio("resize", "tokens"), "at least", 4),
    ("Behaviour check off: time over the floor", _ratio("hashes", "floor"), "at most", 2.2),
    ("Behaviour check off: peak MB", _memory("hashes"), "under", 600),
    ("Added tokens: peak MB", _memory("tokens"), "under", 600),
    ("Every check: time over PEFT with none", _ratio("checked", "peft"), "at most", 1.2),
    ("Every check: peak MB", _memory("checked"), "under", 1000),
    ("Trainer .pt: time over the adapter's", _ratio("pt", "hashes"), "at most", 1.2),
    ("Trainer .pt: peak MB", _memory("pt"), "under", 600),
    ("Trainer .pt, every check: time over the adapter's", _ratio("pt-checked", "checked"), "at most", 1.2),  # noqa: E501
    ("Trainer .pt, every check: peak MB", _memory("pt-checked"), "under", 1000),
    ("Ten times the size: peak MB", _memory("large"), "under", 3000),
    ("Ten times the size: its ratio to the floor, over the small model's", _scaling, "at most", 1),
    ("Prefect server: time over --direct", _ratio("server", "hashes"), "at most", 1.3),
    ("Prefect server, every check: time over --direct", _ratio("server-checked", "checked"), "at most", 1.3),  # noqa: E501
    ("Up to date: time beyond start-up, over a release", _rerun_share, "under", 0.2),
)  # fmt: skip


def medians_of(results: dict) -> Medians:
    return {
        name: {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}
        for name, runs in results["runs"].items()
    }


def as_markdown(results: dict) -> str:
    medians = medians_of(results)
    lines = [
        f"{results['machine']}. {', '.join(results['versions'])}. Model: {results['size']}.",
        "",
        "| | Seconds | Range | Runs | CPU seconds | Peak MB | Anonymous MB | MB from disk |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for name, median in medians.items():
        label, times = CONTENDERS[name].label, [run["seconds"] for run in results["runs"][name]]
        lines.append(
            f"| {label} | {median['seconds']:.1f} | {min(times):.1f} to {max(times):.1f} "
            f"| {len(times)} | {median['cpu_seconds']:.1f} | {median['megabytes']:,.0f} "
            f"| {median['anonymous_megabytes']:,.0f} | {median['disk_megabytes']:,.0f} |"
        )
        if once_loaded := median.get("seconds_once_loaded"):
            lines.append(f"| {label}, without imports and model load | {once_loaded:.1f} |||||||")

    lines += ["", "| | Measured | Target | |", "|---|--:|--:|---|"]
    for label, figure, bound, target in TARGETS:
        try:
            value = figure(medians)
        except KeyError:
            continue
        shown = f"{value:,.0f}" if label.endswith("MB") else f"{value:.2f}"
        verdict = "met" if COMPARE[bound](value, target) else "MISSED"
        lines.append(f"| {label} | {shown} | {bound} {target:,} | {verdict} |")
    return "\n".join(lines)


def draw(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    medians = medians_of(results)
    names = [name for name in CHARTED if name in medians] or list(medians)
    contenders = [CONTENDERS[name] for name in names]
    colours = ["#c4c4c4" if c.is_floor else "#7d8590" if c.peer else "#1f6feb" for c in contenders]
    figure = Figure(figsize=(10, 1 + 0.36 * len(names)), layout="constrained")
    panels = (("seconds", "Seconds", "{:.1f}"), ("megabytes", "Peak memory, MB", "{:,.0f}"))
    for axes, (key, title, form) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        values = [medians[name][key] for name in names]
        bars = axes.barh([contender.label for contender in contenders], values, color=colours)
        axes.bar_label(bars, fmt=form, padding=3)
        axes.set_title(title, loc="left")
        axes.set(xticks=[], xlim=(0, 1.2 * max(values)), ylim=(len(names) - 0.5, -0.5))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=130)


def report(results_file: Path, chart: Path | None = None) -> None:
    results = json.loads(results_file.read_text())
    print(as_markdown(results))
    draw(results, chart or results_file.with_suffix(".png"))


if __name__ == "__main__":
    report(*map(Path, sys.argv[1:]))
