"""The manual's recipes, against the real Ollama and the real vLLM."""

import json
import os
import re
import shutil

import families
import httpx
import peft
import pytest
import tiny
import transformers
import vllm_server
import yaml
from gating import chats, labelled

import weightship
from stress.kills.registries import LIVE, mock_hub
from tests.targets.gguf import kit
from tests.test_docs import ROOT, blocks
from weightship.release.destinations.lookup import history_at
from weightship.targets.gguf import modelfile

pytestmark = pytest.mark.slow


def manuals_recipe(word, url):
    """The recipe of docs/rollout.md that has this word, aimed at the test's own server."""
    (text,) = (each for each in blocks(ROOT / "docs/rollout.md", "yaml") if word in each)
    recipe = yaml.safe_load(re.sub(r"http://127\.0\.0\.1:\d+", url, text))
    assert recipe["rollout"]["server"] == url
    return recipe


def test_the_ollama_recipe_follows_runs_and_a_rollback(tmp_path, monkeypatch):
    kit.llama_cpp()
    kit.fork_workers(monkeypatch)
    monkeypatch.setenv("PATH", f"{kit.ollama().parent}{os.pathsep}{os.environ['PATH']}")
    # On a busy machine, Ollama's threads spend minutes spinning for each other.
    parameters = modelfile.modelfile_parameters
    monkeypatch.setattr(
        modelfile, "modelfile_parameters", lambda *given: [*parameters(*given), ("num_thread", 1)]
    )
    base, recipe = kit.save_model_to_serve(tmp_path / "base"), tmp_path / "chat.yaml"
    with kit.ollama_server(tmp_path / "home") as (url, _):
        monkeypatch.setenv("OLLAMA_HOST", url)
        recipe.write_text(yaml.safe_dump(manuals_recipe("ollama create", url)))
        releases = []
        for step in (1, 2):
            tiny.save_adapter(tmp_path / f"runs/chat/checkpoint-{step}", base, size=0.03, seed=step)
            releases.append(weightship.run(recipe))
            assert releases[-1].rollout.outcome == "proven"
        assert weightship.rollback(recipe).rollout.outcome == "proven"
        with pytest.raises(weightship.CheckFailed, match="does not answer like"):
            weightship.verify(releases[1], server=url)


def train_adapter(base, folder):
    """Saves checkpoint-4, -8 and -12."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    transformers.set_seed(0)
    config = peft.LoraConfig(r=8, target_modules=tiny.PROJECTIONS, task_type="CAUSAL_LM")
    arguments = transformers.TrainingArguments(
        str(folder), use_cpu=True, disable_tqdm=True, max_steps=12, save_steps=4,
        learning_rate=1e-2, lr_scheduler_type="constant", per_device_train_batch_size=4,
        save_only_model=True,
    )  # fmt: skip
    transformers.Trainer(
        peft.get_peft_model(families.load(base), config),
        arguments,
        transformers.DataCollatorForSeq2Seq(tokenizer),
        [labelled(tokenizer, chat) for chat in chats(8, seed=0)],
        processing_class=tokenizer,
    ).train()


@pytest.mark.xdist_group("vllm")
def test_a_vllm_that_keeps_the_old_weights_leaves_the_old_release_live_everywhere(tmp_path):
    vllm_server.require()
    base, recipe = families.save_base(tmp_path / "base", "qwen3"), tmp_path / "chat.yaml"
    train_adapter(base, tmp_path / "training")
    link = tmp_path / "releases/latest"

    def release(step):
        name = f"checkpoint-{step}"
        shutil.copytree(tmp_path / "training" / name, tmp_path / "runs/chat" / name)
        recipe.write_text(yaml.safe_dump(settings))
        return weightship.run(recipe)

    environment = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with (
        vllm_server.serving(base, "--enable-lora", environment=environment) as url,
        mock_hub() as hub,
    ):
        settings = manuals_recipe("load_lora_adapter", url) | {"push": hub.renew()}
        assert release(4).rollout.outcome == "proven"
        old = release(8)
        assert old.rollout.outcome == "proven"

        # vLLM refuses to load a name that it has, and without -f curl takes that for a success.
        body = settings["rollout"]["command"][-1]
        careless = ["curl", "-sS", f"{url}/v1/load_lora_adapter", "--json", body]
        settings["rollout"] |= {"command": careless, "timeout": 1}
        with pytest.raises(weightship.CheckFailed, match=r"(?s)ran another model.*went back"):
            release(12)

        assert link.resolve() == old.path.resolve()
        assert json.loads(hub.read().releases[LIVE]["release.json"])["id"] == old.id
        models = httpx.get(f"{url}/v1/models", trust_env=False).json()["data"]
        assert [each["root"] for each in models if each["id"] == "chat"] == [str(link.resolve())]
        weightship.verify(link, server=url, model="chat")
    moves = [(move.kind, move.rollout.outcome) for move in history_at(str(link))]
    assert moves[-2:] == [("newer", "failed"), ("reverted", "proven")]
