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
    assert result.stderr == f"Error: {tmp_path}/nowhere does not exist.\n"


def run_python(program, *arguments):
    return subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)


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


def test_a_release_does_not_wait_for_scipy(adapter, out, tmp_path):
    (tmp_path / "r.yaml").write_text(f"checkpoint: {adapter}\noutput: {out}\n")
    modules = imported_by("run", tmp_path / "r.yaml", "--direct")
    assert "transformers.loss" in modules
    assert "scipy.optimize" not in modules


@pytest.fixture
def dry_run(adapter, out, tmp_path):
    (tmp_path / "r.yaml").write_text(f"checkpoint: {adapter}\noutput: {out}\n")
    return "run", tmp_path / "r.yaml", "--direct", "--dry-run"


def test_a_release_reads_the_source_of_transformers_models_once(dry_run):
    program = (
        "import sys; opened = [];"
        "sys.addaudithook(lambda event, given: event == 'open' and opened.append(str(given[0])));"
        "from weightship.cli import commands;"
        "commands.main(sys.argv[1:], standalone_mode=False);"
        "print(sum(path.endswith('modeling_bert.py') for path in opened))"
    )
    assert run_python(program, *dry_run).splitlines()[-1] == "1"


LOAD = "from weightship.model.library_loading import load_libraries; load_libraries();"


def test_transformers_lists_the_same_names_when_loaded_quickly():
    names = (
        "import transformers as t, transformers.models as m, transformers.modeling_utils;"
        "print([sorted(each._class_to_module.items()) for each in (t, m)]);"
        "print(t.utils.import_utils.fetch__all__.__qualname__)"
    )
    found = run_python(LOAD + names)
    assert "LlamaForCausalLM" in found
    assert found == run_python(names)


def test_transformers_splits_only_the_ends_of_its_files_into_lines():
    program = (
        "import sys, torch; sources = [];"
        "sys.settrace(lambda frame, *_: sources.append(frame.f_locals['file_content'])"
        " if frame.f_code.co_name == 'fetch__all__' else None);"
        f"{LOAD}"
        "print([any(text in source for source in sources) for text in sys.argv[1:]])"
    )
    assert run_python(program, '"BertLayer"', "class BertLayer(") == "[True, False]\n"


def test_scipy_still_serves_those_who_call_it_later():
    program = (
        f"{LOAD}"
        "from transformers.loss.loss_for_object_detection import linear_sum_assignment;"
        "print(linear_sum_assignment([[9, 1], [1, 9]])[1]);"
        "from scipy.optimize import minimize"
    )
    assert run_python(program) == "[1 0]\n"


def test_a_release_does_not_search_its_modules_for_the_source_of_operators(dry_run):
    program = (
        "import inspect, sys; from weightship.cli import commands;"
        "commands.main(sys.argv[1:], standalone_mode=False);"
        "searched = inspect.modulesbyfile.values();"
        "print('peft' in sys.modules, 'torch' in searched, inspect.getmodule.__module__)"
    )
    assert run_python(program, *dry_run).splitlines()[-1] == "True False inspect"
