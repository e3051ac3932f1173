"""diff gives no all-clear for two models that a reader tells apart."""

import json
import os
import shutil

import pytest
import tiny
import torch
import transformers

from tests.inspection.looking import as_json, invoke, program
from weightship.inspection import jobs
from weightship.reports.sections import as_markdown

WEIGHTS, NORM = "model.safetensors", "model.norm.weight"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A base, and the releases of two adapters on it."""
    folder = tmp_path_factory.mktemp("made")
    base = tiny.save_base(folder / "base")
    for seed, name in enumerate(("one", "other")):
        tiny.save_adapter(folder / f"adapter-{name}", base, seed=seed, target_modules=["v_proj"])
        tiny.release(folder / f"adapter-{name}", folder / name)
    return folder


@pytest.fixture
def copy(made, tmp_path):
    return lambda name: shutil.copytree(made / name, tmp_path / name)


def nudge(folder, *, keep_time):
    status = (folder / WEIGHTS).stat()
    tiny.edit_tensors(folder / WEIGHTS, lambda tensors: tensors | {NORM: tensors[NORM] * 1.01})
    if keep_time:
        os.utime(folder / WEIGHTS, ns=(status.st_atime_ns, status.st_mtime_ns))


def changed_for_transformers(a, b):
    in_a, in_b = tiny.load(a).state_dict(), tiny.load(b).state_dict()
    return {name for name in in_a if not in_a[name].equal(in_b[name])}


def test_two_releases_differ_in_every_form_of_the_answer(made):
    sides = made / "one", made / "other"
    found = as_json("diff", *sides, status=1)
    assert set(found["beyond_tolerance"]) == changed_for_transformers(*sides)
    assert (found["differences"], found["values_compared_by"]) == (["values"], "digests")
    findings = jobs.diff(*map(str, sides))
    assert findings.failure.endswith("differ in: values.")
    result = program("diff", *sides, python_options=["-X", "importtime"])
    assert result.returncode == 1 and " torch._C\n" not in result.stderr
    for text in (result.stdout, as_markdown(findings.sections)):
        assert "They differ in: values" in text and "No difference" not in text


@pytest.mark.parametrize("name", ["base", "one"])
def test_a_copy_is_cleared_by_its_values_and_a_stale_digest_hides_nothing(made, copy, name):
    twin = copy(name)
    (twin / "README.md").write_text("Another card")
    assert as_json("diff", made / name, twin)["values_compared_by"] == "elements"
    assert invoke("diff", made / name, twin).stdout.endswith("No difference.\n")
    nudge(twin, keep_time=True)
    assert as_json("diff", made / name, twin, status=1)["beyond_tolerance"] == [NORM]


def test_a_tensor_edited_after_its_release_is_listed_with_the_others(made, copy):
    nudge(other := copy("other"), keep_time=False)
    found = as_json("diff", made / "one", other, status=1)
    assert set(found["beyond_tolerance"]) == changed_for_transformers(made / "one", other)


def test_a_stale_digest_raises_no_false_alarm(made, copy):
    shutil.copy2(made / "one" / WEIGHTS, (other := copy("other")) / WEIGHTS)
    as_json("diff", made / "one", other)


@pytest.mark.parametrize("record", ["tensors.parquet", "release.json"])
def test_a_damaged_record_is_done_without(made, copy, record):
    ((other := copy("other")) / record).write_text("damaged")
    found = as_json("diff", made / "one", other, status=1)
    assert (found["differences"], found["values_compared_by"]) == (["values"], "elements")


@pytest.mark.parametrize("options", [(), ("--tolerance", 1)])
def test_a_tokenizer_with_the_same_tokens_and_other_ids_differs(made, copy, options):
    twin = copy("base")
    tiny.edit_json(twin / "tokenizer.json", normalizer={"type": "Lowercase"})
    ids = [transformers.AutoTokenizer.from_pretrained(f).encode("A") for f in (made / "base", twin)]
    assert ids[0] != ids[1]
    found = as_json("diff", made / "base", twin, *options, status=1)
    assert (found["differences"], found["files_changed"]) == (["files"], ["tokenizer.json"])
    assert "tokenizer.json  changed" in invoke("diff", made / "base", twin).stdout


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja", "config.json"])
def test_a_loaders_file_on_one_side_only_is_a_difference(made, copy, name):
    ((twin := copy("base")) / name).unlink()
    assert as_json("diff", made / "base", twin, status=1)["files_only_in_a"] == [name]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("preprocessor_config.json", "size"),
        ("processor_config.json", "chat_template"),
        ("chat_template.json", "chat_template"),
        ("special_tokens_map.json", "eos_token"),
        ("tokenizer_config.json", "added_tokens_decoder"),
    ],
)
def test_other_files_of_a_loader_are_compared_by_content(copy, tmp_path, name, key):
    a = copy("base")
    (a / name).write_text(json.dumps({key: "one"}))
    b = shutil.copytree(a, tmp_path / "b")
    (b / name).write_text(json.dumps({key: "one"}, indent=4))
    as_json("diff", a, b)
    (b / name).write_text(json.dumps({key: "two"}))
    assert name in invoke("diff", a, b).stdout
    as_json("diff", a, b, status=1)


def test_a_template_may_lie_in_either_file(made, copy):
    ((twin := copy("base")) / "chat_template.jinja").unlink()
    tiny.edit_json(twin / "tokenizer_config.json", chat_template=tiny.CHAT)
    as_json("diff", made / "base", twin)


def test_weights_alone_are_cleared_as_weights_only(made, tmp_path):
    result = invoke("diff", shutil.copy(made / "base" / WEIGHTS, tmp_path), made / "base")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (
        0,
        "  No difference in the weights.",
    )


def test_weights_beside_an_adapter_count_and_training_state_does_not(copy, tmp_path):
    a = copy("adapter-one")
    torch.save({"projector.weight": torch.zeros(2)}, a / "non_lora_trainables.bin")
    b = shutil.copytree(a, tmp_path / "b")
    torch.save({"step": 1}, b / "optimizer.pt")
    as_json("diff", a, b)
    torch.save({"projector.weight": torch.ones(2)}, b / "non_lora_trainables.bin")
    assert as_json("diff", a, b, status=1)["files_changed"] == ["non_lora_trainables.bin"]
