"""Checks a converted bundle against transformers, which is given the same audio unpadded."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from weightship.datasets.audio import Clip
from weightship.errors import CheckFailed
from weightship.inference.measures import relative_error
from weightship.release.manifest import Check, not_run, passed
from weightship.targets.coreml.bundle import LOGIT_TOLERANCE, VALUES_CHECK
from weightship.targets.coreml.conversion.speech_model import SpeechModel
from weightship.targets.coreml.evaluator import CannotEvaluate, Tensors, evaluate
from weightship.targets.coreml.package import Package

PREPROCESSOR_NAMES = ("audio", "audio_length", "features", "features_length")
ENCODER_NAMES = ("features", "features_length", "ctc_logits", "encoder_length")

# Root-mean-square error, as a share of the spread of the expected values.
FEATURE_TOLERANCE = 1e-3
WORST_FRAME_FACTOR = 5  # One wrong frame, as at the edge of a mask, is lost in the mean.
MIN_AGREEING_FRAMES = 0.95
_TRY_FLOAT32 = "\nIf coreml.precision is float16, try float32."


@dataclass(frozen=True)
class ConvertedBundle:
    """The two converted packages, as read back from disk.

    Attributes:
        preprocessor: The package that turns audio into features.
        encoder: The package that turns features into CTC logits.
        windows: The number of samples that each function takes, by its name, shortest first.
    """

    preprocessor: Package
    encoder: Package
    windows: Mapping[str, int]

    def features(self, function: str, sounds: Sequence[np.ndarray]) -> list[Tensors]:
        """Runs the Core ML preprocessor on `sounds` with NumPy, and returns its outputs for each.

        `function` names the package's function to run. Each sound is padded to the fixed number of
        samples that this function takes.
        """
        # The padding is not silent: nothing past the length may reach a valid frame.
        feeds = [
            {
                "audio": np.pad(x, (0, self.windows[function] - len(x)), constant_values=0.5)[None],
                "audio_length": np.array([len(x)]),
            }
            for x in sounds
        ]
        return evaluate(self.preprocessor, function, feeds)


def check_agreement(converted: ConvertedBundle, speech: SpeechModel, precision: str) -> list[Check]:
    """Checks a Core ML conversion's features and logits against transformers', on synthetic sound.

    Each function of the packages is run with NumPy on three sounds: one that fills its fixed-length
    input, one that needs padding, and the shortest possible. Returns the preprocessor's check and
    the encoder's, each "not run" if NumPy cannot evaluate the graph. An error beyond the tolerance,
    which for logits depends on `precision`, raises CheckFailed.
    """
    feature_errors: list[float] = []
    logit_errors: list[float] = []
    same_class: list[bool] = []
    obstacles: dict[str, str] = {}
    for function, full in converted.windows.items():
        padded = max(full * 3 // 5 + 1, speech.min_samples)
        lengths = {"full": full, "padded": padded, "shortest": speech.min_samples}
        cases = [f"{function} at {name} length" for name in lengths]
        sounds = [voiced_sound(count, speech.sample_rate) for count in lengths.values()]
        expected = [speech.reference(sound) for sound in sounds]
        unfinished = ["coreml-preprocessor", VALUES_CHECK]
        try:
            features = converted.features(function, sounds)
            for case, found, (wanted, _) in zip(cases, features, expected, strict=True):
                feature_errors.append(_compare_features(found, wanted, case))
            unfinished.pop(0)
            outputs = evaluate(converted.encoder, function, features)
        except CannotEvaluate as error:
            obstacles |= dict.fromkeys(unfinished, f"In {function}, {error}.")
            continue
        for case, found, (_, wanted) in zip(cases, outputs, expected, strict=True):
            logits = _valid_logits(found, wanted, case)
            logit_errors.append(_compare_logits(logits, wanted, LOGIT_TOLERANCE[precision], case))
            same_class += list(logits.argmax(1) == wanted.argmax(1))
    scope = f"For {', '.join(converted.windows)} at full, padded and shortest length"
    details = {
        "coreml-preprocessor": f"{scope}, features are within a relative error of "
        f"{max(feature_errors, default=0):.1e} of the feature extractor's.",
        VALUES_CHECK: f"{scope}, logits are finite and within a relative error of "
        f"{max(logit_errors, default=0):.1e} of torch's; {sum(same_class)} of {len(same_class)} "
        "frames have the same best class.",
    }
    return [
        not_run(name, obstacles[name]) if name in obstacles else passed(name, detail)
        for name, detail in details.items()
    ]


def check_transcripts(
    converted: ConvertedBundle, speech: SpeechModel, clips: Sequence[Clip]
) -> Check:
    """Checks that the Core ML packages and transformers give each clip the same greedy transcript.

    A clip that is longer than the packages' longest input is split into pieces. The check is "not
    run" if there are no clips or NumPy cannot evaluate the graph. A difference raises CheckFailed.
    """
    if not clips:
        return not_run("coreml-transcripts", "The recipe names no sound files in coreml.audio.")
    longest = max(converted.windows.values())
    heard = []
    for clip in clips:
        samples = clip.resampled(speech.sample_rate)
        pieces = np.array_split(samples, -(-len(samples) // longest))
        try:
            text = " ".join(_transcribe(converted, speech, piece, clip.label) for piece in pieces)
        except CannotEvaluate as error:
            return not_run("coreml-transcripts", f"For {clip.label}, {error}.")
        heard.append(f'{PurePath(clip.label).name}: "{text[:200]}"')
    return passed("coreml-transcripts", f"Core ML and torch both hear {'; '.join(heard)}")


def voiced_sound(count: int, rate: int) -> np.ndarray:
    """Returns `count` samples of seeded, speech-like sound at the sample rate `rate`.

    It is a hum that glides in pitch and swells like syllables, over faint noise.
    """
    time = np.arange(count) / rate
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(2 * np.pi * 0.7 * time)) / rate
    hum = sum(np.sin(n * phase) * (1.2 + np.sin(n + 9 * time)) / n for n in range(1, 25))
    swell = 0.6 + 0.4 * np.cos(2 * np.pi * 3 * time)
    noise = np.random.default_rng(0).standard_normal(count)
    return (0.08 * hum * swell + 0.01 * noise).astype(np.float32)


def _transcribe(
    converted: ConvertedBundle, speech: SpeechModel, sound: np.ndarray, label: str
) -> str:
    """Returns the Core ML conversion's greedy transcript of `sound`, evaluated with NumPy.

    It uses the function with the shortest fixed-length input that holds the sound. Raises
    CheckFailed, naming the sound by `label`, if transformers decodes other tokens.
    """
    sound = np.pad(sound, (0, max(speech.min_samples - len(sound), 0)))
    function = next(name for name, count in converted.windows.items() if count >= len(sound))
    (outputs,) = evaluate(converted.encoder, function, converted.features(function, [sound]))
    _, wanted = speech.reference(sound)
    paths = [x.argmax(1).tolist() for x in (_valid_logits(outputs, wanted, label), wanted)]
    ours, theirs = ([i for i, _ in itertools.groupby(p) if i != speech.blank_id] for p in paths)
    our_text, their_text = (speech.tokenizer.decode(path) for path in paths)
    if ours != theirs:
        raise CheckFailed(
            f"The Core ML bundle transcribes {label} differently from torch:\n"
            f"  Core ML: {our_text}\n  torch:   {their_text}{_TRY_FLOAT32}"
        )
    return our_text


def _compare_features(found: Tensors, wanted: np.ndarray, case: str) -> float:
    """Returns the relative error of the Core ML preprocessor's features against transformers'.

    `found` holds the preprocessor's outputs by name, and `wanted` transformers' features. Padding
    is left out of the error. Raises CheckFailed if the error is over 1e-3, the lengths differ, or a
    value is not finite. `case` names the test input in that message.
    """
    features, length = found["features"][0], found["features_length"].item()
    if length != len(wanted):
        raise CheckFailed(f"The preprocessor's {case} gives {length} steps, not {len(wanted)}.")
    error = float(relative_error(wanted, features[:length]))
    if not (error <= FEATURE_TOLERANCE and np.isfinite(features).all()):
        raise CheckFailed(
            f"The preprocessor's {case} differs from the feature extractor by a relative error "
            f"of {error:.1e}; the limit is {FEATURE_TOLERANCE:g}."
        )
    return error


def _valid_logits(found: Tensors, wanted: np.ndarray, case: str) -> np.ndarray:
    """Returns the logits in the Core ML encoder's outputs, `found`, without the padding frames.

    Raises CheckFailed if their shape differs from that of transformers' logits, `wanted`, or if
    either side is not finite. `case` names the test input in that message.
    """
    logits, length = found["ctc_logits"][0], found["encoder_length"].item()
    if not np.isfinite(wanted).all():
        raise CheckFailed(f"The saved model gives NaN or infinity under torch, for {case}.")
    if not np.isfinite(logits).all():
        raise CheckFailed(f"The Core ML encoder gives NaN or infinity for {case}.{_TRY_FLOAT32}")
    if logits[:length].shape != wanted.shape or length != len(wanted):
        raise CheckFailed(
            f"The Core ML encoder gives {length} frames of {logits.shape[1]} classes for {case}, "
            f"and torch {len(wanted)} of {wanted.shape[1]}."
        )
    return logits[:length]


def _compare_logits(logits: np.ndarray, wanted: np.ndarray, tolerance: float, case: str) -> float:
    """Returns the relative error of the Core ML encoder's `logits` against transformers', `wanted`.

    The error is relative to the spread of `wanted` around each frame's mean. Raises CheckFailed if
    it is over `tolerance`, if the worst frame's is over five times that, or if fewer than 95% of
    the frames agree on the best class, where a near tie counts as agreeing. `case` names the test
    input in that message.
    """
    spread = wanted - wanted.mean(1, keepdims=True)
    error = float(relative_error(wanted, logits, scale=spread))
    worst = np.sqrt(np.square(logits - wanted).mean(1).max()) / max(spread.std(), 1e-30)
    # Rounding may pick either of two classes that torch all but ties.
    shortfall = wanted.max(1) - wanted[np.arange(len(wanted)), logits.argmax(1)]
    agreeing = np.mean(shortfall <= tolerance * spread.std())
    if (
        error > tolerance
        or worst > WORST_FRAME_FACTOR * tolerance
        or agreeing < MIN_AGREEING_FRAMES
    ):
        raise CheckFailed(
            f"The Core ML encoder's {case} disagrees with torch: the logits have a relative error "
            f"of {error:.1e} (limit {tolerance:g}), the worst frame has {worst:.1e} (limit "
            f"{WORST_FRAME_FACTOR * tolerance:g}), and {agreeing:.0%} of frames agree "
            f"(limit {MIN_AGREEING_FRAMES:.0%}).{_TRY_FLOAT32}"
        )
    return error
