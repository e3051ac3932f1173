"""Markdown for reports, in which text appears as it was typed.

Prefect's UI drops what looks like an HTML tag, such as `<laugh>`. So every value goes through
`text`, `code` or `prose`; the functions that lay things out take Markdown.
"""

import re
from collections.abc import Iterable, Iterator, Sequence


def text(value: object) -> str:
    """Escapes a value as plain text on one line, so that nothing in it is read as markup."""
    escaped = re.sub(r"[\\`*_\[\]<>&~#$]", r"\\\g<0>", " ".join(str(value).splitlines()))
    # At the start of a line, these would open a list or draw a rule.
    return re.sub(r"^(\d+(?=[.)])|(?=[-+]))(.)(?=[-\s]|$)", r"\1\\\2", escaped.strip())


def code(value: object) -> str:
    """Formats a token, name or path as inline code, with control characters spelt out."""
    content = re.sub(r"[\x00-\x1f\x7f]", lambda match: repr(match[0])[1:-1], str(value))
    if not content:
        return ""
    fence = _fence(content, at_least=1)
    # A Markdown renderer strips one space from each side.
    padding = " " if content.strip() and {content[0], content[-1]} & {"`", " "} else ""
    return f"{fence}{padding}{content}{padding}{fence}"


def prose(sentence: str) -> str:
    """Converts a sentence to Markdown, keeping its `code spans` and escaping all other text."""
    return "".join(
        code(part) if is_code else part.replace(part.strip(), text(part), 1)
        for part, is_code in split_code_spans(sentence)
    )


def split_code_spans(sentence: str) -> Iterator[tuple[str, bool]]:
    """Splits a sentence at its code spans, and yields each part and whether that part is code.

    The backticks are removed. A name that itself holds a backtick is expected in a longer fence, as
    `code` writes it.
    """
    parts = re.split(r"(?<!`)(`+)(?!`)(.+?)(?<!`)\1(?!`)", sentence)
    for index, part in enumerate(parts):
        is_padded = index % 3 == 2 and part.strip() and part[0] == part[-1] == " "
        if index % 3 != 1:
            yield part[1:-1] if is_padded else part, index % 3 == 2


def code_block(content: str, language: str = "") -> str:
    """Formats text as a fenced code block, whose fence no backticks in the text can close."""
    fence = _fence(content, at_least=3)
    return f"{fence}{language}\n{content.rstrip()}\n{fence}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Lays out a table from cells that are Markdown already, escaping only their `|`."""
    lines = (headings, ["---"] * len(headings), *rows)
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def bullets(items: Iterable[str]) -> str:
    """Lays out a bulleted list from items that are Markdown already."""
    return "\n".join(f"- {item}" for item in items)


def section(title: str, *blocks: str) -> str:
    """Puts a heading above blocks of Markdown. Returns "" if all the blocks are empty."""
    return document(f"## {title}", *blocks) if any(blocks) else ""


def document(*blocks: str) -> str:
    """Joins blocks of Markdown with blank lines, leaving out the empty ones."""
    return "\n\n".join(filter(None, blocks))


def _fence(content: str, at_least: int) -> str:
    """Returns a run of `at_least` backticks or more, longer than any run in the content."""
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", content))])
