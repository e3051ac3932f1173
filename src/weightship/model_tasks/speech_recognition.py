"""The task of a speech recogniser: `pipeline` turns a recording into text."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING

from weightship.inference.clients import Runnable, has_processor
from weightship.metrics import wer
from weightship.model.model import Model
from weightship.model.vocabulary.tokenizer import has_tokenizer
from weightship.model_tasks.examples import voice
from weightship.model_tasks.task import ModelTask

if TYPE_CHECKING:
    import numpy as np

NAME = "automatic-speech-recognition"

# Few, since a streamed decoder is read again for each.
_GREEDY = {"max_new_tokens": 4, "num_beams": 1, "do_sample": False}
# Logits that are closer than this come from the same weights, and must give the same text.
_SAME_ARITHMETIC = 1e-6
_USAGE = """import soundfile

transcribe = transformers.pipeline(
    "automatic-speech-recognition",
    model=model,
    tokenizer=processor.tokenizer,
    feature_extractor=processor.feature_extractor,
)
sound, rate = soundfile.read("speech.wav", dtype="float32")  # One channel.
answer = transcribe({"raw": sound, "sampling_rate": rate})["text"]"""


@dataclass(frozen=True)
class Sound:
    """The built-in sound, at this length."""

    seconds: float

    def __str__(self) -> str:
        return f"a sound of {self.seconds:g} s"


@dataclass(frozen=True)
class Transcript:
    """What a model hears in a sound.

    Attributes:
        logits: Those of the model's first call: of every frame, or of the first token. Unlike the
            text, they move only a little when the weights are rounded.
    """

    text: str
    logits: "np.ndarray"


def _transcribes(model: Model) -> bool:
    """Tells whether the model turns sound into text, with a feature extractor and a tokenizer."""
    from weightship.model.architecture import architecture_of

    is_complete = has_processor(model) and has_tokenizer(model)
    return is_complete and wer.can_transcribe(architecture_of(model).skeleton)


def _transcribe(runnable: Runnable, sounds: Sequence[Sound]) -> list[Transcript]:
    """Transcribes each sound with `pipeline`, and keeps the first logits that the model gave."""
    transcribe = runnable.load_pipeline(NAME, "tokenizer", "feature_extractor")
    transcripts, logits = [], []
    module, rate = transcribe.model, transcribe.feature_extractor.sampling_rate
    options = {"generate_kwargs": _GREEDY} if module.config.is_encoder_decoder else {}
    with module.register_forward_hook(lambda _, __, output: logits.append(output.logits.clone())):
        for sound in sounds:
            logits.clear()
            text = transcribe(voice(sound.seconds, rate), **options)["text"]
            transcripts.append(Transcript(text, logits[0][0].numpy()))
    return transcripts


def _distance(expected: Transcript, found: Transcript) -> float:
    """Returns the relative error of the logits, or infinity if equal logits give another text.

    Rounding may tip a choice between two letters, so another text is no fault in itself.
    """
    from weightship.inference.measures import logit_distance

    if len(expected.logits) != len(found.logits):
        return inf
    error = logit_distance(expected.logits, found.logits).error
    return inf if error < _SAME_ARITHMETIC and expected.text != found.text else error


TASK = ModelTask(
    name=NAME,
    needs="a model that transcribes, with a feature extractor and a tokenizer",
    suits=_transcribes,
    examples=lambda model: (Sound(1.3),),
    answer=_transcribe,
    distance=_distance,
    metric=wer.METRIC,
    usage=lambda model: _USAGE,
    endpoint="/v1/audio/transcriptions",
)
