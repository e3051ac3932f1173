import json
import shutil

import numpy as np
import pytest
import soundfile

from tests.targets.coreml.packages import contents, ct, editing_graph, editing_json, operations
from tests.targets.coreml.speech_models import save_parakeet, save_wav2vec2
from weightship.datasets.audio import Clip, read_clip
from weightship.errors import CheckFailed, InputError
from weightship.recipe.targets import CoreML
from weightship.targets.coreml.conversion import building, parakeet, wav2vec2
from weightship.targets.coreml.conversion.agreement import (
    ConvertedBundle,
    check_agreement,
    check_transcripts,
    voiced_sound,
)
from weightship.targets.coreml.conversion.building import build_bundle
from weightship.targets.coreml.conversion.convert import convert_saved_model
from weightship.targets.coreml.conversion.speech_model import load_speech_model
from weightship.targets.coreml.package import read_package

pytestmark = pytest.mark.slow

HUM = Clip("hum.wav", "", voiced_sound(30000, 22050), 22050)


def build(model, folder, clips=(), **settings):
    _, checks = build_bundle(
        CoreML(convert=True, **{"windows": 1, **settings}), model, folder, clips
    )
    return {check.name: check.status for check in checks}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_wav2vec2(tmp_path_factory.mktemp("wav2vec2"))


@pytest.fixture(scope="module")
def pristine(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    build(model, folder, precision="float32")
    return folder


@pytest.fixture
def copy(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "bundle")


def opened(folder):
    packages = (read_package(folder / f"{name}.mlpackage") for name in ("Preprocessor", "Encoder"))
    return ConvertedBundle(*packages, {"main": 16000})


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "adapter_attn_dim": 4},
        {"add_adapter": True, "output_hidden_size": 24, "conv_bias": True},
        {"family": "Hubert", "normalize": False, "conv_pos_batch_norm": True},
        {"family": "Hubert", "feat_extract_norm": "layer", "do_stable_layer_norm": True},
    ],
    ids=["base", "mms", "adapter", "hubert-base", "hubert-large"],
)
def test_padded_audio_gives_what_torch_gives_unpadded(variant, tmp_path):
    model = save_wav2vec2(tmp_path / "model", **variant)
    checks = build(model, tmp_path / "out", [HUM], precision="float32", minimum_target="iOS16")
    for name in ("vocabulary", "preprocessor", "values", "transcripts"):
        assert checks[f"coreml-{name}"] == "passed"
    assert read_package(tmp_path / "out" / "Encoder.mlpackage").spec.specificationVersion == 7


def test_the_bundle_describes_itself(pristine):
    assert json.loads((pristine / "config.json").read_text()) == {
        "model": "Wav2Vec2ForCTC",
        "version": "1.0.0",
        "sample_rate": 16000,
        "vocab_size": 31,
        "blank_id": 0,
        "word_delimiter": "|",
        "min_samples": 165,
        "windows": {"main": 16000},
        "default_function": "main",
        "models": {
            "Preprocessor.mlmodelc": {
                "inputs": {"audio": [1, 16000], "audio_length": [1]},
                "outputs": {"features": [1, 16000], "features_length": [1]},
            },
            "Encoder.mlmodelc": {
                "inputs": {"features": [1, 16000], "features_length": [1]},
                "outputs": {"ctc_logits": [1, 99, 31], "encoder_length": [1]},
            },
        },
    }
    assert json.loads((pristine / "vocab.json").read_text())["5"] == "a"


def test_several_windows_share_weights_and_two_runs_give_the_same_bytes(model, tmp_path, capfd):
    settings = CoreML(convert=True, windows=[2, 0.5])
    moved = shutil.copytree(model, tmp_path / "moved")
    capfd.readouterr()
    first = convert_saved_model(settings, model, tmp_path / "a")
    second = convert_saved_model(settings, moved, tmp_path / "b")
    assert capfd.readouterr() == ("", "")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert first.identity == second.identity
    assert contents(moved) == contents(model)
    encoder = read_package(tmp_path / "a" / "Encoder.mlpackage")
    assert encoder.spec.description.defaultFunctionName == "window_2s"
    short, long = (
        {
            op.attributes["val"].blobFileValue.offset
            for op in operations(encoder.spec, "const", name)
        }
        for name in ("window_0_5s", "window_2s")
    )
    assert len(short & long) > 5


def test_parakeet_counts_frames_exactly_past_what_float16_can(tmp_path):
    model = save_parakeet(tmp_path / "model")
    assert build(model, tmp_path / "out", windows=41.13)["coreml-values"] == "passed"


def test_one_frame_spoilt_by_float16_lengths_would_be_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(building, "_float16_after", lambda signal: ct.precision.FLOAT16)
    with pytest.raises(CheckFailed, match="disagrees with torch"):
        build(save_parakeet(tmp_path / "model"), tmp_path / "out", windows=41.13)


def test_the_mask_that_transformers_uses_would_be_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(parakeet, "MASKED_SCORE", float(np.finfo(np.float32).min))
    with pytest.raises(CheckFailed, match="NaN or infinity for main at padded length"):
        build(save_parakeet(tmp_path / "model"), tmp_path / "out")


def test_attention_that_sees_the_padding_would_be_caught(model, tmp_path, monkeypatch):
    monkeypatch.setattr(wav2vec2, "MASKED_SCORE", 0.0)
    with pytest.raises(CheckFailed, match="main at padded length disagrees with torch"):
        build(model, tmp_path)


def test_a_wrong_preprocessor_fails(model, copy):
    with editing_graph(copy / "Preprocessor.mlpackage") as spec:
        operations(spec, "sqrt")[0].type = "abs"
    with pytest.raises(CheckFailed, match="differs from the feature extractor"):
        check_agreement(opened(copy), load_speech_model(model), "float32")


def test_a_wrong_encoder_fails_on_frames_and_on_transcripts(model, copy):
    with editing_graph(copy / "Encoder.mlpackage") as spec:
        operations(spec, "gelu")[-1].type = "tanh"
        del operations(spec, "tanh")[0].inputs["mode"]
    speech = load_speech_model(model)
    with pytest.raises(CheckFailed, match="disagrees with torch"):
        check_agreement(opened(copy), speech, "float16")
    with pytest.raises(CheckFailed, match=r"transcribes hum\.wav differently"):
        check_transcripts(opened(copy), speech, [HUM])


def test_checks_that_cannot_run_say_why(model, copy):
    speech = load_speech_model(model)
    assert check_transcripts(opened(copy), speech, []).status == "not run"
    with editing_graph(copy / "Encoder.mlpackage") as spec:
        operations(spec, "gelu")[0].type = "future_op"
    preprocessor, values = check_agreement(opened(copy), speech, "float32")
    assert preprocessor.status == "passed"
    for check in (values, check_transcripts(opened(copy), speech, [HUM])):
        assert check.status == "not run"
        assert "the op future_op" in check.detail


def test_a_model_without_a_fitting_processor_is_refused(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    with editing_json(copy / "vocab.json") as vocabulary:
        vocabulary["é"] = len(vocabulary)
    with pytest.raises(InputError, match="vocabulary does not fit the CTC head"):
        load_speech_model(copy)
    (copy / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match="cannot load the model's feature extractor"):
        load_speech_model(copy)


def test_a_stereo_flac_at_another_rate_is_mixed_and_resampled(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "é.flac", np.outer(tone(44100), [0.2, 0.6]), 44100)
    found = read_clip(str(tmp_path / "é.flac")).resampled(16000)
    np.testing.assert_allclose(found[100:-100], 0.4 * tone(16000)[100:-100], atol=2e-3)
