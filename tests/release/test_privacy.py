"""A release says nothing of the machine that made it, and has a model card of its own."""

import json
import re
import sys

import peft
import pytest
import tiny
import torch
import transformers
from huggingface_hub import ModelCard

import weightship


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("merge", [True, False])
def test_no_absolute_path_anywhere(merge, adapter, base, tmp_path):
    (tmp_path / "chat.jinja").write_text(tiny.CHAT)
    (tmp_path / "data.jsonl").write_text('{"instruction": "Hello", "output": "Hi"}\n')
    tiny.edit_json(base / "config.json", _name_or_path=str(base), hub_token="hf_private")
    release = tiny.release(
        adapter, tmp_path / "out/{id}", base=base, latest=tmp_path / "out/latest",
        lora={"merge": merge}, dataset=tmp_path / "data.jsonl",
        vocab={"chat_template": tmp_path / "chat.jinja", "add_tokens": ["/no/think"]},
    )  # fmt: skip
    assert tmp_path.name.encode() not in everything_in(release.path)
    assert b"hf_private" not in everything_in(release.path)
    record = tiny.read_json(release.path / "release.json")
    assert record["recipe"]["vocab"]["add_tokens"] == ["/no/think"]
    assert [each["location"] for each in record["inputs"]] == ["adapter", "base"]
    assert release.checkpoint == str(adapter)


def test_prompts_and_the_gates_command_are_withheld(adapter, tmp_path):
    command = [sys.executable, "-c", "print('{\"acc\": 1}')", "{model}", "--api-key=hunter2"]
    recipe = {
        "checkpoint": str(adapter),
        "output": "out/{id}",
        "verify": {"prompts": ["Dear Initech"]},
        "evaluate": {"command": command, "metrics": {"acc": "higher"}, "prompts": ["Dear Globex"]},
    }
    (tmp_path / "r.yaml").write_text(json.dumps(recipe))
    release = weightship.run(tmp_path / "r.yaml")
    assert release.evaluation
    assert not re.search(b"Initech|Globex|hunter2", everything_in(release.path))


def test_trainers_config_is_carried_without_its_paths_and_keys(base, tmp_path, out):
    file = tiny.save_trainer_file(tmp_path / "run", tiny.load(base), base)
    secrets = dict.fromkeys(["wandb_key", "aws_secret_access_key", "hfToken"], "private")
    secrets |= {"data": "postgres://bob:private@db", "command": ["train --hub_token private"]}
    tiny.edit_json(file.with_name("training_config.json"), logging=secrets)
    tiny.release(file, out)
    assert tiny.read_json(out / "training_config.json")["training"] == {"precision": "fp32"}
    assert not re.search(f"private|{tmp_path.name}".encode(), everything_in(out))


@pytest.mark.parametrize("merge", ["true", "false"])
def test_variables_stay_unexpanded(merge, tmp_path, monkeypatch):
    base = tiny.save_base(tmp_path / "models/initech-llama")
    tiny.save_adapter(tmp_path / "runs/globex/checkpoint-3", base)
    values = {"BASE": base, "CUSTOMER": "globex", "LIVE": tmp_path / "umbrella"}
    for name, value in values.items():
        monkeypatch.setenv(name, str(value))
    (tmp_path / "r.yaml").write_text(
        "checkpoint: runs/${CUSTOMER}/checkpoint-*\nbase: ${BASE}\noutput: out/{id}\n"
        f"latest: ${{LIVE}}/latest\nlora: {{merge: {merge}}}\nrequire_approval: true\n"
    )
    release = weightship.run(tmp_path / "r.yaml")
    assert not re.search(b"initech|globex|umbrella", everything_in(release.path))
    assert release.manifest.origin.location == "runs/${CUSTOMER}/checkpoint-3"
    command = re.search("`weightship (promote .*)`", "\n".join(release.notes))[1]
    assert tiny.cli(*command.split()).returncode == 0
    assert (tmp_path / "umbrella/latest").resolve() == release.path


@pytest.mark.parametrize("merge", [True, False])
def test_model_cards_own_code_loads_the_trained_model(
    merge, hub, adapter, base, live, out, monkeypatch
):
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\nfrom_pretrained('untuned')")
    (base / "LICENSE").write_text("Apache")
    hub.add("acme/tiny", base)
    tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path="acme/tiny")
    release = tiny.release(adapter, out, name="chat", lora={"merge": merge})
    card = ModelCard.load(out / "README.md")
    assert (card.data.license, card.data.base_model) == ("apache-2.0", "acme/tiny")
    assert "untuned" not in card.text
    for word in ("# chat", release.id, "`LICENSE`", "behaviour end to end: passed"):
        assert word in card.text
    monkeypatch.chdir(out)
    names = {}
    exec(re.search("```python\n(.*?)```", card.text, re.DOTALL)[1], names)
    torch.testing.assert_close(tiny.logits(names["model"]), tiny.logits(live), atol=2e-4, rtol=0)
    assert names["tokenizer"].eos_token == "</s>"
    assert tiny.cli("verify", out).returncode == 0


def test_cards_code_loads_an_unmerged_classifier(base, tmp_path, out, monkeypatch):
    kind = transformers.LlamaForSequenceClassification
    live = tiny.adapt(kind.from_pretrained(base, num_labels=3), task_type="SEQ_CLS")
    live.save_pretrained(tmp_path / "run")
    tiny.release(tmp_path / "run", out, lora={"merge": False}, vocab={"add_tokens": ["<x>"]})
    code = re.search("```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code.replace('"."', repr(str(out))), names)
    torch.testing.assert_close(tiny.logits(names["model"]), tiny.logits(live))


def test_card_does_not_claim_a_check_that_did_not_run(adapter, out):
    tiny.release(adapter, out, verify={"behaviour": False})
    assert (
        "behaviour: not run (the recipe sets verify.behaviour: false)"
        in (out / "README.md").read_text()
    )


@pytest.mark.parametrize("named_by", ["adapter", "recipe", "nothing"])
def test_unmerged_adapter_keeps_its_bases_revision(
    named_by, hub, adapter, base, live, tmp_path, out
):
    hub.add("acme/tiny", base, revision="main" if named_by == "nothing" else "v1")
    revision = "v1" if named_by == "adapter" else None
    config = adapter / "adapter_config.json"
    tiny.edit_json(config, base_model_name_or_path="acme/tiny", revision=revision)
    recipe = {"base": "acme/tiny@v1"} if named_by == "recipe" else {}
    tiny.release(adapter, out, lora={"merge": False}, **recipe)
    hub.add("acme/tiny", tiny.save_base(tmp_path / "newer", tiny.llama(seed=5)))
    served = peft.AutoPeftModel.from_pretrained(out)
    torch.testing.assert_close(tiny.logits(served), tiny.logits(live))
    assert json.loads((out / "adapter_config.json").read_text())["revision"]
