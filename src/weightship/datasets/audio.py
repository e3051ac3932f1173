"""Decodes a sound file into one channel, which can be resampled for a model."""

from dataclasses import dataclass

import numpy as np
import soundfile

from weightship.errors import InputError
from weightship.storage.files import File, refuse_lfs_pointer
from weightship.storage.locate import locate

MAX_CLIP_SECONDS = 600
_MAX_CLIP_VALUES = 1 << 28


@dataclass(frozen=True)
class Clip:
    """A recording, mixed down to one channel.

    Attributes:
        label: The file's name for reports.
        sha256: The digest of the file.
        samples: A flat float32 array.
        rate: Samples per second.
    """

    label: str
    sha256: str
    samples: np.ndarray
    rate: int

    def resampled(self, rate: int) -> np.ndarray:
        """Returns the samples at another rate, as a flat float32 array."""
        from scipy.signal import resample_poly

        return resample_poly(self.samples, rate, self.rate).astype(np.float32)


def read_clip(path: str) -> Clip:
    """Decodes the WAV, FLAC, Ogg or MP3 file at a path or URL into one channel."""
    return decode_clip(locate(path).open())


def decode_clip(file: File) -> Clip:
    """Decodes a WAV, FLAC, Ogg or MP3 file into one channel.

    Raises InputError if the file is no sound, lasts under 0.1 s or over 10 minutes, has over 2**28
    samples in all its channels, or holds one that is not finite.
    """
    path = file.label
    refuse_lfs_pointer(file)
    try:
        with soundfile.SoundFile(file.stream()) as sound:
            too_long = sound.frames > MAX_CLIP_SECONDS * sound.samplerate
            if too_long or sound.frames * sound.channels > _MAX_CLIP_VALUES:
                raise InputError(f"{path} is too long. Cut it to {MAX_CLIP_SECONDS} s or less.")
            samples = sound.read(dtype="float32", always_2d=True).mean(axis=1)
            rate = sound.samplerate
    except soundfile.SoundFileError as error:
        raise InputError(f"{path} cannot be read as sound.\nUse WAV, FLAC, Ogg or MP3.") from error
    if len(samples) < rate / 10 or not np.isfinite(samples).all():
        raise InputError(f"{path} is under 0.1 s long, or holds NaN.\nUse a recording of speech.")
    digest = file.sha256()
    file.check_unchanged()
    return Clip(path, digest, samples, rate)
