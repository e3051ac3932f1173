"""Writes home-0.2.0.tar.xz, and in home-0.2.0.json what that version says about it.

The files show what users have stored, so only 0.2.0 (commit 672c38c) may write them:

    PYTHONPATH=CHECKOUT/src:CHECKOUT/tests python tests/compatibility/write_home.py
"""

import contextlib
import json
import os
import tempfile
from pathlib import Path

import gating
import peft
import stored_home
import tiny
import transformers
from stored_home import cli

import weightship

CHAT = """\
name: chat
checkpoint: runs/chat/checkpoint-*
evaluate: {dataset: heldout.jsonl, prompts: [say red]}
dataset: heldout.jsonl
output: releases/{name}/{id}
latest: releases/{name}/latest
keep: 5
"""
LORA = """\
name: lora
checkpoint: runs/lora/checkpoint-*
pick: best
output: releases/{name}/{id}
latest: releases/{name}/latest
"""


class SaveAt(transformers.TrainerCallback):
    def __init__(self, steps):
        self.steps = steps

    def on_step_end(self, args, state, control, **_):
        control.should_save = control.should_evaluate = state.global_step in self.steps


def train(model, folder, steps, learning_rate):
    """Overfits six chats, so that the last checkpoint is worse than the one before it."""
    tokenizer = tiny.tokenizer()
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, disable_tqdm=True, max_steps=steps[-1], save_only_model=True,
        learning_rate=learning_rate, lr_scheduler_type="constant", logging_steps=4,
        eval_strategy="steps", eval_steps=1000, metric_for_best_model="loss",
    )  # fmt: skip
    transformers.Trainer(
        model,
        arguments,
        transformers.DataCollatorForSeq2Seq(tokenizer),
        [gating.labelled(tokenizer, chat) for chat in gating.chats(6, seed=0)],
        [gating.labelled(tokenizer, chat) for chat in gating.chats(12, seed=1)],
        processing_class=tokenizer,
        callbacks=[SaveAt(steps), weightship.WitnessCallback()],
    ).train()


def run(recipe, step, *options, status=0):
    checkpoint = f"checkpoint=runs/{Path(recipe).stem}/checkpoint-{step}"
    return cli("run", recipe, "--direct", "--set", checkpoint, *options, status=status)


def build():
    tiny.save_base(Path("base"), tiny.llama(hidden_size=16, num_hidden_layers=1))
    held_out = [{"messages": chat} for chat in gating.chats(12, seed=1)]
    gating.write_lines(Path("heldout.jsonl"), held_out)
    Path("chat.yaml").write_text(CHAT)
    Path("lora.yaml").write_text(LORA)

    train(tiny.load(Path("base")), "runs/chat", (4, 8, 12, 16, 60), 2e-2)
    run("chat.yaml", 4)
    run("chat.yaml", 8)
    cli("rollback", "chat.yaml", "--reason", "answers in French")
    run("chat.yaml", 12, "--no-promote")
    cli("promote", "checkpoint-12", "--recipe", "chat.yaml", "--reason", "approved")
    run("chat.yaml", 60, status=3)  # Held. checkpoint-16, the best, is left for the tests.

    lora = peft.LoraConfig(r=8, lora_alpha=32, target_modules=[*tiny.PROJECTIONS, "lm_head"])
    train(peft.get_peft_model(tiny.load(Path("base")), lora), "runs/lora", (16, 80), 2e-2)
    run("lora.yaml", 80, "--set", "pick=newest", "--promote")
    cli("run", "lora.yaml", "--direct")


@contextlib.contextmanager
def new_folder():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield Path.cwd()


def answers():
    with new_folder() as home:
        stored_home.unpack(home)
        lists = {recipe: stored_home.listed(recipe) for recipe in stored_home.RECIPES}
        ids = [each["id"] for releases in lists.values() for each in releases.values()]
        found = {"list": lists, "show": {each: stored_home.shown(each) for each in ids}}
    for name, commands in stored_home.MOVES.items():
        with new_folder() as home:
            stored_home.unpack(home)
            for words in commands:
                cli(*words)
            found[name] = stored_home.situation()
    return found


if __name__ == "__main__":
    os.environ["LOGNAME"] = "deploy"
    with new_folder() as home:
        build()
        stored_home.pack(home)
    stored_home.ANSWERS.write_text(json.dumps(answers(), indent=1) + "\n")
