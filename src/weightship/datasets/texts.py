"""Describes a record that is no chat, such as a labelled text or a query with its documents."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Texts:
    """What a tokenizer reads of an example that is no chat. It takes no chat template.

    Attributes:
        parts: The texts that are read together: one text, a pair, or a query.
        documents: A query's right and wrong documents, each of which is read with the query alone.
    """

    parts: tuple[str, ...] = ()
    documents: tuple[str, ...] = ()


@dataclass(frozen=True)
class TextRecord:
    """A record that is no chat, and whose tokens can be counted.

    Attributes:
        number: The record's number in its file, from 1.
        uncounted: The names of the fields that hold text which is not counted.
    """

    number: int
    content: Texts
    uncounted: set[str]

    @property
    def texts(self) -> list[str]:
        """All that is counted: the parts, and then the documents."""
        return [*self.content.parts, *self.content.documents]
