"""Sound files of each kind, for the fuzzer to damage. A sample is a folder: path to content."""

import argparse
import dataclasses
import gzip
import json
import pickle
import tarfile
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tiny
import torch
import yaml
from safetensors.torch import save

from tests.checkpoints.formats import hct_files

Sample = dict[str, bytes]

ZERO_ARCHIVE = Path(tiny.__file__).parents[1] / "checkpoints/formats/zero_checkpoints.tar.xz"
VOCAB = {"add_tokens": ["<laugh>"], "pad_to_multiple": 8, "eos_token": "<|speech_end|>"}
RECIPE = {
    "name": "tts",
    "checkpoint": ["runs/*/checkpoint_*.pt", "~/other"],
    "state_key": "model",
    "base": "./base",
    "fill_missing_from_base": False,
    "lora": {"merge": "auto", "adapters": [{"path": "./style", "weight": 0.5}], "alpha": 8},
    "vocab": VOCAB | {"describe": {"<laugh>": "ha"}, "chat_template": "chat.jinja"},
    "serving": {"dtype": "bf16", "max_shard_size": "5GB"},
    "coreml": {"convert": True, "windows": [5, 15], "files": {"encoder": "E.mlpackage"}},
    "verify": {"behaviour": True, "prompts": ["Hello"]},
    "dataset": "train.jsonl",
    "sign": {"private_key": "key.pem"},
    "output": "releases/{name}/{id}",
    "latest": "releases/{name}/latest",
    "keep": 5,
    "schedule": {"cron": "0 3 * * 1-5", "timezone": "Europe/Berlin"},
}
_CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
RECORDS = (
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "<laugh> é"}]},
    {"instruction": "Add", "input": "1, 2", "output": "3", "history": [["a", "b"]], "system": "s"},
    {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Add"}]},
            {"role": "assistant", "content": None, "tool_calls": [_CALL]},
            {"role": "tool", "content": [{"type": "text", "text": "3"}]},
            {"role": "assistant", "content": [{"type": "text", "text": "It is 3"}]},
        ],
        "tools": [_CALL],
    },
)


def files_in(folder: Path) -> Sample:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def _tensors() -> dict[str, torch.Tensor]:
    grid = torch.arange(24.0).reshape(4, 6)
    return {
        "layer.weight": grid,
        "layer.bias": grid[0].bfloat16(),
        "norm.steps": torch.tensor(3),
        "mask": grid > 5,
        "empty": torch.zeros(0, 3),
    }


def safetensors_files(scratch: Path) -> list[Sample]:
    return [{"model.safetensors": save(_tensors(), {"format": "pt"})}]


def torch_files(scratch: Path) -> list[Sample]:
    weights = _tensors()
    grid = weights["layer.weight"]
    weights |= {"turned": grid.T, "cut": grid[1:, ::2], "learnt": torch.nn.Parameter(grid)}
    trainer = {"model": weights, "optimizer": {"state": {0: {"exp_avg": grid + 1}}}, "step": 1}
    lightning = {"state_dict": weights, "hyper_parameters": argparse.Namespace(rate=0.1)}
    samples = []
    for state in (weights, trainer, lightning):
        for is_zip in (True, False):
            torch.save(state, scratch / "saved.pt", _use_new_zipfile_serialization=is_zip)
            samples.append({"pytorch_model.bin": (scratch / "saved.pt").read_bytes()})
    return samples


def distributed_checkpoints(scratch: Path) -> list[Sample]:
    """Saved by one process; then two tensors are relabelled as the halves of one."""
    import torch.distributed.checkpoint as dcp

    halves = {"first": torch.ones(4, 6), "second": torch.zeros(4, 6)}
    with warnings.catch_warnings(action="ignore"):
        dcp.save({"model": _tensors() | halves, "step": 1}, checkpoint_id=scratch, no_dist=True)
    samples = []
    for corner, shape in (((4, 0), (8, 6)), ((0, 6), (4, 12))):
        sample, corner = files_in(scratch), torch.Size(corner)
        saved = pickle.loads(sample[".metadata"])
        saved.storage_meta = None  # Its path and random id would make each run's inputs differ.
        (chunk,) = saved.state_dict_metadata.pop("model.second").chunks
        whole = saved.state_dict_metadata["model.first"]
        whole.size = torch.Size(shape)
        whole.chunks.append(dataclasses.replace(chunk, offsets=corner))
        index = next(index for index in saved.storage_data if index.fqn == "model.second")
        saved.storage_data[type(index)("model.first", corner)] = saved.storage_data.pop(index)
        samples.append(sample | {".metadata": pickle.dumps(saved)})
    return samples


def zero_checkpoints(scratch: Path) -> list[Sample]:
    with tarfile.open(ZERO_ARCHIVE) as archive:
        archive.extractall(scratch, filter="data")
    cases = ("stage2", "stage2-lora", "stage3-bf16", "stage3-lora")
    return [files_in(scratch / case / "checkpoint") for case in cases]


def hct_folders(scratch: Path) -> list[Sample]:
    manifest = json.dumps({"a.weight": {"file": "a_weight.hct", "shape": [7, 13]}}).encode()
    contents = [content for content, _ in hct_files.every_layout().values()]
    return [
        {"a_weight.hct": c} | extra for c in contents for extra in ({}, {"manifest.json": manifest})
    ]


def hct_fragments() -> list[tuple[list[bytes], int]]:
    """The bodies of each fragment layout, before their hashes are taken, and its encoding."""
    generator = np.random.default_rng(0)
    matrix = generator.normal(size=(7, 13)).astype(np.float32)
    return [
        (hct_files.largest_coefficients(matrix)[0], 0),
        (hct_files.interleaved(matrix), 0),
        (hct_files.permuted(matrix), 0),
        (hct_files.pairs(matrix), 0),
        (hct_files.low_rank(7, 13, generator)[0], 2),
        (hct_files.raw(matrix), 2),
    ]


def coreml_packages(scratch: Path) -> list[Sample]:
    from tests.targets.coreml.packages import save_encoder

    return [files_in(save_encoder(scratch / "Encoder.mlpackage"))]


def model_folders(scratch: Path) -> list[Sample]:
    """A sharded `base`, with an adapter or a trainer's file as `checkpoint`."""
    base = tiny.save_base(scratch / "base", tiny.llama(num_hidden_layers=1), max_shard_size="50KB")
    tiny.save_adapter(scratch / "checkpoint", base, rank_pattern={"q_proj": 2})
    with_adapter = files_in(scratch)
    del with_adapter["checkpoint/README.md"]

    trainer = scratch / "trainer"
    tiny.tokenizer().save_pretrained(trainer)
    live = tiny.adapt(tiny.load(base))
    torch.save({"model": live.state_dict()}, trainer / "checkpoint_1.pt")
    settings = {
        "modeling": {"parameters": {"model_name": "./base"}},
        "training": {"precision": "fp32"},
        "lora": {"r": 4, "lora_alpha": 8, "target_modules": tiny.PROJECTIONS, "bias": "none"},
    }
    (trainer / "training_config.json").write_text(json.dumps(settings))
    with_trainer = {f"base/{name}": content for name, content in files_in(base).items()}
    with_trainer |= {f"checkpoint/{name}": content for name, content in files_in(trainer).items()}
    return [with_adapter, with_adapter, with_trainer]


def releases(scratch: Path) -> list[Sample]:
    base = tiny.save_base(scratch / "base", tiny.llama(num_hidden_layers=1))
    tiny.save_adapter(scratch / "adapter", base)
    merged = {"vocab": VOCAB, "serving": {"max_shard_size": "50KB"}}
    samples = []
    for name, recipe in (("merged", merged), ("unmerged", {"lora": {"merge": False}})):
        tiny.release(scratch / "adapter", scratch / name, verify={"behaviour": False}, **recipe)
        samples.append(files_in(scratch / name))
    return samples


def recipes(scratch: Path) -> list[Sample]:
    derive = {"coreml": {"source": "bundle", "drop_outputs": ["proj"]}, "output": "out"}
    return [
        {"recipe.yaml": yaml.safe_dump(recipe, default_flow_style=style).encode()}
        for recipe in (RECIPE, derive | {"schedule": "*/5 0 L 1,2 *"})
        for style in (False, None)
    ]


def datasets(scratch: Path) -> list[Sample]:
    lines = "\n".join(map(json.dumps, RECORDS)).encode()
    samples = [
        {"data.jsonl": lines},
        {"data.json": json.dumps(RECORDS, indent=1).encode()},
        {"data.jsonl.gz": gzip.compress(lines, mtime=0)},
    ]
    for record in RECORDS:
        pq.write_table(pa.Table.from_pylist([record] * 3), scratch / "data.parquet")
        samples.append(files_in(scratch))
    return samples
