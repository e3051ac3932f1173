"""Checkpoints with a witness, and what a release says of it."""

import hashlib
import itertools
import json
import zlib

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import weightship

_NUMBERS = itertools.count()


def witnessed_adapter(root, dtype=torch.float32, base=None, size=0.01, **settings):
    """Leaves root/base and root/adapter, and returns the live model."""
    base = base or tiny.llama(dtype)
    tiny.save_base(root / "base", base)
    model = type(base).from_pretrained(root / "base", dtype=dtype)
    live = tiny.adapt(model, size, **settings).train()
    save(live, root / "adapter")
    return live


def save(live, folder, tokenizer=None, **options):
    live.save_pretrained(folder)
    if not isinstance(live, peft.PeftModel):
        tiny.tokenizer().save_pretrained(folder)
    assert weightship.record_witness(live, tokenizer or tiny.tokenizer(), folder, **options)
    return folder


def checks_of(release):
    return {check.name: check for check in release.checks}


def proven(checkpoint, **recipe):
    """Releases beside the checkpoint. Returns the witness check's words, and the folder."""
    recipe = {"verify": {"witness": "required"}} | recipe
    release = tiny.release(checkpoint, checkpoint.parent / f"proven {next(_NUMBERS)}", **recipe)
    checks = checks_of(release)
    assert checks["witness"].status == "passed"
    assert "witness, the rest" not in checks, checks["witness, the rest"]
    return checks["witness"].detail, release.path


def refusal(checkpoint, kind=weightship.CheckFailed, **recipe):
    """Why a release is stopped, under the default settings."""
    output = checkpoint.parent / "refused"
    with pytest.raises(kind) as stopped:
        tiny.release(checkpoint, output, **recipe)
    assert not output.exists()
    return str(stopped.value)


def rewrite(path, edit, version="1"):
    record = json.loads(zlib.decompress(load_file(path)["record"].numpy().tobytes()))
    write_record(path, edit(record), version)


def write_record(path, record, version="1"):
    """Replaces the record, and makes the checksum fit."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    packed = zlib.compress(record if isinstance(record, bytes) else json.dumps(record).encode())
    digest = hashlib.sha256(packed + tensors["values"].numpy().tobytes()).hexdigest()
    tensors["record"] = torch.frombuffer(bytearray(packed), dtype=torch.uint8)
    save_file(tensors, path, {"witness": version, "sha256": digest})


def train(model, folder, callbacks=(), steps=4, **settings):
    """With a Trainer that saves every second step. Returns the losses."""
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=steps, save_steps=2, logging_steps=1, learning_rate=1e-3,
        per_device_train_batch_size=2, use_cpu=True, disable_tqdm=True, report_to=[],
        remove_unused_columns=False, **settings,
    )  # fmt: skip
    rows = [{"input_ids": ids, "labels": ids} for ids in tiny.IDS.tolist()] * steps
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, processing_class=tiny.tokenizer(),
        callbacks=list(callbacks),
    )  # fmt: skip
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
