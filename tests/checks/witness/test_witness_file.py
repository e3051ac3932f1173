"""The witness as an input: how it is found, refused and recorded, and what a release claims."""

import hashlib
import json
import os
import random
import re
import resource
import shutil
import sys

import psutil
import pytest
import tiny
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

import weightship
from tests.checks.witness.witnessing import (
    checks_of,
    proven,
    refusal,
    rewrite,
    witnessed_adapter,
    write_record,
)
from weightship.cli import commands
from weightship.reports.runs import run_as_markdown

WITNESS = "witness.safetensors"
PROVEN = "Proven by its witness: it is the model in the trainer"
UNWITNESSED = "no witness ties that to the model that was trained"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    witnessed_adapter(root)
    return root / "adapter"


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "adapter")


def claims(release):
    said = CliRunner().invoke(commands, ["verify", str(release.path)], catch_exceptions=False)
    return [said.output, (release.path / "README.md").read_text(), run_as_markdown(release)]


def test_it_is_recorded_by_its_digest_and_changes_no_byte_of_the_model(adapter, tmp_path):
    release = tiny.release(adapter, tmp_path / "with")
    (record,) = (each for each in release.manifest.inputs if each.role == "witness")
    assert record.digest == hashlib.sha256((adapter / WITNESS).read_bytes()).hexdigest()
    assert not list(release.path.rglob("witness*"))
    assert str(tmp_path) not in (release.path / "release.json").read_text()
    assert all(PROVEN in claim for claim in claims(release))

    (adapter / WITNESS).unlink()
    without = tiny.release(adapter, tmp_path / "without")
    assert without.id == release.id
    assert "witness" not in checks_of(without)
    assert all(UNWITNESSED in claim and PROVEN not in claim for claim in claims(without))


def test_one_that_is_added_later_is_checked_before_it_counts(adapter, tmp_path):
    (adapter / WITNESS).rename(tmp_path / WITNESS)
    recipe = {"output": tmp_path / "releases/{id}", "latest": tmp_path / "latest"}
    tiny.release(adapter, **recipe)
    weightship.record_witness(tiny.llama(seed=3), None, adapter)
    with pytest.raises(weightship.CheckFailed):
        tiny.release(adapter, **recipe, overwrite=True)

    shutil.copy(tmp_path / WITNESS, adapter)
    with pytest.raises(weightship.InputError, match="without the checks"):
        tiny.release(adapter, **recipe)
    assert checks_of(tiny.release(adapter, **recipe, overwrite=True))["witness"].status == "passed"
    for mode in ("auto", "required", "off"):
        assert tiny.release(adapter, **recipe, verify={"witness": mode}).status == "up to date"


def test_required_refuses_without_one_before_any_work(adapter, tmp_path):
    (adapter / WITNESS).rename(tmp_path / "kept.safetensors")
    recipe = {"checkpoint": adapter, "output": tmp_path / "release"}
    with pytest.raises(weightship.InputError, match=f"has no {WITNESS}"):
        weightship.run(recipe | {"verify": {"witness": "required"}}, dry_run=True)
    proven(adapter, verify={"witness": tmp_path / "kept.safetensors"})


@pytest.mark.parametrize(
    ("verify", "words"),
    [
        ({"witness": "requierd"}, "should be auto, required, off"),
        ({"witness": "required", "behaviour": False}, "remove behaviour: false"),
        ({"witness": "/no/such/witness.safetensors"}, "/no/such"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(verify, words, adapter):
    assert words in refusal(adapter, weightship.InputError, verify=verify)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def with_huge_noise(record):
    record["passes"][0]["inputs"] = {"pixel_values": {"noise": [1 << 20, 1 << 20]}}
    return record


DAMAGES = {
    "no safetensors header": lambda path: path.write_bytes(b""),
    "is truncated": lambda path: os.truncate(path, path.stat().st_size - 9),
    "fails its checksum": flip_a_bit,
    "the limit for a witness": lambda path: os.truncate(path, 1 << 40),
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
    "record_witness did not write it": lambda path: save_file({"a": torch.ones(1)}, path),
    "takes a newer weightship": lambda path: rewrite(path, lambda record: record, "2"),
    "unpacks to more than": lambda path: rewrite(path, lambda _: b" " * (40 << 20)),
    "nested": lambda path: rewrite(path, lambda _: b"[" * 5000 + b"]" * 5000),
    "weights": lambda path: rewrite(path, lambda record: record | {"weights": []}),
    "elements": lambda path: rewrite(path, with_huge_noise),
}


@pytest.mark.parametrize("words", DAMAGES)
def test_a_damaged_or_oversized_one_is_refused_with_a_way_out(words, adapter, tmp_path):
    DAMAGES[words](adapter / WITNESS)
    message = refusal(adapter, weightship.InputError)
    assert words in message
    assert WITNESS in message
    assert "verify.witness: off" in message
    recipe = {"checkpoint": adapter, "output": tmp_path / "release", "verify": {"witness": False}}
    assert weightship.run(recipe, dry_run=True).status == "planned"


def with_config(**settings):
    def edit(record):
        return record | {"config": json.dumps(json.loads(record["config"]) | settings)}

    return edit


def with_inputs(**inputs):
    def edit(record):
        record["passes"][0]["inputs"] = inputs
        return record

    return edit


def with_one_grid_many_times(record):
    first = record["weights"][0]
    return record | {"weights": [first | {"name": f"weight.{n}"} for n in range(2000)]}


def with_a_long_text(record):
    record["text"]["texts"][0]["text"] = "a" * (1 << 20)
    return record


def with_huge_groups(record):
    record["weights"][0]["sketch"]["group"] = 2**40
    return record


CRAFTED = {
    "labels": (with_config(num_labels=10**9), None),
    "layers": (with_config(num_hidden_layers=10**9), "config.num_hidden_layers: was 1000000000"),
    "long noise": (with_inputs(inputs_embeds={"noise": [1, 1 << 20, 32]}), "took other inputs"),
    "unknown id": (with_inputs(input_ids={"ids": [[10**9]]}), "took other inputs"),
    "many ids": (with_inputs(input_ids={"ids": [[5] * 4096]}), "more than 256 entries"),
    "many inputs": (
        with_inputs(**{f"x{n}": {"noise": [1 << 25]} for n in range(99)}),
        "more than 4 entries",
    ),
    "empty entries": (lambda record: record | {"weights": [{}] * 2_000_000}, "unpacks|entries"),
    "shared values": (with_one_grid_many_times, "more values than there are"),
    "one weight twice": (
        lambda r: r | {"weights": r["weights"][:1] * 2},
        "two weights of one name",
    ),
    "long text": (with_a_long_text, "characters"),
    "groups": (with_huge_groups, "counts otherwise"),
}


@pytest.fixture
def little_memory():
    """Lets the process grow by 2 GiB, so that a witness which asks for more fails the test."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux":
        limit = psutil.Process().memory_info().data + (2 << 30)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


@pytest.mark.parametrize("case", CRAFTED)
def test_the_numbers_in_a_crafted_one_allocate_nothing(case, adapter, little_memory):
    edit, words = CRAFTED[case]
    rewrite(adapter / WITNESS, edit)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if words is None:
        proven(adapter)
    else:
        assert re.search(words, refusal(adapter, weightship.Error))
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.5 * peak


def test_a_small_one_may_not_unpack_to_a_large_record(adapter):
    save_file({"record": torch.ones(1).byte(), "values": torch.ones(1)}, adapter / WITNESS)
    write_record(adapter / WITNESS, b'{"weights":[' + b"{}," * 900_000 + b"{}]}")
    assert (adapter / WITNESS).stat().st_size < 3000
    assert "unpacks to more than" in refusal(adapter, weightship.InputError)


def test_a_record_with_any_value_changed_ends_in_a_verdict_and_no_traceback(trained, adapter):
    rng = random.Random(0)

    def spoil(record):
        holder, key = record, rng.choice(sorted(record))
        while isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.9:
            holder = holder[key]
            key = rng.choice(sorted(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = rng.choice([None, -1, 0, 3, 10**9, "x", [], {}, [0, 1], True])
        return record

    verdicts = set()
    for _ in range(25):
        shutil.copy(trained / WITNESS, adapter)
        rewrite(adapter / WITNESS, spoil)
        try:
            verdicts.add(tiny.release(adapter, adapter.parent / "out", overwrite=True).status)
        except weightship.Error as error:
            verdicts.add(type(error).__name__)
    assert {"published", "InputError"} <= verdicts


def test_checkpoints_that_share_a_folder_leave_the_witness_to_the_last(tmp_path):
    base, run = tiny.save_base(tmp_path / "base"), tmp_path / "run"
    run.mkdir()
    for step in (1, 2, 3):
        model = tiny.llama(seed=step)
        torch.save(model.state_dict(), run / f"step_{step}.pt")
        os.utime(run / f"step_{step}.pt", (step, step))
        if step < 3:
            weightship.record_witness(model, tiny.tokenizer(), run)
    for step in (1, 2):
        release = tiny.release(run / f"step_{step}.pt", tmp_path / f"release {step}", base=base)
        assert ("witness" in checks_of(release)) == (step == 2)
    with pytest.raises(weightship.InputError, match="another save"):
        tiny.release(run / "step_3.pt", tmp_path / "release 3", base=base)
