"""What is said when a run or a promotion ends: in a terminal, and as Markdown for Prefect.

Both forms have the same summary and sections. A page is read from its top and a terminal from its
bottom, so the outcome and the summary come first in Markdown, and last in the text.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from weightship import markdown
from weightship.errors import Error, Held
from weightship.release.manifest import Release
from weightship.release.promotion.promote import Promotion
from weightship.release.proof import describe_hold, describe_proof
from weightship.reports import facts
from weightship.reports.dataset import dataset_sections
from weightship.reports.release import (
    changes_section,
    checks_section,
    inputs_section,
    manifest_size,
)
from weightship.reports.sections import (
    MarkedText,
    Section,
    as_markdown_page,
    as_text,
    code,
    prose,
    sentence,
    strong,
)

Outcome = Literal["planned", "published", "up to date", "held", "waiting", "trial"]


def outcome_of(release: Release) -> Outcome:
    """Returns how the run that gave `release` ended, in a word or two.

    A dry run is "planned". A release that was kept from going live is "held", "waiting" or "trial",
    whether it is new or not; a trial's run overrode what the recipe builds. Any other is
    "published" or "up to date".
    """
    if release.status == "planned":
        return "planned"
    if release.state == "waiting":
        return "trial" if release.manifest.trial else "waiting"
    return "held" if release.state == "held" else release.status


def title_of(release: Release) -> str:
    """Gives the outcome of a run as a heading, such as "Up to date"."""
    return "Dry run" if release.status == "planned" else outcome_of(release).capitalize()


def gate_sentences(release: Release) -> list[str]:
    """Returns sentences on how `release` scored, and on any unchecked export that holds it back."""
    sentences = release.evaluation.sentences() if release.evaluation else []
    unproven = describe_hold(release.manifest) if release.state == "held" else ""
    return [*sentences, unproven] if unproven else sentences


def run_as_text(release: Release) -> str:
    """Returns the report that `weightship run` prints. It ends with the outcome, path and id."""
    manifest, is_planned = release.manifest, release.status == "planned"
    opening = f"{manifest.name}, from {release.checkpoint}"
    if is_planned and manifest.base:
        opening += f" and its base {manifest.base.location}"
    outcome = "Would write" if is_planned else release.status.capitalize()
    outcome += ", but held" if release.state == "held" else ""
    closing = f"{outcome}: {release.path} (id {release.id})"
    work = [] if release.status == "up to date" else _work_sections(release)
    summary = [*_run_summary(release), *gate_sentences(release), closing]
    return as_text([Section(opening), *work], summary)


def run_as_markdown(release: Release, candidates: Sequence[Section] = ()) -> str:
    """Returns a run's report as Markdown for Prefect: its outcome, inputs, changes and checks.

    The dataset's statistics come last, if there are any. `candidates` are sections that list the
    releases which a person could promote, and come before the other sections.
    """
    manifest, is_planned = release.manifest, release.status == "planned"
    return as_markdown_page(
        f"{title_of(release)}: {manifest.name}",
        [*_verdict_paragraph(release), _location_sentence(release), *_run_summary(release)],
        [
            *candidates,
            inputs_section(manifest, is_planned=is_planned),
            *_work_sections(release),
            *(dataset_sections(manifest.dataset) if manifest.dataset else ()),
        ],
    )


def _work_sections(release: Release) -> list[Section]:
    """Returns a run report's "What changed" section, and "Checks" if the release has any."""
    changes = changes_section(release.manifest, is_planned=release.status == "planned")
    return [changes, checks_section(release.checks)] if release.checks else [changes]


def _run_summary(release: Release) -> Iterator[str]:
    """Yields a run's summary: its dataset's size, how far the release is proven, and its notes."""
    if dataset := release.manifest.dataset:
        yield f"Dataset: {dataset['sequences']:,} sequences, {dataset['tokens']:,} tokens."
    if proof := describe_proof(release.manifest):
        yield prose(proof)
    yield from map(prose, release.notes)


def _verdict_paragraph(release: Release) -> Iterator[str]:
    """Yields one paragraph for a run's report, on the release's state and how it scored.

    It yields nothing for a release that was not scored and whose state is "published".
    """
    state, manifest, evaluation = release.state, release.manifest, release.evaluation
    if state != "published" or evaluation:
        headline = strong(f"{facts.headline(state, manifest, evaluation)}.")
        sentences = [*map(prose, facts.verdict_sentences(state, manifest, evaluation))]
        yield sentence("{}" + " {}" * len(sentences), headline, *sentences)


def _location_sentence(release: Release) -> MarkedText:
    """Says where the release is and how large it is, or in a dry run where it would go."""
    path = code(release.path)
    if release.status == "planned":
        return sentence("Nothing was written or checked. The release would go to {}", path)
    megabytes = f"{manifest_size(release.manifest) / 1e6:,.1f}"
    return sentence("Release {} ({} MB) is at {}", code(release.id), megabytes, path)


def link_sentence(promotion: Promotion) -> MarkedText:
    """Says where `latest` points after a promotion, and whether it already pointed there."""
    when = "now" if promotion.moved else "already"
    return sentence("{} {} points at {}", code(promotion.link), when, code(promotion.path))


def promotion_as_text(promotion: Promotion) -> str:
    """Returns what `promote` and `rollback` print: skipped checks, and where `latest` points."""
    not_run = [check for check in promotion.checks if check.status != "passed"]
    return as_text([checks_section(not_run)] if not_run else [], _promotion_summary(promotion))


def promotion_as_markdown(promotion: Promotion, candidates: Sequence[Section]) -> str:
    """Returns a promotion's report as Markdown for Prefect, with all the checks that it made.

    `candidates` are sections that list the releases which a person could promote.
    """
    return as_markdown_page(
        f"{'Promoted' if promotion.moved else 'Nothing changed'}: {promotion.manifest.name}",
        _promotion_summary(promotion),
        [*candidates, checks_section(promotion.checks)],
    )


def _promotion_summary(promotion: Promotion) -> Iterator[str]:
    """Yields the sentences that sum up a promotion: which release, and where `latest` points.

    They also give the gate's verdict if the release scored worse, where `latest` pointed before if
    it moved, and the promotion's notes.
    """
    manifest = promotion.manifest
    yield sentence("Release {} was made from {}", code(manifest.id), code(manifest.origin.location))
    if promotion.evaluation and promotion.evaluation.is_worse:
        yield prose(promotion.evaluation.sentences()[0])
    yield link_sentence(promotion)
    if promotion.moved and promotion.previous:
        yield sentence("It pointed at {}", code(promotion.previous))
    yield from map(prose, promotion.notes)


def failure_as_markdown(error: Error, subject: str, further: Iterable[str]) -> str:
    """Reports an error for Prefect: its first line in bold, and its indented lines as a list.

    Args:
        subject: What failed or was held, for the title.
        further: Blocks of Markdown to go after the error.
    """
    first, *rest = str(error).splitlines() or [""]
    details = (
        f"- {markdown.prose(line)}" if line.startswith(" ") else f"\n{markdown.prose(line)}"
        for line in rest
    )
    return markdown.document(
        f"# {'Held' if isinstance(error, Held) else 'Failed'}: {markdown.text(subject)}",
        f"**{markdown.prose(first).strip()}**",
        "\n".join(details),
        *further,
    )
