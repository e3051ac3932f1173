"""A report as sections of lines and tables, and how those render as text and as Markdown."""

import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from weightship import markdown

MAX_MARKDOWN_ROWS = 500  # Of one section; a page with more is slow to open.
# What fits beside the side panel of a window that is 1280 pixels wide.
_TABLE_LETTERS, _CELL_LETTERS, _PADDING = 76, 36, 3

Row = tuple[str, ...]
_INDEX = re.compile(r"(?<![^._])(\d{1,9})(?![^._])", re.ASCII)
_FIGURE = re.compile(r"-|-?[\d,.]+(e[-+]\d+|%| [kMGT]B| bytes)?")


class MarkedText(str):
    """Text that has markup in Markdown. As a string, it is what a terminal shows.

    Every other string in a section appears as it was typed, in both forms. Make one of these
    with `code`, `prose`, `strong`, `hyperlink` or `sentence`, which escape what they are given.
    """

    in_markdown: str

    def __new__(cls, plain: str, in_markdown: str) -> Self:
        marked = super().__new__(cls, plain)
        marked.in_markdown = in_markdown
        return marked


def code(value: object) -> MarkedText:
    """Returns `value` as text that is plain in a terminal, and inline code in Markdown."""
    return MarkedText(str(value), markdown.code(value))


def prose(text: str) -> MarkedText:
    """Returns `text` for a report, so that Markdown shows its backticked names as inline code.

    The rest is escaped. A terminal shows the text as it is.
    """
    return MarkedText(text, markdown.prose(text))


def strong(text: str) -> MarkedText:
    """Returns `text` in a form that is plain in a terminal, and bold in Markdown."""
    return MarkedText(text, f"**{_inline_markdown(text)}**")


def hyperlink(label: str, url: str) -> MarkedText:
    """Returns `label` in a form that is plain in a terminal, and a link to `url` in Markdown."""
    return MarkedText(label, f"[{_inline_markdown(label)}]({url})")


def sentence(template: str, *values: str) -> MarkedText:
    """Formats `template` with `values`, once for a terminal and once for Markdown.

    In Markdown, a `MarkedText` value keeps its markup, and any other is escaped. The template is
    not escaped, so it must be weightship's own text.
    """
    return MarkedText(template.format(*values), template.format(*map(_inline_markdown, values)))


@dataclass(frozen=True)
class Section:
    """A part of a report: under its title come its lines, and then its table."""

    title: str
    lines: Sequence[str] = ()
    columns: Row = ()
    rows: Sequence[Row] = ()


@dataclass(frozen=True)
class Report:
    """What a command found, in one form for programs and one for people.

    Attributes:
        data: What `--json` prints.
        sections: What people are shown.
        failure: A sentence on what makes the exit status 1, if anything does.
    """

    data: dict[str, Any]
    sections: tuple[Section, ...]
    failure: str | None = None

    def as_output(self, *, as_json: bool) -> str:
        """Returns what the command prints: the report's data as JSON, or its sections as text."""
        if not as_json:
            return as_text(self.sections)
        # A config may hold Infinity, which strict JSON has no number for.
        return json.dumps(json.loads(json.dumps(self.data), parse_constant=str), indent=2)


def as_text(sections: Iterable[Section], summary: Iterable[str] = ()) -> str:
    """Lays sections out for a terminal. The lines of `summary` come last, with no heading."""
    blocks = []
    for section in sections:
        body = [*map(_printable, section.lines), *_align_table(section.columns, section.rows)]
        blocks.append("\n".join([_printable(section.title), *(f"  {line}" for line in body)]))
    blocks.append("\n".join(map(_printable, summary)))
    return "\n\n".join(filter(None, blocks))


def as_markdown(sections: Iterable[Section]) -> str:
    """Lays sections out in Markdown, each under a heading of its own.

    A section shows at most `MAX_MARKDOWN_ROWS` lines, and as many rows.
    """
    return markdown.document(*map(_markdown_section, sections))


def as_markdown_page(title: str, summary: Iterable[str], sections: Iterable[Section]) -> str:
    """Lays a whole report out in Markdown. Each line of `summary` is a paragraph.

    A section shows at most `MAX_MARKDOWN_ROWS` lines, and as many rows.
    """
    return markdown.document(
        f"# {_inline_markdown(title)}", *map(_inline_markdown, summary), as_markdown(sections)
    )


def _markdown_section(section: Section) -> str:
    """Renders one section in Markdown: its title, its lines as bullets, and its table.

    Lines and rows beyond `MAX_MARKDOWN_ROWS` are replaced by "... and N more."
    """
    lines, rows = section.lines[:MAX_MARKDOWN_ROWS], section.rows[:MAX_MARKDOWN_ROWS]
    left_out = len(section.lines) - len(lines) + len(section.rows) - len(rows)
    return markdown.section(
        _inline_markdown(section.title),
        markdown.bullets(map(_inline_markdown, lines)),
        *_markdown_tables(section.columns, rows) if rows else (),
        f"... and {left_out:,} more." if left_out else "",
    )


def _inline_markdown(text: str) -> str:
    """Returns `text` as Markdown: a `MarkedText` with its own markup, and any other escaped."""
    return text.in_markdown if isinstance(text, MarkedText) else markdown.text(_printable(text))


def _markdown_tables(columns: Row, rows: Sequence[Row]) -> Iterable[str]:
    """Renders a section's rows as one Markdown table, or as several if one would be too wide.

    If the first row has a `MarkedText` cell, such as a link, there is always one table, whose cells
    keep their own markup.
    """
    if not any(isinstance(cell, MarkedText) for cell in rows[0]):
        return _narrow_tables(columns, rows)
    headings = [_inline_markdown(column.capitalize()) for column in columns]
    return [markdown.table(headings, ([*map(_inline_markdown, row)] for row in rows))]


def _narrow_tables(columns: Row, rows: Sequence[Row]) -> Iterator[str]:
    """Splits a table by columns into Markdown tables that fit the width of Prefect's page.

    Prefect does not scroll a table. Each part repeats the first column. If that is "name" and its
    cells share a dotted prefix, such as `model.`, the prefix is left out of them, and a sentence
    that gives it is yielded first.
    """
    prefix = os.path.commonprefix([row[0] for row in rows])  # noqa: RUF071
    prefix = prefix[: prefix.rfind(".") + 1] if rows[1:] and columns[0] == "name" else ""
    if prefix:
        yield f"Each name starts with {markdown.code(_printable(prefix))}."
    by_column = [*zip(*((row[0].removeprefix(prefix), *row[1:]) for row in rows), strict=True)]
    cells = [[_split_for_wrapping(_printable(cell)) for cell in column] for column in by_column]
    widths = [
        _PADDING + max(map(len, [*heading.split(), *itertools.chain(*column)]), default=0)
        for heading, column in zip(columns, cells, strict=True)
    ]
    groups = [[0]]
    for number in range(1, len(columns)):
        if groups[-1][1:] and sum(widths[n] for n in (*groups[-1], number)) > _TABLE_LETTERS:
            groups.append([0])
        groups[-1].append(number)
    for group in groups:
        body = zip(*([_markdown_cell(pieces) for pieces in cells[n]] for n in group), strict=True)
        yield markdown.table([markdown.text(columns[n]) for n in group], body)


def _split_for_wrapping(cell: str) -> list[str]:
    """Cuts a cell into pieces of at most 36 characters, after a dot, slash or space if possible."""
    return re.findall(rf".{{1,{_CELL_LETTERS}}}(?:$|(?<=[./ ]))|.{{{_CELL_LETTERS}}}", cell)


def _markdown_cell(pieces: list[str]) -> str:
    """Joins the `pieces` of a table's cell as inline code, with spaces at which a line can wrap.

    A cell that is a number is returned as plain text.
    """
    whole = "".join(pieces)
    return whole if _FIGURE.fullmatch(whole) else " ".join(map(markdown.code, pieces))


def _printable(text: str) -> str:
    """Spells out control characters, so that a file's text cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _align_table(columns: Row, rows: Sequence[Row]) -> list[str]:
    """Returns a table's lines for a terminal, with numbers to the right and text to the left."""
    if not rows:
        return []
    padded = []
    for heading, *cells in zip(columns, *rows, strict=True):
        cells = [_printable(cell) for cell in cells]
        pad = str.rjust if all(map(_FIGURE.fullmatch, cells)) else str.ljust
        width = max(map(len, [heading, *cells]))
        padded.append([pad(cell, width) for cell in [heading, *cells]])
    return ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]


def split_indices(name: str) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Splits a tensor's name into its text and its layer or expert numbers.

    "layers.3.bias" gives ("layers.", ".bias") and (3,).
    """
    pieces = _INDEX.split(name)
    return tuple(pieces[::2]), tuple(map(int, pieces[1::2]))


def fold_layers(rows: Iterable[Row]) -> list[tuple[str, list[Row]]]:
    """Groups the rows that differ only in the layer or expert numbers in their first cell.

    Returns each group's name, such as `layers.{0-31}.bias`, with its rows.
    """
    groups = defaultdict(list)
    for row in rows:
        groups[split_indices(row[0])[0], row[1:]].append(row)
    folded = []
    for (texts, _), group in groups.items():
        numbers = zip(*(split_indices(row[0])[1] for row in group), strict=True)
        spans = [*(_format_ranges(sorted(set(axis))) for axis in numbers), ""]
        name = "".join(text + span for text, span in zip(texts, spans, strict=True))
        folded.append((name if group[1:] else group[0][0], group))
    return folded


def _format_ranges(numbers: list[int]) -> str:
    """Writes sorted numbers as ranges in braces, such as {0-3,7}. A single number stands bare."""
    if len(numbers) == 1:
        return str(numbers[0])
    present = set(numbers)
    firsts = (number for number in numbers if number - 1 not in present)
    lasts = (number for number in numbers if number + 1 not in present)
    spans = (str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
    return "{" + ",".join(spans) + "}"


def format_number(value: float | None) -> str:
    """Writes an integer with commas, a float with four significant digits, and None as "-"."""
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
