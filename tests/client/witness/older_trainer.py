"""Trains a LoRA on FOLDER/base for each folder, under transformers 4.57 and without weightship."""

import json
import sys
from pathlib import Path

import peft
import transformers

sys.modules["weightship"] = None  # Any import of it fails.

from weightship_client import WitnessCallback  # noqa: E402

assert transformers.__version__.startswith("4.57.")
IDS = list(range(3, 30))

for folder in map(Path, sys.argv[1:]):
    name = json.loads((folder / "base/config.json").read_text())["architectures"][0]
    base = getattr(transformers, name).from_pretrained(folder / "base")
    lora = peft.LoraConfig(r=4, lora_alpha=8, target_modules=r"(?!.*vision).*[qv]_proj")
    arguments = transformers.TrainingArguments(
        str(folder / "run"), max_steps=2, save_steps=2, learning_rate=1e-2, use_cpu=True,
        report_to=[], remove_unused_columns=False,
    )  # fmt: skip
    transformers.Trainer(
        peft.get_peft_model(base, lora),
        arguments,
        train_dataset=[{"input_ids": IDS, "labels": IDS}] * 4,
        processing_class=transformers.AutoTokenizer.from_pretrained(folder / "base"),
        callbacks=[WitnessCallback()],
    ).train()
