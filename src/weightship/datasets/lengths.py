"""Measures a dataset's records in tokens, in batches that are counted on worker threads."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from weightship.chat_templates import ChatRejected, TemplateOverLimit, render_chat
from weightship.datasets.conversations import BadRecord, Conversation
from weightship.datasets.counting import TokenCounter
from weightship.datasets.messages import ASSISTANT, PROMPT_ROLES, Message
from weightship.datasets.quoting import quote_or_withhold
from weightship.datasets.texts import TextRecord
from weightship.errors import first_line

BATCH_CHARACTERS = 1 << 19
BATCH_RECORDS = 2000
_HUGE_CHARACTERS = 1 << 22
_WORKERS = 2

DatasetRecord = Conversation | TextRecord | BadRecord
# A conversation under the chat template: the text of each sequence, and the oddities of rendering.
Rendered = tuple[list[str], dict[str, str]]


@dataclass(frozen=True)
class Lengths:
    """The lengths of one record, in tokens.

    Attributes:
        number: The record's number in its file.
        tokens: The length of all its turns, those of the system and of unknown roles included.
        length: The same, less the shorter answer of a pair: a pair is as long as its longer
            sequence. A query counts with its longest document.
        turns: The number of the assistant's turns; in a pair, those of the chosen sequence.
        answers: The lengths of a pair's chosen and rejected answer, without their prompt.
        prompts: The length of each turn of the user or of a tool.
        responses: The length of each turn of the assistant.
        templated: The length under the chat template, or None if that was not applied or refused.
        oddities: The conversation's own, and those that the chat template showed.
        uncounted: The names of the fields that hold text which is not counted.
        queries: The length of the record's query, if it has documents.
        documents: The length of each of those.
    """

    number: int
    tokens: int
    length: int
    uncounted: set[str]
    turns: int = 0
    answers: tuple[int, int] | None = None
    prompts: list[int] = field(default_factory=list)
    responses: list[int] = field(default_factory=list)
    templated: int | None = None
    oddities: dict[str, str] = field(default_factory=dict)
    queries: list[int] = field(default_factory=list)
    documents: list[int] = field(default_factory=list)


def measure_records(
    records: Iterable[DatasetRecord],
    counter: TokenCounter,
    templating: Any | None,
    *,
    with_uses: bool,
) -> Iterator[Lengths | BadRecord]:
    """Yields the token counts of each usable record in `records`, in order.

    A `BadRecord` is yielded unchanged in its place.

    Args:
        templating: The tokenizer whose chat template to apply, or None to apply none.
        with_uses: Whether to count in `counter.uses` how often each token occurs, which is slower.
    """
    # Tokenizing releases the GIL, so other batches are read, rendered and cut into words meanwhile.
    with ThreadPoolExecutor(_WORKERS) as workers:
        pending: deque[Future[list[Lengths | BadRecord]]] = deque()
        for batch in _batches(records):
            usable = [record for record in batch if not isinstance(record, BadRecord)]
            rendered = {record.number: _render(templating, record) for record in usable}
            pending.append(workers.submit(_measure_batch, batch, rendered, counter, with_uses))
            # A huge record is held several times over, so no other is read beside it.
            is_huge = any(len(text) > _HUGE_CHARACTERS for each in usable for text in each.texts)
            while len(pending) > (0 if is_huge else _WORKERS):
                yield from pending.popleft().result()
        for measured in pending:
            yield from measured.result()


def _measure_batch(
    batch: list[DatasetRecord],
    rendered: dict[int, Rendered],
    counter: TokenCounter,
    with_uses: bool,
) -> list[Lengths | BadRecord]:
    """Returns `batch` with each usable record replaced by its token counts, and bad records kept.

    Args:
        rendered: By record number, a conversation's texts under the chat template, and the warnings
            from rendering them.
        with_uses: Whether to tally in `counter.uses` how often each token occurs.
    """
    usable = [record for record in batch if not isinstance(record, BadRecord)]
    texts = [text for record in usable for text in record.texts]
    templated_texts = [(w, record.texts) for record in usable for w in rendered[record.number][0]]
    if with_uses:
        counts = counter.count_with_uses(texts) + counter.count(
            [templated_text for templated_text, _ in templated_texts]
        )
    else:
        counts = counter.count_overlapping([*((text, [text]) for text in texts), *templated_texts])
    of_texts, of_templated = iter(counts[: len(texts)]), iter(counts[len(texts) :])

    def lengths(record: Conversation | TextRecord) -> Lengths:
        """Returns a record's lengths, consuming its share of the batch's token counts."""
        sizes = [next(of_texts) for _ in record.texts]
        if isinstance(record, TextRecord):
            return _lengths_of_texts(record, sizes)
        turns = list(zip((message["role"] for message in record.messages), sizes, strict=True))
        templated, oddities = rendered[record.number]
        answers = None
        if record.answers_at:
            chosen, rejected = record.answers_at
            answers = sum(sizes[chosen:rejected]), sum(sizes[rejected:])
        return Lengths(
            record.number,
            tokens=sum(sizes),
            length=max(map(sum, record.sequences(sizes))),
            turns=sum(role == ASSISTANT for role, _ in record.sequences(turns)[0]),
            answers=answers,
            prompts=[size for role, size in turns if role in PROMPT_ROLES],
            responses=[size for role, size in turns if role == ASSISTANT],
            templated=max((next(of_templated) for _ in templated), default=None),
            oddities=record.oddities | oddities,
            uncounted=record.uncounted,
        )

    return [record if isinstance(record, BadRecord) else lengths(record) for record in batch]


def _lengths_of_texts(record: TextRecord, sizes: list[int]) -> Lengths:
    """Returns the lengths of a record that is no chat, given the size of each of its texts."""
    parts, documents = sizes[: len(record.content.parts)], sizes[len(record.content.parts) :]
    return Lengths(
        record.number,
        tokens=sum(sizes),
        length=sum(parts) + max(documents, default=0),
        uncounted=record.uncounted,
        queries=parts if documents else [],
        documents=documents,
    )


def _batches(
    records: Iterable[DatasetRecord],
) -> Iterator[list[DatasetRecord]]:
    """Yields the records in lists of up to `BATCH_RECORDS`.

    A list ends early once its texts reach `BATCH_CHARACTERS` in all. The last list may be empty.
    """
    batch, characters = [], 0
    for record in records:
        batch.append(record)
        if not isinstance(record, BadRecord):
            characters += sum(map(len, record.texts))
        if characters >= BATCH_CHARACTERS or len(batch) >= BATCH_RECORDS:
            yield batch
            batch, characters = [], 0
    yield batch


def _render(tokenizer: Any | None, record: Conversation | TextRecord) -> Rendered:
    """Renders a conversation with the tokenizer's chat template.

    Raises TemplateOverLimit with the record's number if the template exceeds a resource limit.

    Returns:
        The texts, with their special tokens, and a dict of problems, such as that the template left
        a message out. A preference pair gives two texts, and another record one. There are none if
        `tokenizer` is None, the record is empty or plain text, or the template refuses it.
    """
    if (
        tokenizer is None
        or isinstance(record, TextRecord)
        or not record.messages
        or record.is_plain
    ):
        return [], {}
    texts, oddities = [], {}
    for messages in record.sequences(record.messages):
        try:
            text = render_chat(tokenizer, messages, tools=record.tools)
            text.encode()
        except TemplateOverLimit as error:
            raise TemplateOverLimit(f"Record {record.number:,}: {error}") from None
        except (ChatRejected, UnicodeEncodeError) as error:
            return [], {"refused by the chat template": quote_or_withhold(first_line(error))}
        texts.append(text)
        if role := _first_role_left_out(messages, text):
            oddities["text left out or changed by the chat template"] = quote_or_withhold(role)
    return texts, oddities


def _first_role_left_out(messages: list[Message], text: str) -> str | None:
    """Returns the role of the first message that `text`, the rendered chat, lacks, or else None.

    Each message's content, without the whitespace around it, is searched for from where the
    previous message starts, and so are the names of its tool calls. So a message that an earlier
    one quotes may be missed.
    """
    position = 0
    for message in messages:
        position = text.find(message["content"].strip(), position)
        if position < 0:
            return message["role"]
        for call in message.get("tool_calls", ()):
            if text.find(call["function"]["name"], position) < 0:
                return message["role"]
    return None
