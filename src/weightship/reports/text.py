"""`list` and `show`, for a terminal and as JSON."""

from collections.abc import Iterator
from typing import Any

from weightship.progress import in_units
from weightship.release.evaluation import figure
from weightship.release.promotion.catalogue import Entry
from weightship.reports import facts
from weightship.reports.chain import chain_of
from weightship.reports.sections import Findings, Section


def listing(reference: str, entries: list[Entry]) -> Findings:
    rows = [_row(entry) for entry in entries]
    scored = [row for row in rows if row["exam"]]
    # Scores are comparable with the live release's, or else with the newest.
    exam = next((r["exam"] for r in [*(r for r in scored if r["state"] == "live"), *scored]), None)
    is_mixed = len({row["name"] for row in rows}) > 1
    table = [
        (
            *([row["name"]] if is_mixed else []),
            row["id"],
            row["state"] + (" (trial)" if row["trial"] and row["state"] != "live" else ""),
            row["checkpoint"],
            facts.when(row["created"]),
            row["dtype"] or "-",
            ", ".join(row["outputs"]),
            (", ".join(f"{name} {figure(value)}" for name, value in row["scores"].items()) or "-")
            + (" *" if row["exam"] not in (None, exam) else ""),
        )
        for row in rows
    ]
    columns = ("id", "state", "checkpoint", "created", "dtype", "outputs", "scores")
    count = f"{len(rows) or 'No'} release{'' if len(rows) == 1 else 's'}"
    lines = ["* On other data."] if any(row["exam"] != exam for row in scored) else []
    section = Section(f"{count}: {reference}", lines, ("name",) * is_mixed + columns, table)
    return Findings({"releases": rows}, (section,))


def report(entry: Entry) -> Findings:
    manifest, verdict = entry.manifest, entry.verdict
    data = manifest.model_dump(mode="json") | _row(entry)
    data |= {"verdict": facts.headline(entry.state, manifest, entry.evaluation)}
    data |= verdict.model_dump(mode="json", include={"evaluation", "samples"}) if verdict else {}
    return Findings(data, tuple(_sections(entry, data)))


def _row(entry: Entry) -> dict[str, Any]:
    manifest, scores = entry.manifest, facts.scores_of(entry)
    return {
        "id": manifest.id,
        "name": manifest.name,
        "path": entry.place,
        "checkpoint": manifest.origin.name,
        "step": manifest.origin.step,
        "created": manifest.created,
        "state": entry.state,
        "trial": manifest.trial,
        "dtype": facts.dtype_of(facts.tensors_of(entry)),
        "outputs": facts.outputs_of(manifest),
        "scores": scores.values if scores else {},
        "exam": scores.exam if scores else None,
    }


def _sections(entry: Entry, data: dict[str, Any]) -> Iterator[Section]:
    manifest, evaluation = entry.manifest, entry.evaluation
    yield Section(data["verdict"], facts.verdict_sentences(entry.state, entry.manifest, evaluation))
    about = {
        "path": entry.place,
        "checkpoint": manifest.origin.location,
        "created": facts.when(manifest.created),
        "model": manifest.model and f"{manifest.model.architecture}, {data['dtype']}",
        "outputs": ", ".join(data["outputs"]),
        "size": in_units(sum(file.size for file in manifest.files.values())),
        "scores": ", ".join(f"{name} {figure(value)}" for name, value in data["scores"].items()),
    }
    lines = [f"{key}: {value}" for key, value in about.items() if value]
    yield Section(f"{manifest.name}, release {manifest.id}", lines)
    lines = []
    for link in chain_of(manifest, evaluation):
        lines += [f"{link.claim}: {link.status}", *([f"  {link.remark}"] if link.remark else [])]
        lines += [f"  {check.status:<8} {check.name}: {check.detail}" for check in link.checks]
    yield Section("Chain of proof", lines)
    if entry.verdict and entry.verdict.samples:
        lines = []
        for sample in entry.verdict.samples:
            lines += [sample.prompt, f"  this:  {sample.answer}"]
            lines += [] if sample.rivals_answer is None else [f"  other: {sample.rivals_answer}"]
        yield Section("Sample answers", lines)
    if inputs := [(each.role, each.digest[:12], each.location) for each in manifest.inputs]:
        yield Section("What went in", columns=("input", "digest", "from"), rows=inputs)
    yield Section("What changed", manifest.changes or ["Nothing."])
    moves = [move for move in entry.history or () if move.id == manifest.id]
    if moves:
        rows = [(facts.when(move.at), move.by or "-", move.why or "-") for move in moves]
        yield Section("Promoted", columns=("at", "by", "why"), rows=rows)
