"""Has a converted bundle transcribe the task's sound as an app would, and compares with `pipeline`.

The checks in `agreement.py` take the sample rate, the blank and the tokens from the converter's own
reading of the model. This one takes them from the bundle's files.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightship.checks.task_answers import CannotAnswer, check_answers
from weightship.errors import CheckFailed, listed
from weightship.model.libraries import torch_lock
from weightship.model.model import Model
from weightship.model_tasks.examples import voice
from weightship.model_tasks.speech_recognition import TASK, Sound, Transcript
from weightship.processes.isolated import run_isolated
from weightship.recipe.targets import CoreML
from weightship.release.manifest import Check, not_run
from weightship.storage.files import LocalFile
from weightship.storage.text import read_json_object
from weightship.targets.coreml.bundle import LOGIT_TOLERANCE
from weightship.targets.coreml.toolkit import OTHER_FRAMEWORKS
from weightship.targets.target import Reference, tokenizer_of

if TYPE_CHECKING:
    import numpy as np

NAME = "coreml-examples"
_FAULT = "The Core ML bundle does not transcribe as `pipeline` does"
_WORD_START = "▁"  # SentencePiece's.


def check_transcription(settings: CoreML, folder: Path, reference: Reference) -> Check:
    """Checks that the bundle in `folder` hears the task's sound as the saved model does.

    The packages must give `pipeline`'s logits from the waveform. The bundle's vocabulary and config
    must then turn those logits into `pipeline`'s text; its own logits are not used for that, since
    rounding may tip a letter. The check is "not run" if either side cannot run here.
    """
    config, tokens = (
        read_json_object(LocalFile(folder / name))
        for name in (settings.files.config, settings.files.vocabulary)
    )
    longest = max(settings.windows)
    fitting = [Sound(min(each.seconds, longest)) for each in TASK.examples(reference.model)]
    try:
        sounds, expected = reference.answers(replace(TASK, examples=lambda model: fitting))
    except CannotAnswer as error:
        return not_run(NAME, f"`pipeline` cannot run the saved model: {error}")
    _check_classes(tokens, config, reference.model)
    for transcript in expected:
        _check_text(_decode(transcript.logits, tokens, config), transcript.text)
    found = run_isolated(
        _run_packages, settings, folder, config, sounds, without=(*OTHER_FRAMEWORKS, "torch")
    )
    if isinstance(found, str):
        return not_run(NAME, f"For the task's sound, {found}.")
    # Parakeet's feature extractor masks its last step, for which `pipeline` keeps a frame.
    expected = [
        replace(each, logits=each.logits[:-1]) if len(each.logits) == len(logits) + 1 else each
        for each, logits in zip(expected, found, strict=True)
    ]
    heard = [Transcript(each.text, logits) for each, logits in zip(expected, found, strict=True)]
    bound = LOGIT_TOLERANCE[settings.precision]
    return check_answers(NAME, _FAULT, TASK, sounds, expected, heard, bound)


def _run_packages(
    settings: CoreML, folder: Path, config: Mapping[str, Any], sounds: Sequence[Sound]
) -> "list[np.ndarray] | str":
    """Returns the bundle's logits for each sound, or says why NumPy cannot evaluate its graphs."""
    import numpy as np

    from weightship.targets.coreml.evaluator import CannotEvaluate, evaluate
    from weightship.targets.coreml.package import read_package

    waves = [voice(sound.seconds, config["sample_rate"]) for sound in sounds]
    by_size = {size: function for function, size in config["windows"].items()}
    size = min((size for size in by_size if size >= max(map(len, waves))), default=0)
    if not size:
        raise CheckFailed(f"{_FAULT}: at its sample rate, no window holds the sound.")
    feeds = [
        {"audio": np.pad(wave, (0, size - len(wave)))[None], "audio_length": np.array([len(wave)])}
        for wave in waves
    ]
    try:
        for name in (settings.files.preprocessor, settings.files.encoder):
            feeds = evaluate(read_package(folder / name), by_size[size], feeds)
    except CannotEvaluate as error:
        return str(error)
    return [each["ctc_logits"][0, : each["encoder_length"].item()] for each in feeds]


def _check_classes(tokens: Mapping[str, str], config: Mapping[str, Any], saved: Model) -> None:
    """Raises CheckFailed unless the bundle's tokens, blank and word delimiter are those saved.

    One sound shows only a few classes.
    """
    from weightship.model.vocabulary.special_tokens import pad_id

    with torch_lock():
        tokenizer, blank = tokenizer_of(saved), pad_id(saved)
    delimiter = getattr(tokenizer, "word_delimiter_token", None)
    expected = {"blank_id": blank, "word_delimiter": str(delimiter) if delimiter else None}
    expected |= {index: tokenizer.convert_ids_to_tokens(int(index)) for index in tokens}
    found = {**config, **tokens}
    if wrong := [
        f"{k}: {found.get(k)!r}, not {v!r}" for k, v in expected.items() if found.get(k) != v
    ]:
        raise CheckFailed(f"The Core ML bundle misnames its classes:{listed(wrong)}")


def _decode(logits: "np.ndarray", tokens: Mapping[str, str], config: Mapping[str, Any]) -> str:
    """Returns the greedy CTC transcript of `logits`, by the bundle's vocabulary and config."""
    classes = (index for index, _ in itertools.groupby(logits.argmax(1).tolist()))
    text = "".join(
        tokens.get(str(i), "\N{REPLACEMENT CHARACTER}") for i in classes if i != config["blank_id"]
    )
    return text.replace(config.get("word_delimiter", _WORD_START), " ")


def _check_text(found: str, expected: str) -> None:
    """Raises CheckFailed unless two transcripts are equal, but for their case and their spaces.

    A tokenizer may tidy those when it decodes, which the bundle leaves to the app.
    """
    one, other = ("".join(text.split()).casefold() for text in (found, expected))
    if one != other:
        raise CheckFailed(
            f"{_FAULT}: its vocabulary and config give {found[:80]!r} for {expected[:80]!r}."
        )
