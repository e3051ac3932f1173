"""The sections that describe releases, and the reports that `show` and `list` make of them."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from weightship.progress import format_size
from weightship.references import is_url
from weightship.release.adapter_command import adapter_command, describe_use
from weightship.release.manifest import Check, Manifest
from weightship.release.model_card import input_rows
from weightship.release.promotion.catalogue import Entry
from weightship.reports import facts
from weightship.reports.facts import chain_of_proof
from weightship.reports.sections import (
    MarkedText,
    Report,
    Row,
    Section,
    code,
    hyperlink,
    prose,
    sentence,
    strong,
)

if TYPE_CHECKING:
    from weightship.checks.server.findings import ServerFinding

_CANDIDATES_SHOWN = 20
_SHORT_ID = 8  # Whole ids would not fit beside the side panel of Prefect's page.


def show_report(entry: Entry) -> Report:
    """Builds what `show` prints: the sections for people, and the record for `--json`."""
    manifest, verdict, tensors = entry.manifest, entry.verdict, facts.read_tensor_rows(entry)
    headline = facts.headline(entry.state, manifest, entry.evaluation)
    summary = summary_of(entry, tensors)
    data = manifest.model_dump(mode="json") | summary | {"verdict": headline}
    data |= verdict.model_dump(mode="json", include={"evaluation", "samples"}) if verdict else {}
    about = {
        "path": entry.location,
        **key_facts(manifest, tensors),
        "checkpoint": manifest.origin.location,
        "scores": facts.scores_in_words(summary["scores"]),
        "rollout": entry.rollout and entry.rollout.describe(),
    }
    sections = (
        Section(headline, facts.verdict_sentences(entry.state, manifest, entry.evaluation)),
        Section(
            f"{manifest.name}, release {manifest.id}",
            [f"{label}: {value}" for label, value in about.items() if value],
        ),
        _serving_section(entry),
        Section("Chain of proof", [*_chain_lines(entry)]),
        Section("Sample answers", [*_sample_lines(entry)]),
        inputs_section(manifest),
        changes_section(manifest),
        times_section(manifest),
        _moves_section(entry),
    )
    return Report(data, tuple(section for section in sections if section.lines or section.rows))


def key_facts(manifest: Manifest, tensors: facts.TensorRows) -> dict[str, str]:
    """Returns a release's checkpoint, model, size, formats and date as text, by label.

    They head the report of `weightship show` and the HTML page.
    """
    size = format_size(manifest_size(manifest))
    if dtype := facts.main_dtype(tensors):
        parameters = facts.parameters_by_dtype(tensors).total()
        size = f"{_format_parameter_count(parameters)} parameters in {dtype}, {size}"
    return {
        "checkpoint": manifest.origin.name,
        **({"model": manifest.model.architecture} if manifest.model else {}),
        "size": size,
        "outputs": ", ".join(facts.output_names(manifest)),
        "published": facts.format_time(manifest.created),
    }


def manifest_size(manifest: Manifest) -> int:
    """Adds up the bytes of the files that the manifest lists."""
    return sum(file.size for file in manifest.files.values())


def inputs_section(manifest: Manifest, *, is_planned: bool = False) -> Section:
    """Returns a report section with the role, digest and location of each input of a release.

    If the manifest records no inputs, the section only names the checkpoint. `is_planned` words the
    title for a dry run.
    """
    rows = [(role, code(digest), code(source)) for role, digest, source in input_rows(manifest)]
    return Section(
        "What would go in" if is_planned else "What went in",
        [] if rows else [code(manifest.origin.location)],
        ("input", "digest", "from"),
        rows,
    )


def changes_section(manifest: Manifest, *, is_planned: bool = False) -> Section:
    """Returns a report section that lists the changes made to the checkpoint, such as a merge.

    `is_planned` words the title for a dry run.
    """
    title = "What would change" if is_planned else "What changed"
    return Section(title, [*map(prose, manifest.changes)] or ["Nothing."])


def times_section(manifest: Manifest) -> Section:
    """Tabulates when each step of the run started and how long it took, if the release says."""
    rows = [(s.name, f"{s.start:,.1f}", f"{s.seconds:,.1f}") for s in manifest.steps or ()]
    return Section("Time, in seconds", columns=("step", "started", "took"), rows=rows)


def checks_section(checks: Iterable[Check]) -> Section:
    """Lists the checks, with a line for each one's result, name and detail."""
    return Section("Checks", [*map(check_line, checks)])


def check_line(check: "Check | ServerFinding") -> MarkedText:
    """Gives a check's result, name and detail on one line."""
    return sentence("{:<8} {}: {}", check.status, strong(check.name), prose(check.detail))


def list_report(reference: str, entries: list[Entry]) -> Report:
    """Builds what `list` prints: a table for people, and the releases' summaries for `--json`.

    A star marks scores from another eval set than the live release's or, if that has none, the
    newest scored release's.

    Args:
        reference: The recipe or folder that was listed, for the title.
        entries: The releases, the newest first.
    """
    summaries = [summary_of(entry, facts.read_tensor_rows(entry)) for entry in entries]
    scored = [each for each in summaries if each["exam"]]
    # The live release's eval set is the standard one, or else that of the newest scored release.
    live = [each for each in scored if each["state"] == "live"]
    eval_set_digest = next((each["exam"] for each in [*live, *scored]), None)
    is_mixed = len({each["name"] for each in summaries}) > 1
    has_rollout = any(entry.rollout for entry in entries)
    rows = [
        (
            *([each["name"]] if is_mixed else []),
            each["id"],
            _state_in_words(entry),
            *([entry.rollout.outcome if entry.rollout else "-"] if has_rollout else []),
            each["checkpoint"],
            facts.format_time(each["created"]),
            each["dtype"] or "-",
            ", ".join(each["outputs"]),
            (facts.scores_in_words(each["scores"]) or "-")
            + (" *" if each["exam"] not in (None, eval_set_digest) else ""),
        )
        for entry, each in zip(entries, summaries, strict=True)
    ]
    columns = (
        "id",
        "state",
        *("rollout",) * has_rollout,
        "checkpoint",
        "created",
        "dtype",
        "outputs",
        "scores",
    )
    count = f"{len(rows) or 'No'} release{'' if len(rows) == 1 else 's'}"
    lines = ["* On other data."] if any(each["exam"] != eval_set_digest for each in scored) else []
    section = Section(f"{count}: {reference}", lines, ("name",) * is_mixed + columns, rows)
    return Report({"releases": summaries}, (section,))


def summary_of(entry: Entry, tensors: facts.TensorRows) -> dict[str, Any]:
    """Returns a release's record in `list --json`, with keys such as its id, state and scores.

    `show --json` includes the same keys. The key `exam` is the digest of the held-out data that the
    scores are from.
    """
    manifest, scores = entry.manifest, facts.latest_scores(entry)
    return {
        "id": manifest.id,
        "name": manifest.name,
        "path": entry.location,
        "checkpoint": manifest.origin.name,
        "step": manifest.origin.step,
        "created": manifest.created,
        "state": entry.state,
        "rollout": entry.rollout and entry.rollout.model_dump(),
        "trial": manifest.trial,
        "dtype": facts.main_dtype(tensors),
        "outputs": facts.output_names(manifest),
        "scores": scores.values if scores else {},
        "exam": scores.eval_set_digest if scores else None,
    }


def candidates_section(entries: list[Entry], form_url: Callable[[str], str] | None) -> Section:
    """Tabulates the first 20 `entries` and the live one, for a person choosing which to promote.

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


def _serving_section(entry: Entry) -> Section:
    """Gives the command with which vLLM serves an adapter, or no lines if there is none."""
    manifest, is_remote = entry.manifest, is_url(entry.location)
    command = adapter_command(manifest, "." if is_remote else entry.location, manifest.name)
    lines = [code(command), prose(describe_use(manifest, manifest.name))] if command else []
    return Section("To serve it from a copy" if is_remote else "To serve it", lines)


def _moves_section(entry: Entry) -> Section:
    """Tabulates each time that `latest` was pointed at this release: when, by whom and why."""
    rows = [(facts.format_time(m.at), m.by or "-", m.why or "-") for m in facts.moves_to(entry)]
    return Section("Promoted", columns=("at", "by", "why"), rows=rows)


def _chain_lines(entry: Entry) -> Iterator[str]:
    """Yields the lines of `show`'s "Chain of proof": each claim about the release and its status.

    Under a claim such as "The files were whole when it was published" come any remark and the
    checks that bear on it.
    """
    for link in chain_of_proof(entry.manifest, entry.evaluation, entry.rollout):
        yield f"{link.claim}: {link.status}"
        if link.remark:
            yield f"  {link.remark}"
        yield from (f"  {check_line(check)}" for check in link.checks)


def _sample_lines(entry: Entry) -> Iterator[str]:
    """Yields each sample prompt, with the release's answer and the baseline's under it."""
    for sample in entry.verdict.samples if entry.verdict else ():
        yield sample.prompt
        yield f"  this:  {sample.answer}"
        if sample.baseline_answer is not None:
            yield f"  other: {sample.baseline_answer}"


def _format_parameter_count(parameters: int) -> str:
    """Writes a number of parameters as people say it, such as 1.7B."""
    for size, suffix in ((10**9, "B"), (10**6, "M")):
        if parameters >= 0.9995 * size:
            return f"{parameters / size:.3g}{suffix}"
    return f"{parameters:,}"


def _candidate_row(entry: Entry, form_url: Callable[[str], str] | None) -> Row:
    """Returns a release's short id, state, checkpoint, date and scores, as a table's row.

    If `form_url` is given and the release is not live, the id links to the Prefect form that
    promotes it.
    """
    manifest, scores = entry.manifest, facts.latest_scores(entry)
    short_id, is_live = code(manifest.id[:_SHORT_ID]), entry.state == "live"
    return (
        hyperlink(short_id, form_url(manifest.id)) if form_url and not is_live else short_id,
        strong(entry.state) if is_live else _state_in_words(entry),
        manifest.origin.name,
        facts.format_time(manifest.created),
        facts.scores_in_words(scores.values if scores else {}) or "none",
    )


def _state_in_words(entry: Entry) -> str:
    """Returns a release's state, with "(trial)" after it for a trial that is not live.

    A trial is a release whose run overrode what the recipe builds.
    """
    is_trial = entry.manifest.trial and entry.state != "live"
    return f"{entry.state} (trial)" if is_trial else entry.state
