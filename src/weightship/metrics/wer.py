"""Scores a speech model by its word error rate, ignoring case and punctuation."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from weightship.datasets.texts import Texts
from weightship.metrics.batching import with_progress
from weightship.metrics.cells import Attachment, first_attachment, open_attachment
from weightship.metrics.metric import (
    Examples,
    Metric,
    RecordFormat,
    UnfitError,
    first_text,
    has_audio_input,
)
from weightship.model.libraries import explained
from weightship.model.model import Model
from weightship.model.vocabulary.tokenizer import load_tokenizer
from weightship.recipe.publishing import Evaluate
from weightship.release.scores import Score, Scorecard
from weightship.storage.files import File

if TYPE_CHECKING:
    import numpy as np

WORD_ERROR_RATE = "word error rate"

_SOUNDS = ("audio", "audio_filepath", "file_name")
_TRANSCRIPTS = ("text", "sentence", "transcription", "transcript")


@dataclass(frozen=True)
class Recording:
    """A held-out example of speech, with its transcript."""

    sound: Attachment
    transcript: str

    def open(self, dataset: File) -> File:
        """Opens the audio as a file, whether `dataset` holds its bytes or only names it."""
        return open_attachment(self.sound, dataset, "A recording")


def _read_example(record: Any) -> Recording | None:
    """Returns a record's audio and transcript, or None if it lacks either."""
    if not isinstance(record, dict) or (transcript := first_text(record, _TRANSCRIPTS)) is None:
        return None
    sound = first_attachment(record, _SOUNDS)
    return Recording(sound, transcript) if sound else None


def _sound_files(examples: Examples[Recording]) -> Iterator[File]:
    """Opens the audio files that the dataset names. Audio that it holds as bytes is left out."""
    return (each.open(examples.file) for each in examples if isinstance(each.sound, str))


def can_transcribe(module: Any) -> bool:
    """Tells whether the model turns speech into text, by CTC or by generating."""
    return has_audio_input(module) and (_is_ctc(module) or module.can_generate())


def _is_ctc(module: Any) -> bool:
    """Tells whether the model has a CTC head, which labels each frame and does not generate."""
    return type(module).__name__.endswith("ForCTC")


def _score(
    module: Any, model: Model, examples: Examples[Recording], settings: Evaluate
) -> Scorecard:
    """Scores a speech model by its word error rate, transcribing each recording greedily.

    Case and punctuation are ignored. Raises UnfitError if no transcript has a word.
    """
    import transformers

    from weightship.datasets.audio import decode_clip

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
    for record in with_progress(examples, sum(1 for _ in examples)):
        sound = decode_clip(record.open(examples.file)).resampled(extractor.sampling_rate)
        said, heard = (
            normalised_words(record.transcript),
            _transcribe(module, extractor, tokenizer, sound),
        )
        errors.append(edit_distance(said, normalised_words(heard)))
        counts.append(len(said))
    if not any(counts):
        raise UnfitError(f"No transcript of {examples.file.label} has a word.")
    rate = Score(better="lower", totals=tuple(errors), counts=tuple(counts))
    return Scorecard(scores={WORD_ERROR_RATE: rate})


def normalised_words(text: str) -> list[str]:
    """Returns a text's words, in lower case and without punctuation."""
    kept = (c for c in unicodedata.normalize("NFC", text) if unicodedata.category(c)[0] != "P")
    return "".join(kept).lower().split()


def edit_distance(said: Sequence[str], heard: Sequence[str]) -> int:
    """Counts the fewest words to insert, delete or replace to turn `said` into `heard`."""
    row = list(range(len(heard) + 1))
    for number, word in enumerate(said, 1):
        above, row = row, [number]
        for position, other in enumerate(heard):
            row.append(min(above[position] + (word != other), above[position + 1] + 1, row[-1] + 1))
    return row[-1]


def _transcribe(module: Any, extractor: Any, tokenizer: Any, sound: "np.ndarray") -> str:
    """Returns the model's greedy transcript of a waveform at the extractor's sampling rate."""
    # Whisper's extractor would cut what is longer than its window.
    is_long = len(sound) > getattr(extractor, "n_samples", len(sound))
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
    given = extractor(
        sound,
        sampling_rate=extractor.sampling_rate,
        return_tensors="pt",
        **whole if is_long else {},
    ).to(module.device)
    if _is_ctc(module):
        # Skipping special tokens would drop the blank that keeps a double letter apart.
        return tokenizer.decode(module(**given).logits[0].argmax(-1).tolist())
    timed = {"return_timestamps": True} if is_long else {}
    output = module.generate(**given, do_sample=False, num_beams=1, **timed)
    return tokenizer.decode(output[0].tolist(), skip_special_tokens=True)


METRIC = Metric(
    name=WORD_ERROR_RATE,
    records=RecordFormat(
        description="an `audio` file and its `text`",
        columns=(_SOUNDS, _TRANSCRIPTS),
        read=_read_example,
        texts=lambda example: Texts((example.transcript,)),
    ),
    score=_score,
    linked_files=_sound_files,
)
