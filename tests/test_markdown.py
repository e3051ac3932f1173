"""Rendered by a CommonMark reader, text comes out as it went in."""

import html
import random
import re

import pytest
from markdown_it import MarkdownIt

from weightship import markdown

READER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PIECES = [*"`*_[]()<>|\\&#~!-+.1 é", "<laugh>", "<|end|>", "&amp;", "``", "<b>", "word"]


def shown(source):
    return html.unescape(re.sub(r"<[^>]*>", "", READER.render(source)))


def samples():
    rng = random.Random(0)
    drawn = ("".join(rng.choices(PIECES, k=rng.randint(1, 6))).strip() for _ in range(400))
    return [*filter(None, drawn), "1.", "-", "---", "1) a"]


@pytest.mark.parametrize("escape", [markdown.text, markdown.code])
def test_values_survive_in_lists_and_tables(escape):
    for value in samples():
        assert shown(markdown.bullets([escape(value)])).strip() == value
        table = markdown.table(["a", "b"], [[escape(value), "end"]])
        assert [line for line in shown(table).splitlines() if line] == ["a", "b", value, "end"]


def test_prose_keeps_marked_and_bare_tokens():
    rendered = READER.render(markdown.prose("Added `<laugh>` and <sigh> to a_b_c."))
    assert rendered == "<p>Added <code>&lt;laugh&gt;</code> and &lt;sigh&gt; to a_b_c.</p>\n"


def test_a_code_block_cannot_be_closed_from_inside():
    assert shown(markdown.code_block("```\n<b>")).strip() == "```\n<b>"
