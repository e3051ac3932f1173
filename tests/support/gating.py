"""A real training that overfits, and a recipe that gates its checkpoints."""

import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

WORDS = "red green blue small large round cat dog bird tree river stone".split()
# By loss on the held-out chats, from the best to the worst: BEST, EARLY, OVERFITTED, the base.
EARLY, BEST, OVERFITTED = 10, 20, 60


def chats(count, seed):
    draw = random.Random(seed)
    return [
        [
            {"role": "user", "content": f"say {draw.choice(WORDS)}"},
            {"role": "assistant", "content": " ".join(draw.choices(WORDS, k=draw.randint(2, 5)))},
        ]
        for _ in range(count)
    ]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def labelled(tokenizer, chat):
    """As a trainer masks a prompt."""
    prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(chat)["input_ids"]
    return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}


@dataclass(frozen=True)
class Training:
    folder: Path
    eval_losses: dict[int, float]

    def checkpoint(self, step):
        return self.folder / "run" / f"checkpoint-{step}"


@pytest.fixture(scope="session")
def training(tmp_path_factory):
    import tiny
    import transformers

    folder = tmp_path_factory.mktemp("training")
    tokenizer, held_out = tiny.tokenizer(), chats(40, seed=1)
    write_lines(folder / "heldout.jsonl", [{"messages": chat} for chat in held_out])
    arguments = transformers.TrainingArguments(
        str(folder / "run"), use_cpu=True, disable_tqdm=True, max_steps=OVERFITTED,
        learning_rate=1e-2, lr_scheduler_type="constant", per_device_train_batch_size=6,
        per_device_eval_batch_size=len(held_out), eval_strategy="steps", eval_steps=10,
        save_steps=10, logging_steps=2, save_only_model=True,
    )  # fmt: skip
    trainer = transformers.Trainer(
        tiny.load(tiny.save_base(folder / "base")),
        arguments,
        transformers.DataCollatorForSeq2Seq(tokenizer),
        [labelled(tokenizer, chat) for chat in chats(6, seed=0)],
        [labelled(tokenizer, chat) for chat in held_out],
        processing_class=tokenizer,
    )
    trainer.train()
    losses = {e["step"]: e["eval_loss"] for e in trainer.state.log_history if "eval_loss" in e}
    assert losses[BEST] < losses[EARLY] < losses[OVERFITTED], losses
    return Training(folder, losses)


@dataclass(frozen=True)
class Project:
    """A recipe's file, with its own copy of the held-out chats."""

    folder: Path
    training: Training

    @property
    def recipe(self):
        return self.folder / "release.yaml"

    @property
    def latest(self):
        return self.folder / "releases" / "latest"

    def write(self, step, **keys):
        recipe = {
            "name": "chat",
            "checkpoint": str(self.training.checkpoint(step)),
            "verify": {"behaviour": False},
            "evaluate": {"dataset": "heldout.jsonl", "prompts": []},
            "output": "releases/{id}",
            "latest": "releases/latest",
        }
        self.recipe.write_text(yaml.safe_dump(recipe | keys))
        return self.recipe

    def run(self, step, **keys):
        import weightship

        return weightship.run(self.write(step, **keys))

    def cli(self, *words):
        from click.testing import CliRunner

        from weightship.cli import commands

        return CliRunner().invoke(commands, list(map(str, words)), catch_exceptions=False)

    def live_step(self):
        return json.loads((self.latest / "release.json").read_text())["origin"]["step"]


@pytest.fixture
def project(training, tmp_path, monkeypatch):
    shutil.copy(training.folder / "heldout.jsonl", tmp_path)
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, training)
