"""The report of a run, in Markdown."""

from collections.abc import Iterable

from weightship.markdown import bullets, code, document, prose, section, table, text
from weightship.release.manifest import Check, Release
from weightship.release.model_card import inputs_table
from weightship.release.proof import proven_link
from weightship.reports.dataset import dataset_sections
from weightship.reports.facts import headline, verdict_sentences
from weightship.reports.sections import as_markdown


def title_of(release: Release) -> str:
    if release.status == "planned":
        return "Dry run"
    if release.state == "waiting":
        return "Trial" if release.manifest.trial else "Waiting"
    return "Held" if release.state == "held" else release.status.capitalize()


def release_report(release: Release, candidates: str = "") -> str:
    manifest, is_planned = release.manifest, release.status == "planned"
    if is_planned:
        place = f"Nothing was written or checked. The release would go to {code(release.path)}"
    else:
        size = sum(file.size for file in manifest.files.values())
        place = f"Release {code(release.id)} ({size / 1e6:,.1f} MB) is at {code(release.path)}"
    went, changed = ("would go", "would change") if is_planned else ("went", "changed")
    return document(
        f"# {title_of(release)}: {text(manifest.name)}",
        "" if is_planned else _verdict(release),
        place,
        prose(proven_link(manifest)),
        bullets(map(prose, release.notes)),
        candidates,
        section(f"What {went} in", inputs_table(manifest)),
        section(f"What {changed}", bullets(map(prose, manifest.changes)) or "Nothing."),
        section("Checks", checks_table(manifest.checks)),
        as_markdown(dataset_sections(manifest.dataset)) if manifest.dataset else "",
    )


def _verdict(release: Release) -> str:
    """As `weightship show` has it."""
    state, evaluation = release.state, release.evaluation
    if state == "published" and evaluation is None:  # The title has said it all.
        return ""
    lead = text(headline(state, release.manifest, evaluation))
    return " ".join(
        [f"**{lead}.**", *map(prose, verdict_sentences(state, release.manifest, evaluation))]
    )


def checks_table(checks: Iterable[Check]) -> str:
    rows = [(check.status, text(check.name), prose(check.detail)) for check in checks]
    return table(("Result", "Check", "Detail"), rows) if rows else ""
