"""A real Chromium."""

import shutil

import pytest

# Pairs of texts that are drawn over each other.
OVERLAPS = """() => {
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), drawn = [];
    while (walker.nextNode()) {
        const node = walker.currentNode, range = document.createRange();
        if (!node.data.trim() || !node.parentElement.checkVisibility()) continue;
        if (node.parentElement.closest('.sr-only')) continue;
        range.selectNodeContents(node);
        for (const box of range.getClientRects()) drawn.push([node, box]);
    }
    const shared = (a, b, from, to) => Math.min(a[to], b[to]) - Math.max(a[from], b[from]);
    return drawn.flatMap(([one, a], place) => drawn.slice(place + 1)
        .filter(([other, b]) => one !== other
            && shared(a, b, 'left', 'right') > 2 && shared(a, b, 'top', 'bottom') > 6)
        .map(([other]) => [one.data, other.data]));
}"""


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or pytest.skip("missing program: chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(180_000)
        yield page
        browser.close()
