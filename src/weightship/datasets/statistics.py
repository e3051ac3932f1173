"""Sums up a dataset's lengths into the figures of `weightship stats`.

Memory does not grow with the dataset, because lengths are kept as a `Counter` of how often each one
occurs.
"""

import bisect
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

from weightship.datasets.conversations import BadRecord
from weightship.datasets.counting import TokenCounter
from weightship.datasets.lengths import DatasetRecord, Lengths, measure_records
from weightship.errors import InputError, listed
from weightship.progress import Ticker
from weightship.storage.files import File

MAX_BINS = 12
PERCENTILES = (50, 90, 95, 99)
MAX_LISTED_RECORDS = 100
MAX_LISTED_FIELDS = 100
_KINDS = "sequence prompt response templated chosen rejected query document".split()

# The columns of the row for each record, with their Arrow types.
COLUMNS = {
    "record": "int64",
    "turns": "int64",
    "tokens": "int64",
    "prompt_tokens": "int64",
    "response_tokens": "int64",
    "chosen_tokens": "int64",
    "rejected_tokens": "int64",
    "templated_tokens": "int64",
    "bad": "string",
    "oddities": "list<string>",
}

log = logging.getLogger(__name__)


def measure(
    file: File,
    records: Iterable[DatasetRecord],
    tokenizer: Any,
    *,
    max_length: int | None = None,
    chat_template: bool = True,
    added_tokens: Collection[str] = (),
    add_row: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """Counts the tokens in a whole dataset, and returns its statistics as a dict fit for JSON.

    They include totals, percentiles and histograms of the lengths. For each way in which records
    are unusable or suspect, they give a count and the first 100 record numbers.

    Args:
        records: All the records of `file`.
        max_length: The length at which training truncates, to report how much would be cut off.
        chat_template: Whether to measure under the tokenizer's chat template too, if it has one.
        added_tokens: Tokens whose uses in the records' text are counted.
        add_row: Is called for each record, with a dict of its figures, such as its token counts, or
            of why it is unusable.

    Raises:
        InputError: The file is damaged, or has no tokens in any record.
    """
    counter, tally = TokenCounter(tokenizer), _Tally()
    templating = tokenizer if chat_template and tokenizer.chat_template else None
    ticker = Ticker()
    for record in measure_records(records, counter, templating, with_uses=bool(added_tokens)):
        tally.add(record)
        if add_row:
            add_row(_table_row(record))
        if ticker.is_due():
            log.info("Measured up to record %s", f"{record.number:,}")
    file.check_unchanged()
    figures = tally.figures(max_length)
    if not figures["tokens"]:
        raise _no_tokens_error(file, figures)
    vocabulary = tokenizer.get_vocab() if added_tokens else {}
    uses = {token: counter.uses[vocabulary.get(token, -1)] for token in added_tokens}
    return {"dataset": file.label, **figures, "added_tokens": uses}


def _no_tokens_error(file: File, figures: dict[str, Any]) -> InputError:
    """Returns the error for a dataset with no tokens at all.

    As likely causes, it lists the kinds of unusable and suspect records, and the uncounted fields,
    from `figures`, the dataset's statistics.
    """
    findings = (*figures["bad_records"], *figures["oddities"])
    seen = [f"{found['kind']}: {found['example']}".rstrip(": ") for found in findings]
    seen += [f"text in a field that is not counted: {name}" for name in figures["uncounted_fields"]]
    return InputError(
        f"{file.label} has no tokens in any of its {figures['sequences']:,} usable records."
        f"{listed(seen)}\nA turn's text belongs in `content` or `value`, as a string or as parts "
        'such as {"type": "text", "text": "..."}.'
    )


class _Tally:
    """The running totals of a dataset: its lengths, bad records, oddities and uncounted fields."""

    def __init__(self) -> None:
        # How often each length occurs: exact percentiles, with no list of all lengths.
        self._lengths: dict[str, Counter[int]] = {kind: Counter() for kind in _KINDS}
        self._tokens = self._turns = 0
        self._uncounted: Counter[str] = Counter()
        self._bad: dict[str, dict[str, Any]] = {}
        self._odd: dict[str, dict[str, Any]] = {}

    def add(self, record: Lengths | BadRecord) -> None:
        """Adds one record's lengths and warnings to the totals, or counts it as unusable.

        Of the fields whose text is not counted, only the first `MAX_LISTED_FIELDS` names are
        tracked.
        """
        if isinstance(record, BadRecord):
            _add_finding(self._bad, record.kind, record.detail, record.number)
            return
        self._tokens += record.tokens
        self._turns += record.turns
        self._lengths["sequence"][record.length] += 1
        self._lengths["prompt"].update(record.prompts)
        self._lengths["response"].update(record.responses)
        if record.documents:
            self._lengths["query"].update(record.queries)
            self._lengths["document"].update(record.documents)
        if record.templated is not None:
            self._lengths["templated"][record.templated] += 1
        for kind, size in zip(("chosen", "rejected"), record.answers or (), strict=False):
            self._lengths[kind][size] += 1
        for name in sorted(record.uncounted):
            if name in self._uncounted or len(self._uncounted) < MAX_LISTED_FIELDS:
                self._uncounted[name] += 1
        for kind, detail in record.oddities.items():
            _add_finding(self._odd, kind, detail, record.number)

    def figures(self, max_length: int | None) -> dict[str, Any]:
        """Returns the statistics of the records added so far, as a dict fit for JSON.

        They include totals, histograms, percentiles, the problems found, and how much truncating at
        `max_length` would cut off. At least one record must have been usable.
        """
        sequences, prompts, responses, templated, chosen, *_ = self._lengths.values()
        edges = _bin_edges(sequences + templated)
        return {
            "sequences": sequences.total(),
            "pairs": chosen.total(),
            "tokens": self._tokens,
            "avg_turns": self._turns / sequences.total(),
            "avg_prompt_tokens": _mean(prompts),
            "avg_response_tokens": _mean(responses),
            "histogram": _histogram(sequences, edges),
            "templated_histogram": _histogram(templated, edges) if templated else None,
            "lengths": {kind: _summarise(found) for kind, found in self._lengths.items() if found},
            "max_length": max_length,
            "cut_off": {
                kind: _cut_off(self._lengths[kind], max_length)
                for kind in ("sequence", "templated")
                if max_length and self._lengths[kind]
            },
            "bad_records": list(self._bad.values()),
            "oddities": list(self._odd.values()),
            "uncounted_fields": {_printable(name): n for name, n in self._uncounted.items()},
        }


def _add_finding(findings: dict[str, dict[str, Any]], kind: str, detail: str, number: int) -> None:
    """Counts in `findings` that record `number` has a problem of this `kind`.

    Each kind keeps the first `detail` as its example, and the numbers of its first
    `MAX_LISTED_RECORDS` records.
    """
    if kind not in findings:
        findings[kind] = {"kind": kind, "count": 0, "records": [], "example": _printable(detail)}
    findings[kind]["count"] += 1
    if findings[kind]["count"] <= MAX_LISTED_RECORDS:
        findings[kind]["records"].append(number)


def _printable(text: str) -> str:
    """Returns the text with its lone surrogates escaped, so that it can be written as UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _table_row(record: Lengths | BadRecord) -> dict[str, Any]:
    """Returns one dataset record's row for the table of per-record statistics.

    It has the record's number, its count of assistant turns, its token counts, and its oddities
    (warnings such as "empty turn"). An unusable record has only its number and its kind of fault.
    """
    if isinstance(record, BadRecord):
        return {"record": record.number, "bad": record.kind}
    chosen, rejected = record.answers or (None, None)
    return {
        "record": record.number,
        "turns": record.turns,
        "tokens": record.tokens,
        "prompt_tokens": sum(record.prompts),
        "response_tokens": sum(record.responses),
        "chosen_tokens": chosen,
        "rejected_tokens": rejected,
        "templated_tokens": record.templated,
        "oddities": list(record.oddities),
    }


def _total_tokens(lengths: Counter[int]) -> int:
    """Returns the sum of each length times its count, given a count for each length in tokens."""
    return sum(length * count for length, count in lengths.items())


def _mean(lengths: Counter[int]) -> float:
    """Returns the mean length, given how often each length occurs, or 0 if there are none."""
    return _total_tokens(lengths) / max(lengths.total(), 1)


def _summarise(lengths: Counter[int]) -> dict[str, Any]:
    """Returns the count, sum, mean, extremes and percentiles of some lengths in tokens.

    `lengths` says how often each occurs, and must not be empty. Percentiles are by nearest rank.
    """
    ordered = sorted(lengths)
    ranks = list(itertools.accumulate(lengths[length] for length in ordered))
    return {
        "count": ranks[-1],
        "tokens": _total_tokens(lengths),
        "mean": _mean(lengths),
        "min": ordered[0],
        **{f"p{p}": ordered[bisect.bisect_left(ranks, ranks[-1] * p / 100)] for p in PERCENTILES},
        "max": ordered[-1],
    }


def _bin_edges(lengths: Counter[int]) -> range:
    """Returns the edges of at most `MAX_BINS` equal bins, for a histogram of `lengths`.

    Their width is 1, 2 or 5 times a power of ten. They end just past the 99th percentile, so that
    one huge record does not squeeze the bars.
    """
    spread = _summarise(lengths)
    for step in (unit * 10**power for power in itertools.count() for unit in (1, 2, 5)):
        edges = range(spread["min"] // step * step, (spread["p99"] // step + 1) * step + 1, step)
        if len(edges) <= MAX_BINS + 1:
            break
    return edges


def _histogram(lengths: Counter[int], edges: range) -> list[dict[str, int | None]]:
    """Counts `lengths` into the bins between `edges`, and one more bin for all that is longer.

    Each bin is a dict of `from`, `to` and `count`; the last has a `to` of None. As in NumPy, a bin
    holds its lower edge, and the last closed bin its upper edge too.
    """
    counts = [0] * len(edges)
    for length, count in lengths.items():
        counts[bisect.bisect_right(edges, length) - 1 - (length == edges[-1])] += count
    bins = zip(edges, (*edges[1:], None), counts, strict=True)
    return [{"from": low, "to": high, "count": count} for low, high, count in bins]


def _cut_off(lengths: Counter[int], max_length: int) -> dict[str, float]:
    """Returns how many sequences and tokens truncating at `max_length` would cut, and their shares.

    Args:
        lengths: How many sequences there are of each length.
    """
    lost = Counter({n - max_length: count for n, count in lengths.items() if n > max_length})
    return {
        "sequences": lost.total(),
        "share_of_sequences": lost.total() / lengths.total(),
        "tokens": _total_tokens(lost),
        "share_of_tokens": _total_tokens(lost) / max(_total_tokens(lengths), 1),
    }
