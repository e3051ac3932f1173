"""A text classifier's accuracy, and its sample answers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from weightship.evaluation.batches import BATCH_TOKENS, batches, context_length
from weightship.evaluation.heldout import as_labelled, examples, numbered_examples
from weightship.evaluation.labels import LabelReading, read_labels
from weightship.evaluation.pairing import ACCURACY
from weightship.model.model import Model
from weightship.model.vocabulary.tokenizer import load_tokenizer
from weightship.recipe.evaluation import Evaluate
from weightship.release.scores import Score, Scorecard
from weightship.storage.files import File

read = as_labelled


def labels_of(
    dataset: File, names: Mapping[int, str], label: str, *, may_lack_classes: bool
) -> LabelReading:
    """Reads the labels by one model's own names, since two may number their classes otherwise."""
    first_records: dict[str, int] = {}
    for number, record in numbered_examples(dataset, read):
        first_records.setdefault(record.label, number)
    about = f"{dataset.label} cannot score {label}"
    return read_labels(first_records, names, about, may_lack_classes=may_lack_classes)


def score(module: Any, model: Model, dataset: File, settings: Evaluate) -> Scorecard:
    records, names = list(examples(dataset, read)), module.config.id2label
    # `check_fit` has made sure that the new release lacks none.
    labels = labels_of(dataset, names, model.label, may_lack_classes=True)
    prompts = settings.prompts or ()
    texts = [*(record.texts for record in records), *((prompt,) for prompt in prompts)]
    choices = _choices(module, load_tokenizer(model), texts, settings.max_length)
    right = tuple(
        float(chosen in labels.classes.get(record.label, ()))
        for record, (chosen, _) in zip(records, choices, strict=False)
    )
    counts = tuple(int(record.label not in labels.withheld) for record in records)
    return Scorecard(
        scores={ACCURACY: Score(better="higher", totals=right, counts=counts)},
        numbered_classes=names if labels.is_by_number else {},
        answers={
            prompt: f"{names[chosen]} ({probability:.0%})"
            for prompt, (chosen, probability) in zip(prompts, choices[len(records) :], strict=True)
        },
        notes=(f"Left out {counts.count(0):,} records with the label -1.",) if 0 in counts else (),
    )


def _choices(
    module: Any, tokenizer: Any, texts: Sequence[tuple[str, ...]], max_length: int
) -> list[tuple[int, float]]:
    """The likeliest class of each, and its probability."""
    length = min(context_length(module, max_length), tokenizer.model_max_length)
    encoded = [tokenizer(*each, truncation=True, max_length=length) for each in texts]
    # A decoder finds a text's last token by the config's pad id.
    pad_id = getattr(module.config.get_text_config(), "pad_token_id", None)
    can_pad = pad_id is not None and pad_id == tokenizer.pad_token_id
    choices: dict[int, tuple[int, float]] = {}
    for batch in batches([len(each["input_ids"]) for each in encoded], BATCH_TOKENS * can_pad):
        given = tokenizer.pad(
            [encoded[n] for n in batch], padding=can_pad, padding_side="right", return_tensors="pt"
        )
        best = module(**given.to(module.device)).logits.softmax(-1).max(-1)
        if not torch.isfinite(best.values).all():
            raise ArithmeticError("its logits are not finite")
        found = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        choices |= dict(zip(batch, found, strict=True))
    return [choices[number] for number in range(len(texts))]
