"""Tables of several releases: that of `weightship list`, and the shorter one for Prefect."""

from collections.abc import Callable
from typing import Any

from weightship.release.promotion.catalogue import Entry
from weightship.reports import facts
from weightship.reports.sections import Findings, Row, Section, code, hyperlink, strong

_CANDIDATES_SHOWN = 20
_SHORT_ID = 8  # Whole ids would not fit beside the side panel of Prefect's page.


def list_report(reference: str, entries: list[Entry]) -> Findings:
    """Builds what `list` prints: a table for people, and the releases' summaries for `--json`."""
    summaries = [summary_of(entry, facts.tensors_of(entry)) for entry in entries]
    scored = [each for each in summaries if each["exam"]]
    # Scores are comparable with the live release's, or else with the newest.
    live = [each for each in scored if each["state"] == "live"]
    exam = next((each["exam"] for each in [*live, *scored]), None)
    is_mixed = len({each["name"] for each in summaries}) > 1
    rows = [
        (
            *([each["name"]] if is_mixed else []),
            each["id"],
            _state_in_words(entry),
            each["checkpoint"],
            facts.when(each["created"]),
            each["dtype"] or "-",
            ", ".join(each["outputs"]),
            (facts.scores_in_words(each["scores"]) or "-")
            + (" *" if each["exam"] not in (None, exam) else ""),
        )
        for entry, each in zip(entries, summaries, strict=True)
    ]
    columns = ("id", "state", "checkpoint", "created", "dtype", "outputs", "scores")
    count = f"{len(rows) or 'No'} release{'' if len(rows) == 1 else 's'}"
    lines = ["* On other data."] if any(each["exam"] != exam for each in scored) else []
    section = Section(f"{count}: {reference}", lines, ("name",) * is_mixed + columns, rows)
    return Findings({"releases": summaries}, (section,))


def summary_of(entry: Entry, tensors: facts.TensorRows) -> dict[str, Any]:
    """Returns what `list --json` says of a release. `show --json` includes the same keys."""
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
        "dtype": facts.dtype_of(tensors),
        "outputs": facts.outputs_of(manifest),
        "scores": scores.values if scores else {},
        "exam": scores.exam if scores else None,
    }


def candidates_section(entries: list[Entry], form_url: Callable[[str], str] | None) -> Section:
    """Tabulates the newest releases and the live one, for a person who chooses which to promote.

    Args:
        form_url: Gives, for a release's id, the address of the form that promotes that release.
    """
    if not entries:
        return Section("Releases", ["There are none yet."])
    shown = [e for n, e in enumerate(entries) if n < _CANDIDATES_SHOWN or e.state == "live"]
    return Section(
        "Releases",
        ["Each link opens the form that promotes that release."] if form_url else [],
        ("release", "state", "checkpoint", "published", "scores"),
        [_candidate_row(entry, form_url) for entry in shown],
    )


def _candidate_row(entry: Entry, form_url: Callable[[str], str] | None) -> Row:
    manifest, scores = entry.manifest, facts.scores_of(entry)
    short_id, is_live = code(manifest.id[:_SHORT_ID]), entry.state == "live"
    return (
        hyperlink(short_id, form_url(manifest.id)) if form_url and not is_live else short_id,
        strong(entry.state) if is_live else _state_in_words(entry),
        manifest.origin.name,
        facts.when(manifest.created),
        facts.scores_in_words(scores.values if scores else {}) or "none",
    )


def _state_in_words(entry: Entry) -> str:
    is_trial = entry.manifest.trial and entry.state != "live"
    return f"{entry.state} (trial)" if is_trial else entry.state
