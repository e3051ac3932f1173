import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from click.testing import CliRunner

from weightship.cli import commands

CONFIGS = Path(__file__).parents[2] / "configs"
SOUNDS = (
    "breathe burp chew clear_throat cough cry gasp grunt hiccup laugh moan pant scream sigh sing "
    "slurp sneeze sniff snort whistle yawn"
).split()


def invoke(*arguments):
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def trainer_file(base, live, tmp_path):
    lora = {"r": 4, "lora_alpha": 8, "target_modules": tiny.PROJECTIONS, "bias": "none"}
    return tiny.save_trainer_file(tmp_path / "runs/tts", live, base, lora=lora)


def assert_is_tts_release(folder, live):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.convert_ids_to_tokens(range(260, 281)) == [f"<{sound}>" for sound in SOUNDS]
    assert (len(tokenizer), tokenizer.eos_token) == (320, "<|speech_end|>")
    tiny.assert_same_logits(folder, live)


def test_convert_with_every_flag(trainer_file, live):
    flags = ["--merge_lora", "--add_missing_nonverbal_tokens=true", "--direct"]
    invoke("convert", f"--checkpoint_path={trainer_file}", *flags)
    assert_is_tts_release(trainer_file.parent / "serving/checkpoint_7", live)
    assert "Up to date" in invoke("convert", "--checkpoint_path", trainer_file, *flags)


@pytest.mark.parametrize(
    ("flags", "eos"),
    [([], 3), (["--noupdate_eos_token"], 2), (["-update_eos_token=false", "--merge_lora=0"], 2)],
)
def test_convert_defaults_keep_the_adapter(flags, eos, trainer_file, out):
    invoke("convert", "--checkpoint_path", trainer_file, "--output_path", out, "--direct", *flags)
    assert (out / "adapter_model.safetensors").exists()
    assert transformers.AutoTokenizer.from_pretrained(out).eos_token_id == eos


def copy_of(config, tmp_path):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / config).write_text((CONFIGS / config).read_text())
    return tmp_path / "configs" / config


def test_tts_recipe(trainer_file, live, tmp_path):
    report = json.loads(invoke("run", copy_of("tts.yaml", tmp_path), "--direct", "--json"))
    assert report["status"] == "published"
    assert_is_tts_release(tmp_path / "releases/tts/latest", live)


def test_chat_recipe(adapter, live, tmp_path):
    (tmp_path / "runs/chat").mkdir(parents=True)
    adapter.rename(tmp_path / "runs/chat/checkpoint-30")
    summary = invoke("run", copy_of("chat-lora.yaml", tmp_path), "--direct")
    assert "passed   behaviour per module" in summary
    tiny.assert_same_logits(tmp_path / "releases/chat-lora/latest", live)


@pytest.mark.parametrize("kind", ["adapter", "base", "trainer_file"])
def test_init_writes_a_recipe_that_runs(kind, request, tmp_path, monkeypatch):
    checkpoint = request.getfixturevalue(kind)
    monkeypatch.chdir(tmp_path)
    assert "weightship run release.yaml" in invoke("init", checkpoint)
    assert "Published" in invoke("run", "release.yaml", "--direct")
    assert tiny.cli("init", checkpoint, cwd=tmp_path).returncode == 2


def test_init_says_what_it_cannot_know(live, tmp_path):
    torch.save(live.state_dict(), tmp_path / "state.pt")
    report = invoke("init", tmp_path / "state.pt", "--out", tmp_path / "r.yaml", "--json")
    assert json.loads(report)["to_fill_in"] == ["base", "lora.alpha"]


def test_bad_input_is_a_few_lines_and_exit_2(tmp_path):
    (tmp_path / "r.yaml").write_text("checkpoint: ./nowhere\noutput: out\n")
    result = tiny.cli("run", tmp_path / "r.yaml", "--direct", "--json")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.splitlines() == [
        f"Error: {tmp_path}/nowhere does not exist.",
        f"Relative paths start at the recipe's folder, {tmp_path}.",
    ]


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "weightship", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=True, env=os.environ)
    names = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    # What importlib.import_module loads is not listed, but a package's own imports are.
    return names | {name.rpartition(".")[0] for name in names}


def test_light_commands_import_neither_torch_nor_prefect(adapter, out, tmp_path):
    (tmp_path / "r.yaml").write_text(f"checkpoint: {adapter}\noutput: {out}\n")
    invoke("run", tmp_path / "r.yaml", "--direct")
    for arguments in (["--help"], ["verify", out], ["run", tmp_path / "r.yaml", "--direct"]):
        modules = imported_by(*arguments)
        assert "click" in modules
        assert not {"torch", "prefect"} & modules
