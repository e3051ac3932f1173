"""Writes stored results into the manual, as a table of family against format."""

import collections
from collections.abc import Mapping
from pathlib import Path

from benchmarks.sweep.formats import FORMATS
from benchmarks.sweep.results import TUNINGS, Case, Outcome, Result
from tests.support.families import FAMILIES

MARK = "<!-- `make sweep` writes the rest of this page. -->"


def write_table(page: Path, results: Mapping[Case, Result]) -> None:
    """Replaces all that follows the page's mark."""
    text, mark, _ = page.read_text().partition(MARK)
    page.write_text(f"{text}{mark}\n\n{render(results)}")


def render(results: Mapping[Case, Result]) -> str:
    """Returns the counts and the table. Types that fare alike share a row, after the families."""
    names = {case.name for case in results}
    rows = [
        (f"**{family.title}** (`{name}`)", *_cells(name, results))
        for name, family in FAMILIES.items()
        if name in names
    ]
    alike = collections.defaultdict(list)
    for name in sorted(names - FAMILIES.keys()):
        alike[_cells(name, results)].append(name)
    for cells, types in sorted(alike.items(), key=lambda row: -len(row[1])):
        rows.append((", ".join(types), *cells))
    head = ("Family or model type", *(each.title for each in FORMATS.values()))
    lines = [f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows)]
    return f"{summary(results)}\n\n{''.join(lines)}"


def summary(results: Mapping[Case, Result]) -> str:
    """Says how many cases had each outcome."""
    counts = collections.Counter(result.outcome for result in results.values())
    outcomes = ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in Outcome)
    names = {case.name for case in results}
    return f"{len(results):,} cases of {len(names)} families and types: {outcomes}."


def _cells(name: str, results: Mapping[Case, Result]) -> tuple[str, ...]:
    """Returns a model's cell for each format: one outcome, or that of each fine-tune that ran."""
    cells = []
    for key in FORMATS:
        found = {
            title: f"**{result.outcome}**" if result.outcome.is_fault else str(result.outcome)
            for tuning, title in TUNINGS.items()
            if (result := results.get(Case(name, tuning, key)))
        }
        if len(found) == len(TUNINGS) and len(set(found.values())) == 1:
            cells.append(found.popitem()[1])
        else:
            cells.append("; ".join(f"{title}: {outcome}" for title, outcome in found.items()))
    return tuple(cells)
