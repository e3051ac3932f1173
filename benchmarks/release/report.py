"""Prints the table of one or more results files.

Usage: python -m benchmarks.release.report RESULTS.json...

Of several files, the last that has a row gives it. A column then says which call that was, and a
star marks each ratio between two calls.
"""

import json
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.release.contenders import CONTENDERS, Release
from benchmarks.release.measuring import Figures

_HEADINGS = (
    "Seconds",
    "Times as fast as unchecked",
    "CPU seconds",
    "Anonymous MB",
    "Resident MB",
    "Peak disk GB",
)


@dataclass(frozen=True)
class Row:
    """The runs of one contender in one call. A text among them says why that run failed."""

    call: int
    runs: Sequence[Figures | str]

    @property
    def has_failed(self) -> bool:
        """Whether any of the runs failed."""
        return any(isinstance(run, str) for run in self.runs)

    def median(self, figure: str) -> float:
        """Returns the median of one figure over the runs."""
        return statistics.median(run[figure] for run in self.runs)


def as_markdown(calls: Sequence[dict]) -> str:
    """Returns one table for every size and row of the calls, under a line on each call."""
    sizes: dict[str, dict[str, Row]] = {}
    for number, call in enumerate(calls, start=1):
        for size, rows in call["sizes"].items():
            sizes.setdefault(size, {}).update({n: Row(number, runs) for n, runs in rows.items()})
    is_mixed = len(calls) > 1
    lines = [
        f"Call {number}, {call['started']}: {call['machine']}. {', '.join(call['versions'])}."
        for number, call in enumerate(calls, start=1)
    ]
    headings = ["Size", "", *_HEADINGS, *["Call"] * is_mixed]
    lines += ["", f"| {' | '.join(headings)} |", "|---|---|" + "--:|" * (len(headings) - 2)]
    for size, rows in sizes.items():
        for name in filter(rows.__contains__, CONTENDERS):
            cells = [size, CONTENDERS[name].label, *_figures(name, rows)]
            lines.append(f"| {' | '.join([*cells, *[str(rows[name].call)] * is_mixed])} |")
    return "\n".join([*lines, "", "\\* Between two calls."] if is_mixed else lines)


def _figures(name: str, rows: dict[str, Row]) -> list[str]:
    """Returns a row's cells under `_HEADINGS`: each run's seconds, and medians of the rest."""
    row = rows[name]
    if row.has_failed:
        return ["failed", *[""] * (len(_HEADINGS) - 1)]
    return [
        ", ".join(f"{run['seconds']:.1f}" for run in row.runs),
        _speed_up(name, rows),
        f"{row.median('cpu_seconds'):.0f}",
        f"{row.median('anonymous_megabytes'):,.0f}",
        f"{row.median('resident_megabytes'):,.0f}",
        f"{row.median('disk_megabytes') / 1000:.1f}",
    ]


def _speed_up(name: str, rows: dict[str, Row]) -> str:
    """Returns the unchecked route's time over that of a row of weightship's, if both have one."""
    contender, ours = CONTENDERS[name], rows[name]
    theirs = rows.get(contender.beside) if isinstance(contender, Release) else None
    if theirs is None or theirs.has_failed:
        return ""
    star = "" if theirs.call == ours.call else "\\*"
    return f"{theirs.median('seconds') / ours.median('seconds'):.2f}{star}"


if __name__ == "__main__":
    print(as_markdown([json.loads(Path(path).read_text()) for path in sys.argv[1:]]))
