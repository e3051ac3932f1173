"""Lays out a dataset's statistics as the sections of a report."""

from collections.abc import Iterator
from typing import Any

from weightship.datasets.quoting import quote_or_withhold
from weightship.reports.sections import Section, format_number

_BAR_WIDTH = 40
_RECORDS_SHOWN = 8
_TOKENS_SHOWN = 50


def dataset_sections(figures: dict[str, Any]) -> Iterator[Section]:
    """Yields the sections on a dataset: totals, lengths, a histogram, added tokens and problems.

    `figures` is what `stats --json` prints, or the copy of it in a release's manifest. Only the 50
    rarest added tokens are listed.
    """
    lengths = figures["lengths"]
    lines = [f"sequences: {figures['sequences']:,}", f"tokens: {figures['tokens']:,}"]
    if "prompt" in lengths or "response" in lengths:
        lines += [
            f"average turns: {figures['avg_turns']:.2f}",
            f"average prompt length: {figures['avg_prompt_tokens']:.2f}",
            f"average response length: {figures['avg_response_tokens']:.2f}",
        ]
    if queries := lengths.get("query"):
        lines.append(f"queries: {queries['count']:,}, each counted with its longest document")
    # An older release's record has neither this key nor `uncounted_fields`.
    if pairs := figures.get("pairs"):
        lines.append(f"preference pairs: {pairs:,}, each as long as its longer sequence")
    for kind, cut in figures["cut_off"].items():
        lines.append(
            f"cut off at {figures['max_length']:,}"
            f"{' under the chat template' if kind == 'templated' else ''}: "
            f"{cut['sequences']:,} sequences ({cut['share_of_sequences']:.2%}), "
            f"{cut['tokens']:,} tokens ({cut['share_of_tokens']:.2%})"
        )
    yield Section(f"Dataset {figures['dataset']}", lines)
    yield Section(
        "Lengths in tokens",
        columns=("of each", *lengths["sequence"]),
        rows=[(kind, *map(_format_length, spread.values())) for kind, spread in lengths.items()],
    )
    yield _histogram_section(figures)
    if uses := figures["added_tokens"]:
        rarest = sorted(uses, key=uses.get)[:_TOKENS_SHOWN]
        unused = sum(count == 0 for count in uses.values())
        yield Section(
            "Added tokens, rarest first",
            [f"{unused:,} of {len(uses):,} never occur"],
            ("token", "uses"),
            [(token, format_number(uses[token])) for token in rarest],
        )
    if fields := figures.get("uncounted_fields"):
        # Quoted here too, since the records of releases by 0.2.0 hold text.
        counts = [(quote_or_withhold(name), format_number(count)) for name, count in fields.items()]
        yield Section("Text that is not counted", columns=("field", "records"), rows=counts)
    for title, key in (("Bad records, left out", "bad_records"), ("Oddities, counted", "oddities")):
        if figures[key]:
            rows = [
                (
                    f["kind"],
                    format_number(f["count"]),
                    _record_numbers(f),
                    quote_or_withhold(f["example"]),
                )
                for f in figures[key]
            ]
            yield Section(title, columns=("what", "count", "records", "first example"), rows=rows)


def bin_label(length_bin: dict[str, Any]) -> str:
    """Labels a histogram's bin of lengths as "FROM - TO", or as "over FROM" if it has no end."""
    return (
        f"over {length_bin['from']}"
        if length_bin["to"] is None
        else f"{length_bin['from']} - {length_bin['to']}"
    )


def _format_length(value: float) -> str:
    """Writes a length in tokens with commas, and with two decimals unless it is an int."""
    return format_number(value) if isinstance(value, int) else f"{value:,.2f}"


def _histogram_section(figures: dict[str, Any]) -> Section:
    """Returns a report section that counts a dataset's sequences by length, with bars of `#`."""
    shown = {"sequences": figures["histogram"], "templated": figures["templated_histogram"]}
    series = {name: bins for name, bins in shown.items() if bins}
    tallest = max(one["count"] for one in figures["histogram"])
    rows = [
        (
            bin_label(plain),
            *(format_number(one["count"]) for one in (plain, *others)),
            "#" * -(-plain["count"] * _BAR_WIDTH // tallest),
        )
        for plain, *others in zip(*series.values(), strict=True)
    ]
    return Section("Histogram", columns=("tokens", *series, ""), rows=rows)


def _record_numbers(finding: dict[str, Any]) -> str:
    """Lists the numbers of up to eight records with the problem `finding`, such as "3, 17, ..."."""
    shown = finding["records"][:_RECORDS_SHOWN]
    return ", ".join(map(str, shown)) + (", ..." if finding["count"] > len(shown) else "")
