"""`show --html`, in a real browser."""

import json
import shutil
from pathlib import Path

import pytest
from gating import BEST, EARLY, OVERFITTED

pytestmark = pytest.mark.slow

LAPTOP, PHONE = 1280, 360
MARKUP = "<img src=x onerror=alert(1)><b id=planted>&amp;"
# Text that leaves the window, or the box that it stands in.
OVERFLOWING = """() => [...document.querySelectorAll('h1, h2, h3, p, dt, dd, li, figcaption, text')]
    .filter(each => {
        const box = each.getBoundingClientRect();
        const spills = each instanceof HTMLElement && each.scrollWidth > each.clientWidth + 1;
        return box.width && (box.left < 0 || box.right > innerWidth + 1 || spills);
    }).map(each => each.textContent.trim())"""


def opened(page, project, release, width=LAPTOP):
    """Returns what the page asked for, beside itself."""
    file = project.folder / "report.html"
    assert project.cli("show", release, "--html", file).exit_code == 0
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size({"width": width, "height": 900})
    page.goto(file.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    return [url for url in requests if url != file.as_uri()]


def test_a_held_release_tells_its_whole_story_at_both_widths(project, page):
    checked = {"verify": {}, "evaluate": {"dataset": "heldout.jsonl", "prompts": ["say cat"]}}
    project.run(BEST, **checked)
    held = project.run(OVERFITTED, **checked)
    losses = project.training.eval_losses
    for width in (LAPTOP, PHONE):
        assert opened(page, project, held.path, width) == []
        assert page.inner_text("h1").startswith("Held")
        scores = page.locator("#scores .figures dd").all_inner_texts()
        assert [*map(float, scores)] == pytest.approx([losses[OVERFITTED], losses[BEST]], abs=1e-3)
        assert "behaviour end to end" in page.inner_text("#proof")
        assert f"This release: step {OVERFITTED}" in page.text_content("#training .chosen")
        assert page.locator("#answers dd").count() == 2
        assert f"checkpoint-{BEST}" in page.inner_text("#layers .about")
        assert page.locator("#layers .moved").count() > 10
        assert page.evaluate(OVERFLOWING) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_markup_in_names_and_answers_is_shown_as_text(project, page):
    checkpoint = shutil.copytree(project.training.checkpoint(EARLY), project.folder / MARKUP)
    data = Path(shutil.copy(project.folder / "heldout.jsonl", project.folder / f"{MARKUP}.jsonl"))
    evaluate = {"dataset": data.name, "prompts": [MARKUP]}
    release = project.run(EARLY, checkpoint=str(checkpoint), evaluate=evaluate)
    # No tiny model answers in markup, so its recorded answer is replaced.
    record = release.path.parent / ".scores" / release.id / "verdict.json"
    verdict = json.loads(record.read_text())
    del verdict["checksum"]
    verdict["samples"][0]["answer"] = f"</dd><script>document.title='ran'</script>{MARKUP}"
    record.write_text(json.dumps(verdict))

    assert opened(page, project, release.path, PHONE) == []
    assert page.locator("img, script, #planted").count() == 0
    for place in (".facts", "#scores .about", "#answers h3", "#answers dd", "#lineage"):
        assert MARKUP in page.locator(place).first.inner_text()
    assert page.evaluate(OVERFLOWING) == []


def test_a_release_of_format_1_has_a_page(project, page):
    old = shutil.copytree(Path(__file__).parents[1] / "release/format-1", project.folder / "old")
    assert opened(page, project, old, PHONE) == []
    assert "file digests" in page.inner_text("#proof")
    assert page.evaluate(OVERFLOWING) == []
