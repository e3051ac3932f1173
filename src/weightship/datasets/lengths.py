"""From conversations to their lengths in tokens, a batch at a time."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from weightship.datasets.conversations import PROMPTS, RESPONSE, BadRecord, Conversation
from weightship.datasets.counting import TokenCounter
from weightship.errors import first_line

BATCH_CHARACTERS = 1 << 19
BATCH_RECORDS = 2000


@dataclass(frozen=True)
class Lengths:
    """One conversation in tokens.

    Attributes:
        tokens: All its turns, those of the system and of unknown roles included.
        templated: Its length under the chat template, if that was applied and took it.
    """

    number: int
    tokens: int
    prompts: list[int]
    responses: list[int]
    templated: int | None
    oddities: dict[str, str]


def measure_records(
    records: Iterable[Conversation | BadRecord],
    counter: TokenCounter,
    templating: Any | None,
    *,
    with_uses: bool,
) -> Iterator[Lengths | BadRecord]:
    """`templating` is the tokenizer whose chat template to apply, if any."""
    count = counter.count_with_uses if with_uses else counter.count
    for batch in _batches(records):
        usable = [record for record in batch if isinstance(record, Conversation)]
        counts = iter(count([text for record in usable for text in record.texts]))
        rendered = {record.number: _render(templating, record) for record in usable}
        templated = iter(counter.count([t for t, _ in rendered.values() if t is not None]))
        for record in batch:
            if isinstance(record, BadRecord):
                yield record
                continue
            sizes = list(itertools.islice(counts, len(record.texts)))
            turns = list(zip((message["role"] for message in record.messages), sizes, strict=True))
            text, oddities = rendered[record.number]
            yield Lengths(
                record.number,
                tokens=sum(sizes),
                prompts=[size for role, size in turns if role in PROMPTS],
                responses=[size for role, size in turns if role == RESPONSE],
                templated=None if text is None else next(templated),
                oddities=record.oddities | oddities,
            )


def _batches(
    records: Iterable[Conversation | BadRecord],
) -> Iterator[list[Conversation | BadRecord]]:
    batch, characters = [], 0
    for record in records:
        batch.append(record)
        if isinstance(record, Conversation):
            characters += sum(map(len, record.texts))
        if characters >= BATCH_CHARACTERS or len(batch) >= BATCH_RECORDS:
            yield batch
            batch, characters = [], 0
    yield batch


def _render(tokenizer: Any | None, record: Conversation) -> tuple[str | None, dict[str, str]]:
    """The templated text, which holds its own special tokens, and what was odd."""
    if tokenizer is None or not record.messages:
        return None, {}
    try:
        text = tokenizer.apply_chat_template(record.messages, tools=record.tools, tokenize=False)
        text.encode()
    # A template is a program, and can fail in any way.
    except Exception as error:
        return None, {"refused by the chat template": first_line(error)}
    place = 0
    for message in record.messages:
        place = text.find(message["content"].strip(), place)
        if place < 0:
            return text, {"text left out or changed by the chat template": message["role"]}
    return text, {}
