"""Scores a token classifier by entity F1: an entity counts if its type and both its ends are right.

The score is seqeval's micro average. The model reads a record's words as one text, as it would in
`pipeline`, and each word gets the tag of its first token.
"""

import bisect
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from weightship.datasets.texts import Texts
from weightship.metrics.batching import batched_logits, input_length
from weightship.metrics.cells import first_value, is_text, unpack_list
from weightship.metrics.labels import (
    LabelReading,
    check_same_numbering,
    is_unnamed,
    label_text,
    read_dataset_labels,
)
from weightship.metrics.metric import Comparisons, Examples, Metric, RecordFormat, UnfitError
from weightship.metrics.paired_comparison import compare_score
from weightship.model.model import Model
from weightship.model.vocabulary.tokenizer import load_tokenizer
from weightship.recipe.publishing import Evaluate
from weightship.release.scores import Score, Scorecard

ENTITY_F1 = "entity F1"

_WORDS = ("tokens", "words")
_TAGS = ("ner_tags", "tags", "labels", "ner", "label")
_OUTSIDE = "O"
_UNTAGGED = "-100"  # Trainers mark a word that is not to be scored in this way.
# Begin, inside, end and single. BILOU calls the last two last and unit.
_PREFIXED = re.compile(r"([BIESLU])(?:[-_](.*))?")
_MAY_BE_RENUMBERED = (
    "Most entities that the model found in the right place have another type in the data, whose "
    "numbers may be in another order than the model's. Give the tags as names."
)

# An entity's type, and the places of its first and last word.
Entity = tuple[str, int, int]


@dataclass(frozen=True)
class TaggedWords:
    """A held-out example: the words of a text, and a tag for each, as text."""

    words: tuple[str, ...]
    tags: tuple[str, ...]


def _read_example(record: Any) -> TaggedWords | None:
    """Returns a record's words and tags, or None unless it has as many of one as of the other.

    Either may be a list, or a text with spaces between its items.
    """
    if not isinstance(record, dict):
        return None
    cells = (unpack_list(first_value(record, keys)) for keys in (_WORDS, _TAGS))
    words, tags = (cell.split() if isinstance(cell, str) else cell for cell in cells)
    if not (isinstance(words, list) and isinstance(tags, list) and all(map(is_text, words))):
        return None
    labels = tuple(filter(None, map(label_text, tags)))
    is_usable = 0 < len(words) == len(tags) == len(labels)
    return TaggedWords(tuple(words), labels) if is_usable else None


def entities_in(tags: Sequence[str]) -> set[Entity]:
    """Returns the entities that tags mark, in any of the schemes IOB1, IOB2, IOE, IOBES and BILOU.

    As in the CoNLL script, an `I` that continues nothing begins an entity. A tag with no prefix,
    such as `ORG`, counts as `I-ORG`.
    """
    entities: list[Entity] = []
    open_type = None
    for place, tag in enumerate(tags):
        if tag == _OUTSIDE:
            open_type = None
            continue
        found = _PREFIXED.fullmatch(tag)
        prefix, kind = found.groups("") if found else ("I", tag)
        start = entities.pop()[1] if kind == open_type and prefix in "IEL" else place
        entities.append((kind, start, place))
        open_type = kind if prefix in "BI" else None
    return set(entities)


def f1_score(right: Sequence[set[Entity]], found: Sequence[set[Entity]]) -> Score:
    """Returns the F1 of the entities `found` in each record, against the `right` ones.

    F1 is no mean over records, but it is a ratio of two sums over them: twice the entities that
    match, to all the right and all the found ones.
    """
    pairs = list(zip(right, found, strict=True))
    return Score(
        better="higher",
        totals=tuple(2 * len(one & other) for one, other in pairs),
        counts=tuple(len(one) + len(other) for one, other in pairs),
    )


def _read_tags(
    module: Any, model: Model, examples: Examples[TaggedWords], *, may_lack_classes: bool
) -> tuple[LabelReading, Mapping[int, str], list[set[Entity]]]:
    """Returns how the data's tags map to classes, each class's tag, and each record's entities.

    Raises UnfitError if the tags do not fit the model, have no names, or mark no entity.
    """
    labels = ((n, tag) for n, each in examples.numbered() for tag in each.tags if tag != _UNTAGGED)
    reading = read_dataset_labels(
        module, model, examples, labels, columns=_TAGS, may_lack_classes=may_lack_classes
    )
    names, declared = module.config.id2label, examples.class_names(_TAGS)
    if is_unnamed(names):
        if declared.keys() != names.keys():
            raise UnfitError(
                f"Neither {model.label} nor {examples.file.label} names the tags, so no entity can "
                "be told.\nSet config.id2label to names such as O, B-PER and I-PER."
            )
        names = declared
    # A tag that a baseline lacks keeps the data's name, and so is never found.
    spelt = {str(number): name for number, name in declared.items()}
    tags = {
        label: names[min(classes)] if classes else spelt.get(label, label)
        for label, classes in reading.classes.items()
    }
    right = [entities_in([tags[tag] for tag in each.tags if tag in tags]) for each in examples]
    if not any(right):
        raise UnfitError(f"No record of {examples.file.label} has an entity.")
    return reading, names, right


def _check(module: Any, model: Model, examples: Examples[TaggedWords]) -> None:
    """Raises UnfitError unless the data marks entities, by tags that `model` has."""
    _read_tags(module, model, examples, may_lack_classes=False)


def _score(
    module: Any, model: Model, examples: Examples[TaggedWords], settings: Evaluate
) -> Scorecard:
    """Scores a token classifier by entity F1, and finds the entities in `settings.prompts` too."""
    reading, names, right = _read_tags(module, model, examples, may_lack_classes=True)
    records = list(examples)
    prompts = {prompt: re.findall(r"\w+|\S", prompt) for prompt in settings.prompts or ()}
    texts = [*(record.words for record in records), *prompts.values()]
    tagged = [
        [_OUTSIDE if choice is None else names[choice] for choice in choices]
        for choices in _classify_words(module, load_tokenizer(model), texts, settings.max_length)
    ]
    found = [
        entities_in([t for t, label in zip(tags, r.tags, strict=True) if label in reading.classes])
        for r, tags in zip(records, tagged, strict=False)
    ]
    return Scorecard(
        scores={ENTITY_F1: f1_score(right, found)},
        numbered_classes=module.config.id2label if reading.is_by_number else {},
        answers={
            prompt: _describe_entities(words, tags)
            for (prompt, words), tags in zip(prompts.items(), tagged[len(records) :], strict=True)
        },
        notes=(_MAY_BE_RENUMBERED,) * (reading.is_by_number and _are_types_mixed_up(right, found)),
    )


def _describe_entities(words: Sequence[str], tags: Sequence[str]) -> str:
    """Lists the entities that tags mark in a text, each with its type, for the report."""
    entities = sorted(entities_in(tags), key=lambda entity: entity[1])
    named = (f"{' '.join(words[first : last + 1])} ({kind})" for kind, first, last in entities)
    return ", ".join(named) or "(no entity)"


def _are_types_mixed_up(right: Sequence[set[Entity]], found: Sequence[set[Entity]]) -> bool:
    """Tells whether most entities are found in their places, but mostly with a wrong type."""
    placed = typed = 0
    for one, other in zip(right, found, strict=True):
        placed += len({entity[1:] for entity in one} & {entity[1:] for entity in other})
        typed += len(one & other)
    return 2 * typed < placed and 2 * placed > sum(map(len, right))


def _classify_words(
    module: Any, tokenizer: Any, texts: Sequence[Sequence[str]], max_length: int
) -> list[list[int | None]]:
    """Returns the likeliest class of each word's first token, or None for a word with no token."""
    length = input_length(module, tokenizer, max_length)
    windows = [
        (number, *window)
        for number, words in enumerate(texts)
        for window in _windows(tokenizer, words, length)
    ]
    choices: list[list[int | None]] = [[None] * len(words) for words in texts]
    for index, logits in batched_logits(module, tokenizer, [given for _, given, _ in windows]):
        (number, _, places), best = windows[index], logits.argmax(-1).tolist()
        for word, place in places.items():
            choices[number][word] = best[place]
    return choices


def _windows(
    tokenizer: Any, words: Sequence[str], length: int
) -> Iterator[tuple[dict[str, list[int]], dict[int, int]]]:
    """Yields inputs of at most `length` tokens for a text, each with the words that it decides.

    Each of those words comes with the place of its first token in the input. A long text gives
    windows that overlap by half, and a word is decided by the one in whose middle it lies. Raises
    UnfitError for a tokenizer that gives no offsets, and splits a word otherwise in a text.
    """
    options = {"return_special_tokens_mask": True, "return_offsets_mapping": tokenizer.is_fast}
    encoded = dict(tokenizer(" ".join(words), verbose=False, **options))
    own = [place for place, added in enumerate(encoded.pop("special_tokens_mask")) if not added]
    if not own:
        return
    head, tail = own[0], own[-1] + 1
    if offsets := encoded.pop("offset_mapping", None):
        # The space before a word belongs to that word, as it does in a token.
        ends = [end - 1 for end in itertools.accumulate(len(word) + 1 for word in words)]
        owners = [bisect.bisect_right(ends, start) for start, _ in offsets[head:tail]]
    else:
        owners = [n for n, word in enumerate(words) for _ in tokenizer.tokenize(word)]
    if len(owners) != tail - head:
        raise UnfitError(f"{type(tokenizer).__name__} cannot say which word a token belongs to.")
    size, room = tail - head, max(length - (len(encoded["input_ids"]) - len(own)), 1)
    starts = [*range(0, size - room, max(room // 2, 1)), max(size - room, 0)]
    borders = [(one + other + room) // 2 for one, other in itertools.pairwise(starts)]
    places: list[dict[int, int]] = [{} for _ in starts]
    for token, word in enumerate(owners):
        if word < len(words) and (token == 0 or owners[token - 1] != word):
            window = bisect.bisect_right(borders, token)
            places[window][word] = head + token - starts[window]
    for start, decided in zip(starts, places, strict=True):
        part = slice(head + start, min(head + start + room, tail))
        yield {key: v[:head] + v[part] + v[tail:] for key, v in encoded.items()}, decided


def _compare(own: Scorecard, baseline: Scorecard | None) -> Comparisons:
    """Compares the release's F1 with the baseline's, on every record.

    Raises UnfitError if the tags are numbers, and the two models number a tag differently.
    """
    check_same_numbering(own, baseline)
    theirs = baseline.scores[ENTITY_F1] if baseline else None
    return [compare_score(ENTITY_F1, own.scores[ENTITY_F1], theirs, zero_is_scored=True)], None


METRIC = Metric(
    name=ENTITY_F1,
    records=RecordFormat(
        description="`tokens`, and as many `ner_tags`",
        columns=(_WORDS, _TAGS),
        read=_read_example,
        texts=lambda example: Texts((" ".join(example.words),)),
    ),
    score=_score,
    compare=_compare,
    check=_check,
)
