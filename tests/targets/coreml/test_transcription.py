"""A converted bundle transcribes from the waveform with its own files, as `pipeline` does."""

import dataclasses
import shutil

import pytest
import tiny

import weightship
from tests.targets.coreml.packages import editing_json
from tests.targets.coreml.speech_models import save_parakeet, save_wav2vec2
from weightship import tasks
from weightship.model_tasks import speech_recognition
from weightship.recipe.targets import CoreML
from weightship.targets.coreml.conversion import convert, transcription
from weightship.targets.coreml.target import CoreMLTarget
from weightship.targets.target import Reference

pytestmark = pytest.mark.slow

SETTINGS = {"convert": True, "windows": [1]}


@pytest.fixture(scope="module", autouse=True)
def in_this_process():
    """A worker would spend seconds on importing coremltools."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (convert, transcription):
            patch.setattr(module, "run_isolated", lambda call, *given, **_: call(*given))
        yield


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    return tiny.release(save_wav2vec2(folder / "model"), folder / "out", coreml=SETTINGS)


def check(bundle, released):
    plan = tasks.load_checkpoint(released.path.with_name("model"))
    reference = Reference(plan, released.path, speech_recognition.TASK)
    return CoreMLTarget(CoreML(**SETTINGS)).check(bundle, reference)


def test_honest_bundles_pass(released, tmp_path, out):
    parakeet = tiny.release(save_parakeet(tmp_path / "model"), out, coreml=SETTINGS)
    for release in (released, parakeet):
        assert {each.name: each.status for each in release.checks}["coreml-examples"] == "passed"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", {"sample_rate": 8000}, "the answer for a sound of 1 s differs"),
        ("config.json", {"blank_id": 5}, "blank_id: 5, not 0"),
        ("config.json", {"word_delimiter": "a"}, "word_delimiter: 'a'"),
        ("vocab.json", {"5": "b", "6": "a"}, "5: 'b', not 'a'"),
    ],
    ids=str,
)
def test_a_wrong_file_is_stopped(name, change, message, released, tmp_path):
    bundle = shutil.copytree(released.path / "coreml", tmp_path / "coreml")
    with editing_json(bundle / name) as content:
        content.update(change)
    with pytest.raises(weightship.CheckFailed, match=message):
        check(bundle, released)


def test_a_vocabulary_that_lacks_what_is_heard_is_stopped(released, tmp_path):
    bundle = shutil.copytree(released.path / "coreml", tmp_path / "coreml")
    (bundle / "vocab.json").write_text("{}")
    with pytest.raises(weightship.CheckFailed, match="its vocabulary and config give"):
        check(bundle, released)


def test_a_converter_that_reads_another_normalisation_is_stopped(tmp_path, out, monkeypatch):
    write = CoreMLTarget.write

    def misled(self, model, folder):
        copy = shutil.copytree(model.folder, tmp_path / "misleading")
        tiny.edit_json(copy / "preprocessor_config.json", do_normalize=False)
        return write(self, dataclasses.replace(model, folder=copy), folder)

    monkeypatch.setattr(CoreMLTarget, "write", misled)
    model = save_wav2vec2(tmp_path / "model", feat_extract_norm="layer", conv_bias=True)
    with pytest.raises(weightship.CheckFailed, match="does not transcribe as `pipeline` does"):
        tiny.release(model, out, coreml=SETTINGS)


def test_a_model_of_another_task_is_refused(base, refused):
    refused(base, "coreml/ cannot serve", "automatic-speech-recognition", coreml=SETTINGS)
