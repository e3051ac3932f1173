"""What `diff` adds where both sides are releases: their recipes, inputs and scores."""

import json
from collections.abc import Iterator
from typing import Any

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.inspection.records import manifest_of
from weightship.release.evaluation import figure
from weightship.release.promotion.catalogue import Entry
from weightship.reports.facts import scores_of
from weightship.reports.sections import Section
from weightship.storage.places import real_place


def release_differences(a: Checkpoint, b: Checkpoint) -> dict[str, Any] | None:
    first, second = manifest_of(a), manifest_of(b)
    if not (first and second):
        return None
    scores = [
        scores_of(Entry(real_place(side.label), manifest, None, None))
        for side, manifest in ((a, first), (b, second))
    ]
    inputs = (
        {each.role: f"{each.location} ({each.digest[:12]})" for each in manifest.inputs}
        for manifest in (first, second)
    )
    values = [each.values if each else {} for each in scores]
    return {
        "ids": [first.id, second.id],
        "recipe": _unequal(dict(_by_key(first.recipe)), dict(_by_key(second.recipe))),
        "inputs": _unequal(*inputs),
        "scores": _side_by_side(*values),
        "same_data": bool(scores[0] and scores[1] and scores[0].exam == scores[1].exam),
    }


def release_sections(found: dict[str, Any]) -> Iterator[Section]:
    def rows(kind: str, shown: Any) -> list[tuple[str, ...]]:
        return [
            (row["key"], *("-" if row[side] is None else shown(row[side]) for side in "ab"))
            for row in found[kind]
        ]

    recipe = rows("recipe", lambda value: json.dumps(value, ensure_ascii=False))
    yield Section("Recipe", [] if recipe else ["The same."], ("key", "a", "b"), recipe)
    inputs = rows("inputs", str)
    yield Section("Inputs", [] if inputs else ["The same."], ("input", "a", "b"), inputs)
    if scores := rows("scores", figure):
        is_mixed = not found["same_data"] and any("-" not in row[1:] for row in scores)
        lines = ["They were scored on different data."] if is_mixed else []
        yield Section("Scores", lines, ("score", "a", "b"), scores)


def _by_key(settings: dict[str, Any], section: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _by_key(value, f"{section}{key}.")
        else:
            yield f"{section}{key}", value


def _side_by_side(a: dict[str, Any], b: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "a": a.get(key), "b": b.get(key)} for key in a | b]


def _unequal(a: dict[str, Any], b: dict[str, Any]) -> list[dict[str, Any]]:
    return [row for row in _side_by_side(a, b) if row["a"] != row["b"]]
