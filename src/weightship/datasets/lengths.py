"""From conversations to their lengths in tokens, a batch at a time."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from weightship.chat_templates import ChatRejected, TemplateOverLimit, render_chat
from weightship.datasets.conversations import BadRecord, Conversation
from weightship.datasets.counting import TokenCounter
from weightship.datasets.messages import PROMPTS, RESPONSE, Message
from weightship.datasets.quoting import quoted
from weightship.errors import first_line

BATCH_CHARACTERS = 1 << 19
BATCH_RECORDS = 2000
_HUGE_CHARACTERS = 1 << 22
_WORKERS = 2

Rendered = tuple[list[str], dict[str, str]]


@dataclass(frozen=True)
class Lengths:
    """One conversation in tokens. A preference pair is as long as its longer sequence.

    Attributes:
        tokens: All its turns, those of the system and of unknown roles included.
        length: The same, less the shorter answer of a pair.
        answers: A pair's chosen and rejected answer, without their prompt.
        templated: Its length under the chat template, if that was applied and took it.
    """

    number: int
    tokens: int
    length: int
    turns: int
    answers: tuple[int, int] | None
    prompts: list[int]
    responses: list[int]
    templated: int | None
    oddities: dict[str, str]
    uncounted: set[str]


def measure_records(
    records: Iterable[Conversation | BadRecord],
    counter: TokenCounter,
    templating: Any | None,
    *,
    with_uses: bool,
) -> Iterator[Lengths | BadRecord]:
    """`templating` is the tokenizer whose chat template to apply, if any."""
    # Tokenizing releases the GIL, so other batches are read, rendered and cut into words meanwhile.
    with ThreadPoolExecutor(_WORKERS) as workers:
        pending: deque[Future[list[Lengths | BadRecord]]] = deque()
        for batch in _batches(records):
            usable = [record for record in batch if isinstance(record, Conversation)]
            rendered = {record.number: _render(templating, record) for record in usable}
            pending.append(workers.submit(_measure_batch, batch, rendered, counter, with_uses))
            # A huge record is held several times over, so no other is read beside it.
            is_huge = any(len(text) > _HUGE_CHARACTERS for each in usable for text in each.texts)
            while len(pending) > (0 if is_huge else _WORKERS):
                yield from pending.popleft().result()
        for measured in pending:
            yield from measured.result()


def _measure_batch(
    batch: list[Conversation | BadRecord],
    rendered: dict[int, Rendered],
    counter: TokenCounter,
    with_uses: bool,
) -> list[Lengths | BadRecord]:
    usable = [record for record in batch if isinstance(record, Conversation)]
    texts = [text for record in usable for text in record.texts]
    wholes = [(w, record.texts) for record in usable for w in rendered[record.number][0]]
    if with_uses:
        counts = counter.count_with_uses(texts) + counter.count([whole for whole, _ in wholes])
    else:
        counts = counter.count_overlapping([*((text, [text]) for text in texts), *wholes])
    of_texts, of_wholes = iter(counts[: len(texts)]), iter(counts[len(texts) :])

    def lengths(record: Conversation) -> Lengths:
        sizes = [next(of_texts) for _ in record.texts]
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
            turns=sum(role == RESPONSE for role, _ in record.sequences(turns)[0]),
            answers=answers,
            prompts=[size for role, size in turns if role in PROMPTS],
            responses=[size for role, size in turns if role == RESPONSE],
            templated=max((next(of_wholes) for _ in templated), default=None),
            oddities=record.oddities | oddities,
            uncounted=record.uncounted,
        )

    return [lengths(record) if isinstance(record, Conversation) else record for record in batch]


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


def _render(tokenizer: Any | None, record: Conversation) -> Rendered:
    """Each sequence's templated text, which holds its own special tokens, and what was odd."""
    if tokenizer is None or not record.messages or record.is_plain:
        return [], {}
    texts, oddities = [], {}
    for messages in record.sequences(record.messages):
        try:
            text = render_chat(tokenizer, messages, tools=record.tools)
            text.encode()
        except TemplateOverLimit as error:
            raise TemplateOverLimit(f"Record {record.number:,}: {error}") from None
        except (ChatRejected, UnicodeEncodeError) as error:
            return [], {"refused by the chat template": quoted(first_line(error))}
        texts.append(text)
        if role := _first_left_out(messages, text):
            oddities["text left out or changed by the chat template"] = quoted(role)
    return texts, oddities


def _first_left_out(messages: list[Message], text: str) -> str | None:
    place = 0
    for message in messages:
        place = text.find(message["content"].strip(), place)
        if place < 0:
            return message["role"]
    return None
