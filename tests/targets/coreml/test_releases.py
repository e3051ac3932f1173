"""Whole releases: the example recipes and the command."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import weightship
from tests.targets.coreml.packages import WEIGHTS, contents
from tests.targets.coreml.speech_models import save_lora, save_parakeet, speak
from weightship.datasets.audio import read_clip
from weightship.targets.coreml.evaluator import evaluate
from weightship.targets.coreml.package import read_package

pytestmark = pytest.mark.slow

CONFIGS = Path(__file__).parents[3] / "configs"


def example(name, project):
    (project / "configs").mkdir()
    (project / "runs").mkdir()
    return shutil.copy(CONFIGS / name, project / "configs")


def derive_ctc(*arguments, python=()):
    command = [sys.executable, *python, "-m", "weightship", "derive-ctc", "--direct", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def checks_of(release):
    return {
        check["name"]: check
        for check in json.loads((release / "release.json").read_text())["checks"]
    }


def best_classes(bundle, audio):
    """Runs the bundle as an app would, from nothing but its config."""
    config = json.loads((bundle / "config.json").read_text())
    function = config["default_function"]
    padded = np.pad(audio, (0, config["windows"][function] - len(audio)))
    feeds = [{"audio": padded[None], "audio_length": np.array([len(audio)])}]
    for name in ("Preprocessor", "Encoder"):
        feeds = evaluate(read_package(bundle / f"{name}.mlpackage"), function, feeds)
    return feeds[0]["ctc_logits"][0, : feeds[0]["encoder_length"].item()].argmax(1).tolist()


def test_the_hybrid_recipe_is_published_once(bundle, tmp_path):
    recipe = example("coreml-from-hybrid.yaml", tmp_path)
    bundle.rename(tmp_path / "runs" / "parakeet-hybrid")
    release = weightship.run(recipe)
    assert json.loads((release.path / "config.json").read_text())["version"] == "1.1.0"
    checks = checks_of(release.path)
    assert checks["coreml-values"]["status"] == "passed"
    on_a_mac = sys.platform == "darwin"
    assert checks["coreml-apple-runtime"]["status"] == ("passed" if on_a_mac else "not run")
    assert weightship.run(recipe).status == "up to date"


def test_the_command_takes_the_scripts_flags_and_loads_no_framework(bundle, tmp_path):
    out = tmp_path / "ctc"
    result = derive_ctc("--source", bundle, "--out", out, "--json", python=["-X", "importtime"])
    assert json.loads(result.stdout)["status"] == "published"
    config = json.loads((out / "config.json").read_text())
    assert (config["model"], config["version"]) == (
        "parakeet-ctc-110m-coreml",
        "1.1.0-ctc-candidate",
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "transformers", "coremltools", "prefect"}
    assert "libcoremlpython" not in result.stderr


def test_the_command_refuses_truncated_weights_and_leaves_nothing(bundle, encoder, tmp_path):
    (encoder / WEIGHTS).write_bytes((encoder / WEIGHTS).read_bytes()[:1000])
    before = contents(tmp_path)
    result = derive_ctc("--source", bundle, "--out", tmp_path / "new" / "ctc")
    assert result.returncode == 2
    assert "weight.bin is truncated" in result.stderr
    assert "Traceback" not in result.stderr
    assert contents(tmp_path) == before
    assert not (tmp_path / "new").exists()


def test_wav2vec2_with_a_lora_goes_through_all_six_tasks(tmp_path):
    recipe = example("speech-lora-to-coreml.yaml", tmp_path)
    speak("please call me in the morning", tmp_path / "runs" / "speech.wav")
    save_lora("facebook/wav2vec2-base-960h", tmp_path / "runs" / "speech-lora", strength=0.01)
    release = weightship.run(recipe).path

    checks = checks_of(release)
    assert {name for name, check in checks.items() if check["status"] != "passed"} <= {
        "coreml-apple-runtime"
    }
    assert "PLEASE CALL ME IN THE MORNING" in checks["coreml-transcripts"]["detail"]
    vocabulary = json.loads((release / "coreml" / "vocab.json").read_text())
    assert [vocabulary[i] for i in ("0", "32", "33")] == ["<pad>", "É", "Ñ"]
    assert json.loads((release / "coreml" / "config.json").read_text())["blank_id"] == 0


def test_a_tiny_parakeet_keeps_its_blank_and_agrees_with_torch_on_padded_input(tmp_path):
    base = save_parakeet(tmp_path / "base")
    (base / "LICENSE").write_text("CC BY 4.0\n")
    clip = speak("good morning", tmp_path / "speech.wav")
    recipe = {
        "checkpoint": save_lora(base, tmp_path / "lora", strength=0.1),
        "vocab": {"add_tokens": ["é"]},
        "coreml": {"convert": True, "windows": [1, 3], "audio": clip},
        "output": tmp_path / "release",
    }
    release = weightship.run(recipe).path
    bundle = release / "coreml"

    for name in ("vocabulary", "preprocessor", "values", "transcripts"):
        assert checks_of(release)[f"coreml-{name}"]["status"] == "passed"
    assert json.loads((bundle / "config.json").read_text())["blank_id"] == 28
    assert [*json.loads((bundle / "vocab.json").read_text()).values()][28:] == ["<pad>", "é"]
    assert (bundle / "LICENSE").is_file()

    audio = read_clip(str(clip)).resampled(16000)
    features = transformers.AutoFeatureExtractor.from_pretrained(release)(
        audio, sampling_rate=16000, return_tensors="pt"
    )
    with torch.no_grad():
        logits = transformers.AutoModelForCTC.from_pretrained(release)(**features).logits
    found = best_classes(bundle, audio)
    assert len(found) >= logits.shape[1] - 1
    assert found == logits[0, : len(found)].argmax(1).tolist()


def test_bundle_carries_nothing_private(bundle, tmp_path):
    for name in ("license_key.env", "Encoder.mlpackage/notes.txt", "Preprocessor.mlpackage/a.log"):
        (bundle / name).write_text("hf_private")
    recipe = {"coreml": {"source": bundle}, "output": tmp_path / "out"}
    (bundle / "NOTICE").symlink_to(shutil.copy(bundle / "license_key.env", tmp_path))
    with pytest.raises(weightship.InputError, match="NOTICE -> "):
        weightship.run(recipe)
    (bundle / "NOTICE").unlink()
    for path in filter(Path.is_file, weightship.run(recipe).path.rglob("*")):
        assert b"hf_private" not in path.read_bytes()
        assert tmp_path.name.encode() not in path.read_bytes()
