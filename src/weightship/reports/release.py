"""The sections that describe one release, and the report that `weightship show` makes of them."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from weightship.progress import in_units
from weightship.release.manifest import Check, Manifest
from weightship.release.model_card import input_rows
from weightship.release.promotion.catalogue import Entry
from weightship.reports import facts
from weightship.reports.chain import chain_of
from weightship.reports.listing import summary_of
from weightship.reports.sections import Findings, Marked, Section, code, prose, sentence, strong

if TYPE_CHECKING:
    from weightship.checks.server.findings import Finding


def show_report(entry: Entry) -> Findings:
    """Builds what `show` prints: the sections for people, and the record for `--json`."""
    manifest, verdict, tensors = entry.manifest, entry.verdict, facts.tensors_of(entry)
    headline = facts.headline(entry.state, manifest, entry.evaluation)
    summary = summary_of(entry, tensors)
    data = manifest.model_dump(mode="json") | summary | {"verdict": headline}
    data |= verdict.model_dump(mode="json", include={"evaluation", "samples"}) if verdict else {}
    about = {
        "path": entry.place,
        **key_facts(manifest, tensors),
        "checkpoint": manifest.origin.location,
        "scores": facts.scores_in_words(summary["scores"]),
    }
    sections = (
        Section(headline, facts.verdict_sentences(entry.state, manifest, entry.evaluation)),
        Section(
            f"{manifest.name}, release {manifest.id}",
            [f"{label}: {value}" for label, value in about.items() if value],
        ),
        Section("Chain of proof", [*_chain_lines(entry)]),
        Section("Sample answers", [*_sample_lines(entry)]),
        inputs_section(manifest),
        changes_section(manifest),
        _moves_section(entry),
    )
    return Findings(data, tuple(section for section in sections if section.lines or section.rows))


def key_facts(manifest: Manifest, tensors: facts.TensorRows) -> dict[str, str]:
    """Returns the few facts that head `show` and the HTML page, by their labels."""
    size = in_units(manifest_size(manifest))
    if dtype := facts.dtype_of(tensors):
        size = f"{_count(facts.parameters_by_dtype(tensors).total())} in {dtype}, {size}"
    return {
        "checkpoint": manifest.origin.name,
        **({"model": manifest.model.architecture} if manifest.model else {}),
        "size": size,
        "outputs": ", ".join(facts.outputs_of(manifest)),
        "published": facts.when(manifest.created),
    }


def manifest_size(manifest: Manifest) -> int:
    """Adds up the bytes of the files that the manifest lists."""
    return sum(file.size for file in manifest.files.values())


def inputs_section(manifest: Manifest, *, is_planned: bool = False) -> Section:
    """Tabulates what the release was made from, or names its origin if it records no inputs."""
    rows = [(role, code(digest), code(source)) for role, digest, source in input_rows(manifest)]
    return Section(
        "What would go in" if is_planned else "What went in",
        [] if rows else [code(manifest.origin.location)],
        ("input", "digest", "from"),
        rows,
    )


def changes_section(manifest: Manifest, *, is_planned: bool = False) -> Section:
    """Lists what the steps did to the checkpoint, or in a dry run what they would do."""
    title = "What would change" if is_planned else "What changed"
    return Section(title, [*map(prose, manifest.changes)] or ["Nothing."])


def checks_section(checks: Iterable[Check]) -> Section:
    return Section("Checks", [*map(check_line, checks)])


def check_line(check: "Check | Finding") -> Marked:
    """Gives a check's result, name and detail on one line."""
    return sentence("{:<8} {}: {}", check.status, strong(check.name), prose(check.detail))


def _moves_section(entry: Entry) -> Section:
    rows = [(facts.when(m.at), m.by or "-", m.why or "-") for m in facts.moves_to(entry)]
    return Section("Promoted", columns=("at", "by", "why"), rows=rows)


def _chain_lines(entry: Entry) -> Iterator[str]:
    for link in chain_of(entry.manifest, entry.evaluation):
        yield f"{link.claim}: {link.status}"
        if link.remark:
            yield f"  {link.remark}"
        yield from (f"  {check_line(check)}" for check in link.checks)


def _sample_lines(entry: Entry) -> Iterator[str]:
    for sample in entry.verdict.samples if entry.verdict else ():
        yield sample.prompt
        yield f"  this:  {sample.answer}"
        if sample.rivals_answer is not None:
            yield f"  other: {sample.rivals_answer}"


def _count(parameters: int) -> str:
    """Writes a number of parameters as people say it, such as 1.7B."""
    for size, suffix in ((10**9, "B"), (10**6, "M")):
        if parameters >= 0.9995 * size:
            return f"{parameters / size:.3g}{suffix}"
    return f"{parameters:,}"
