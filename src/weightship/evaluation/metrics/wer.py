"""A speech model's word error rate."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import transformers

from weightship.datasets.audio import clip_in
from weightship.evaluation.batches import with_progress
from weightship.evaluation.heldout import Unfit, as_recording, examples
from weightship.model.libraries import explained
from weightship.model.model import Model
from weightship.model.vocabulary.tokenizer import load_tokenizer
from weightship.recipe.evaluation import Evaluate
from weightship.release.scores import Score, Scorecard
from weightship.storage.files import File

WORD_ERROR_RATE = "word error rate"

read = as_recording


def score(module: Any, model: Model, dataset: File, settings: Evaluate) -> Scorecard:
    tokenizer = load_tokenizer(model)
    with (
        explained(f"transformers cannot load the feature extractor of {model.label}"),
        model.unpacked(lambda name: name.endswith("config.json")) as folder,
    ):
        extractor = transformers.AutoFeatureExtractor.from_pretrained(
            folder, trust_remote_code=model.trust_remote_code
        )
    errors, counts = [], []
    # Read twice, since a Parquet file may hold more sound than memory does.
    for record in with_progress(examples(dataset, read), sum(1 for _ in examples(dataset, read))):
        sound = clip_in(record.open(dataset)).resampled(extractor.sampling_rate)
        said, heard = words(record.transcript), _transcript(module, extractor, tokenizer, sound)
        errors.append(edit_distance(said, words(heard)))
        counts.append(len(said))
    if not any(counts):
        raise Unfit(f"No transcript of {dataset.label} has a word.")
    rate = Score(better="lower", totals=tuple(errors), counts=tuple(counts))
    return Scorecard(scores={WORD_ERROR_RATE: rate})


def words(text: str) -> list[str]:
    """In lower case, and without punctuation."""
    kept = (c for c in unicodedata.normalize("NFC", text) if unicodedata.category(c)[0] != "P")
    return "".join(kept).lower().split()


def edit_distance(said: Sequence[str], heard: Sequence[str]) -> int:
    row = list(range(len(heard) + 1))
    for number, word in enumerate(said, 1):
        above, row = row, [number]
        for place, other in enumerate(heard):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1]


def _transcript(module: Any, extractor: Any, tokenizer: Any, sound: np.ndarray) -> str:
    # Whisper's extractor would cut what is longer than its window.
    is_long = len(sound) > getattr(extractor, "n_samples", len(sound))
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
    given = extractor(
        sound,
        sampling_rate=extractor.sampling_rate,
        return_tensors="pt",
        **whole if is_long else {},
    ).to(module.device)
    if type(module).__name__.endswith("ForCTC"):
        # Skipping special tokens would drop the blank that keeps a double letter apart.
        return tokenizer.decode(module(**given).logits[0].argmax(-1).tolist())
    timed = {"return_timestamps": True} if is_long else {}
    output = module.generate(**given, do_sample=False, num_beams=1, **timed)
    return tokenizer.decode(output[0].tolist(), skip_special_tokens=True)
