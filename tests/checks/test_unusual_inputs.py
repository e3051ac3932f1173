"""Models that the usual probe does not fit are still run, and compared with their source."""

import pytest
import tiny
from families import load, save_lora

import weightship
from benchmarks.sweep.bases import answer, save_base
from weightship.checks import behaviour

MODEL_TYPES = [
    "audio-spectrogram-transformer",  # Features under the name of a waveform.
    "blip",  # Text only together with a picture.
    "canary",  # The vocabulary's size in two configs.
    "canine",  # Characters, and no vocabulary.
    "llava_onevision1_5",  # Patches with no axis of time.
    "molmo3",  # An embedding that is stored in two parts.
    "nemotron_asr_streaming",  # No eager attention.
    "omniasr_ctc",  # A waveform with an axis of channels.
    "vits",  # A forward pass that draws noise.
]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_model_is_checked_end_to_end(model_type, tmp_path, out):
    inputs = save_base(model_type, tmp_path / "base")
    live = save_lora(tmp_path / "adapter", tmp_path / "base")
    release = tiny.release(tmp_path / "adapter", out)
    assert {c.name: c.status for c in release.manifest.checks}["behaviour end to end"] == "passed"
    assert answer(load(out), inputs).allclose(answer(live, inputs), atol=2e-3)


@pytest.mark.parametrize(
    ("setting", "words"), [("noise_scale", "outputs differ by"), ("speaking_rate", "the shape")]
)
def test_a_model_that_draws_noise_is_stopped_if_it_speaks_otherwise(
    setting, words, monkeypatch, tmp_path, out
):
    def instantiate(*arguments, load=behaviour.instantiate, **options):
        setattr(model := load(*arguments, **options), setting, 5.0)
        return model

    save_base("vits", tmp_path / "base")
    monkeypatch.setattr(behaviour, "instantiate", instantiate)
    with pytest.raises(weightship.CheckFailed, match=words):
        tiny.release(tmp_path / "base", out)
