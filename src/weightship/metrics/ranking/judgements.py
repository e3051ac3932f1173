"""Reads which documents answer a query, from the layouts of sentence-transformers' datasets."""

from dataclasses import dataclass, field
from typing import Any

from weightship.datasets.texts import Texts
from weightship.metrics.cells import first_value, is_text, unpack_list
from weightship.metrics.labels import normalise_label
from weightship.metrics.metric import Examples, RecordFormat, UnfitError, first_text

MAX_DOCUMENTS = 200_000

_QUERIES = ("anchor", "query", "question")
_POSITIVES = ("positive", "positives", "pos")
# A document under one of these names is right, unless the record's label says otherwise.
_DOCUMENTS = ("document", "documents", "docs", "passage", "answer")
_NEGATIVES = ("negative", "negatives", "neg")
_NUMBERED_NEGATIVES = tuple(f"negative_{number}" for number in range(257))
_RELEVANCE = ("label", "labels", "score", "scores")
_IS_RELEVANT: dict[Any, bool] = {1: True, "true": True, 0: False, "false": False}


@dataclass(frozen=True)
class Judgement:
    """A held-out example: a query, with documents that answer it and documents that do not."""

    query: str
    positives: tuple[str, ...]
    negatives: tuple[str, ...]


@dataclass(frozen=True)
class Query:
    """All that the records say of one query. Documents are given by their places in the corpus."""

    text: str
    positives: set[int] = field(default_factory=set)
    negatives: set[int] = field(default_factory=set)


def _read_example(record: Any) -> Judgement | None:
    """Returns a record's query and documents, or None if it lacks either.

    A label of 0 marks a wrong document. A record that grades its documents in another way is
    unusable, since no grade is known to mean that a document is right.
    """
    query = first_text(record, _QUERIES) if isinstance(record, dict) else None
    if not (query and query.strip()):
        return None
    documents = _texts(first_value(record, (*_POSITIVES, *_DOCUMENTS)))
    cells = (first_value(record, _NEGATIVES), *filter(None, map(record.get, _NUMBERED_NEGATIVES)))
    groups = [_texts(cell) for cell in cells if cell is not None]
    if not documents or None in groups:
        return None
    negatives = [text for group in groups for text in group or () if text.strip()]
    is_right = [True] * len(documents)
    # Beside negatives, a label is a teacher's margin or score.
    if not negatives and record.keys() & _RELEVANCE:
        grades = unpack_list(first_value(record, _RELEVANCE))
        grades = grades if isinstance(grades, list) else [grades]
        keys = [normalise_label(str(grade)) for grade in grades]
        if len(keys) == len(documents) and set(keys) <= _IS_RELEVANT.keys():
            is_right = [_IS_RELEVANT[key] for key in keys]
        elif first_value(record, _POSITIVES) is None:
            return None
    judged = [(text, ok) for text, ok in zip(documents, is_right, strict=True) if text.strip()]
    negatives += [text for text, ok in judged if not ok]
    positives = tuple(text for text, ok in judged if ok)
    return Judgement(query, positives, tuple(negatives)) if judged else None


def _texts(cell: Any) -> list[str] | None:
    """Returns the one text or the list of texts in a cell, or None if it holds anything else."""
    value = unpack_list(cell)
    texts = value if isinstance(value, list) else [value]
    return texts if all(map(is_text, texts)) else None


def gather(examples: Examples[Judgement]) -> tuple[list[Query], list[str]]:
    """Returns the distinct queries that have a right document, and the corpus of all documents.

    Records with the same query are joined, and equal documents are one. A document that is given as
    both right and wrong for a query is right.

    Raises:
        UnfitError: No query has both a right document and another one to rank, or there are more
            than `MAX_DOCUMENTS` documents.
    """
    queries: dict[str, Query] = {}
    places: dict[str, int] = {}
    for example in examples:
        query = queries.setdefault(example.query, Query(example.query))
        query.positives.update(places.setdefault(text, len(places)) for text in example.positives)
        query.negatives.update(places.setdefault(text, len(places)) for text in example.negatives)
        if len(places) > MAX_DOCUMENTS:
            raise UnfitError(
                f"{examples.file.label} has more than {MAX_DOCUMENTS:,} documents.\nTake a sample."
            )
    answered = [
        Query(query.text, query.positives, query.negatives - query.positives)
        for query in queries.values()
        if query.positives
    ]
    if all(len(query.positives) == len(places) for query in answered):
        raise UnfitError(
            f"No query of {examples.file.label} has both a right and a wrong document to rank.\n"
            "Add records with other queries, or a `negative`."
        )
    return answered, list(places)


RECORDS = RecordFormat(
    description="a `query` and a `document` that answers it, with no `label` but 1 or 0",
    columns=(_QUERIES, (*_POSITIVES, *_DOCUMENTS), _NEGATIVES, *_NUMBERED_NEGATIVES, _RELEVANCE),
    read=_read_example,
    texts=lambda example: Texts((example.query,), (*example.positives, *example.negatives)),
)
