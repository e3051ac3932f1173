"""A run's report has the same content in a terminal and in Prefect, and users' text stays text."""

import html
import re

import pytest
from markdown_it import MarkdownIt

from weightship.checkpoints.training.origin import Origin
from weightship.release.manifest import InputRecord, Manifest, Release, not_run, passed
from weightship.release.promotion.promote import Promotion
from weightship.reports.runs import (
    promotion_as_markdown,
    promotion_as_text,
    run_as_markdown,
    run_as_text,
)

OWN_TAGS = {*"h1 h2 p ul li code strong table thead tbody tr th td".split()}
TYPED = ["<img src=x>", "*a* _b_ [c](d)", "a | b", "{0} {x}", "# 1. &amp;", "a\x1b[2Jb"]


def rendered(markdown):
    """Returns the text that a browser shows. No tag may come from the text itself."""
    page = MarkdownIt().enable("table").render(markdown)
    assert set(re.findall(r"<(\w+)", page)) <= OWN_TAGS
    return html.unescape(re.sub(r"<[^>]+>", "", page))


def manifest_with(typed):
    return Manifest(
        name=f"name {typed}",
        origin=Origin(location=f"origin {typed}", name="checkpoint-1"),
        recipe={},
        inputs=(InputRecord(role="base", location=f"base {typed}", digest="0123"),),
        changes=(f"change `{typed}`",),
        checks=(passed("whole", "yes"), not_run(f"check {typed}", f"detail `{typed}`")),
    )


def assert_shows(typed, labels, *reports):
    spelt_out = typed.replace("\x1b", "\\x1b")
    for report in reports:
        assert "\x1b" not in report
        assert [
            each for each in labels if f"{each} {spelt_out}" not in report.replace("`", "")
        ] == []


@pytest.mark.parametrize("typed", TYPED)
def test_both_forms_of_a_run_show_text_as_it_was_typed(typed):
    manifest, notes = manifest_with(typed), (f"note `{typed}`",)
    release = Release(status="published", path=f"path {typed}", manifest=manifest, notes=notes)
    text, page = run_as_text(release), rendered(run_as_markdown(release))
    assert_shows(typed, ("name", "path", "change", "check", "detail", "note"), text, page)
    assert_shows(typed, ("base",), page)
    assert text.splitlines()[-1].startswith("Published: path ")


@pytest.mark.parametrize("typed", TYPED)
def test_both_forms_of_a_promotion_show_text_as_it_was_typed(typed):
    manifest, labels = manifest_with(typed), ("path", "link", "previous")
    path, link, previous = (f"{label} {typed}" for label in labels)
    promotion = Promotion(
        path, manifest, manifest.checks, link, previous, True, None, (f"note `{typed}`",)
    )
    text, page = promotion_as_text(promotion), rendered(promotion_as_markdown(promotion, []))
    assert_shows(typed, (*labels, "origin", "check", "detail", "note"), text, page)
    assert "whole" in page and "whole" not in text
