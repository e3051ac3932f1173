"""What users stored with weightship 0.2.0 opens whole, and work goes on from it."""

import json
import tarfile
from pathlib import Path

import pytest
import tiny
import torch

import weightship
from tests.compatibility import stored_home
from tests.compatibility.stored_home import cli, history, listed

ANSWERS = json.loads(stored_home.ANSWERS.read_text())
FULL, LORA = "runs/chat/checkpoint-16", "runs/lora/checkpoint-16"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    stored_home.unpack(tmp_path)
    monkeypatch.chdir(tmp_path)


def cut_to(old, new):
    """Drops the keys that were added to `new` since `old` was written."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: cut_to(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(cut_to, old, new))
    return new


def states(recipe):
    return {each["step"]: each["state"] for each in listed(recipe).values()}


def run_chat(step, *options, status=0):
    checkpoint = f"checkpoint=runs/chat/checkpoint-{step}"
    return cli("run", "chat.yaml", "--direct", "--set", checkpoint, *options, status=status)


def test_the_archive_names_no_folder_of_the_machine_that_wrote_it():
    with tarfile.open(stored_home.ARCHIVE) as archive:
        for member in archive:
            content = archive.extractfile(member).read() if member.isfile() else b""
            assert not any(folder in content for folder in (b"/tmp/", b"/home/", b"/root/"))
            assert not member.linkname.startswith("/")


@pytest.mark.parametrize("recipe", stored_home.RECIPES)
def test_list_gives_the_same_states_and_scores(recipe):
    assert listed(recipe) == ANSWERS["list"][recipe]


def test_show_gives_the_same_checks_verdicts_and_samples():
    for release_id, old in ANSWERS["show"].items():
        old["origin"].pop("followed_to", None)  # The trainer's logs now tell this.
        assert cut_to(old, stored_home.shown(release_id)) == old


def test_show_gives_the_reasons_of_past_moves():
    chat, lora = (ANSWERS["list"][recipe] for recipe in stored_home.RECIPES)
    for release, reason in (
        (chat["checkpoint-4"], "rolled back: answers in French"),
        (chat["checkpoint-8"], "a newer checkpoint"),
        (chat["checkpoint-12"], "promoted by hand: approved"),
        (lora["checkpoint-16"], "the best checkpoint"),
    ):
        assert reason in stored_home.printed("show", release["id"])


def test_verify_passes_each_release_and_finds_a_changed_weight():
    paths = [Path(report["path"]) for report in ANSWERS["show"].values()]
    for path in paths:
        stored_home.printed("verify", path)
    weights = paths[0] / "model.safetensors"
    weights.chmod(0o644)
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(weightship.CheckFailed, match=r"model\.safetensors"):
        weightship.verify(paths[0])


@pytest.mark.parametrize("name", stored_home.MOVES)
def test_promote_and_rollback_end_in_the_same_states_and_reasons(name):
    for words in stored_home.MOVES[name]:
        cli(*words)
    # 0.2.0 called any move to a release that had been live a rollback.
    expected = json.dumps(ANSWERS[name]).replace(
        "rolled back: a second", "promoted by hand: a second"
    )
    assert stored_home.situation() == json.loads(expected)


@pytest.mark.parametrize("checkpoint", [FULL, LORA])
def test_an_old_witness_proves_a_release(checkpoint):
    release = tiny.release(checkpoint, "new", verify={"witness": "required"})
    assert {check.name: check.status for check in release.checks}["witness"] == "passed"


@pytest.mark.parametrize(
    ("checkpoint", "damaged"), [(FULL, FULL), (LORA, "base")], ids=["full", "a LoRA's base"]
)
def test_an_old_witness_catches_other_weights(checkpoint, damaged):
    def negate(tensors):
        torch.neg_(tensors["model.layers.0.mlp.down_proj.weight"])

    tiny.edit_tensors(Path(damaged, "model.safetensors"), negate)
    with pytest.raises(weightship.Error, match=r"down_proj\.weight: is unrelated"):
        tiny.release(checkpoint, "new")
    assert not Path("new").exists()


def test_an_old_witness_catches_another_chat_template():
    Path(FULL, "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(weightship.CheckFailed, match=r"(?s)trainer.s memory.*chat template"):
        tiny.release(FULL, "new")


def test_runs_undo_no_rollback_no_hold_and_no_best_checkpoint():
    before = stored_home.situation()
    run_chat(8)
    run_chat(60, status=3)
    cli("run", "lora.yaml", "--direct")
    assert stored_home.situation() == before


def test_a_better_checkpoint_passes_the_gate_and_keep_prunes_old_releases():
    before, old = history("chat.yaml"), ANSWERS["list"]["chat.yaml"]
    recipe = Path("chat.yaml")
    recipe.write_text(recipe.read_text().replace("keep: 5", "keep: 2"))
    new = run_chat(16)
    assert old["checkpoint-12"]["id"] in stored_home.printed("show", new["id"])  # Its rival.
    assert states("chat.yaml") == {16: "live", 12: "replaced", 60: "held"}
    assert history("chat.yaml")[:-1] == before
    cli("rollback", "chat.yaml")
    assert states("chat.yaml")[12] == "live"
