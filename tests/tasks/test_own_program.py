"""The tasks as a user's own program calls them."""

import json
import shutil

import pytest
import tiny
import torch
from click.testing import CliRunner

import weightship
from weightship import tasks
from weightship.cli import commands

LAUGH = {"add_tokens": ["<laugh>"]}


def ship(plan, out, **options):
    with tasks.staging(out) as staged:
        staged = tasks.verify_hashes(tasks.save_serving(plan, staged))
        return tasks.publish(tasks.verify_behaviour(plan, staged), **options)


@pytest.fixture
def verified(adapter, out):
    with tasks.staging(out) as staged:
        yield tasks.verify_hashes(tasks.save_serving(tasks.load_checkpoint(adapter), staged))


def test_tasks_give_the_release_that_a_recipe_gives(adapter, live, out, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    vocab = LAUGH | {"chat_template": tmp_path / "chat.jinja"}
    plan = tasks.load_checkpoint(adapter, dtype="fp16")
    release = ship(tasks.extend_vocab(tasks.merge_lora(plan), vocab), out)
    tiny.assert_same_logits(out, live, tolerance=0.05)
    again = tiny.release(adapter, out, vocab=vocab, serving={"dtype": "float16"})
    assert (again.status, again.id) == ("up to date", release.id)
    assert str(tmp_path) not in (out / "release.json").read_text()


def test_steps_that_were_skipped_run_with_their_defaults(adapter, live, out):
    release = ship(tasks.load_checkpoint(adapter), out)
    tiny.assert_same_logits(out, live)
    assert tiny.release(adapter, out).id == release.id


def test_settings_given_to_the_merge_count_as_those_given_to_the_load(adapter, base, live, out):
    further = {"adapters": [{"path": adapter}]}
    ship(tasks.merge_lora(tasks.load_checkpoint(base), further), out)
    tiny.assert_same_logits(out, live)


def test_edits_out_of_order_are_refused(adapter):
    plan = tasks.extend_vocab(tasks.load_checkpoint(adapter), LAUGH)
    for edit in (tasks.merge_lora, tasks.extend_vocab):
        with pytest.raises(weightship.InputError, match="once"):
            edit(plan, {})


def test_bad_arguments_are_named(adapter, out):
    with pytest.raises(weightship.InputError, match="did you mean add_tokens"):
        tasks.extend_vocab(tasks.load_checkpoint(adapter), {"add_token": "<x>"})
    with pytest.raises(weightship.InputError, match="dtype"):
        tasks.load_checkpoint(adapter, dtype="int4")
    with pytest.raises(weightship.InputError, match="knows no checkpoint"):
        tasks.staging(out / "{step}").__enter__()
    with pytest.raises(weightship.InputError, match="overlaps the input"):
        ship(tasks.load_checkpoint(adapter), adapter / "out")


def test_nothing_unverified_is_published(adapter, out):
    plan = tasks.load_checkpoint(adapter)
    with tasks.staging(out) as empty:
        saved = tasks.save_serving(plan, empty)
        tasks.verify_hashes(saved)  # Its result is dropped.
        for staged in (empty, saved):
            with pytest.raises(weightship.InputError, match="verify_hashes"):
                tasks.publish(staged)
        with pytest.raises(weightship.InputError, match="writes once"):
            tasks.save_serving(plan, saved)
    assert not out.parent.exists()


@pytest.mark.parametrize(
    "tamper",
    [
        lambda folder: (folder / "scores.json").write_text("{}"),
        lambda folder: (folder / "README.md").write_text("mine"),
        lambda folder: (folder / "tokenizer.json").unlink(),
        lambda folder: tiny.edit_json(folder / "config.json", hidden_act="gelu"),
        lambda folder: tiny.edit_tensors(
            folder / "model.safetensors", lambda t: t["model.norm.weight"].mul_(2) is None
        ),
    ],
)
def test_a_change_after_the_hashes_stops_the_release(tamper, verified, adapter, out):
    tamper(verified.folder)
    with pytest.raises(weightship.CheckFailed, match="after verify_hashes"):
        tasks.publish(verified)
    with pytest.raises(weightship.CheckFailed, match="after verify_hashes"):
        tasks.verify_behaviour(tasks.load_checkpoint(adapter), verified)
    with pytest.raises(weightship.CheckFailed):
        tasks.verify_hashes(verified)
    assert not out.exists()


def test_a_skipped_behaviour_check_is_recorded_and_satisfies_no_recipe(verified, adapter, out):
    release = tasks.publish(verified)
    for checks in (release.checks, weightship.verify(release)):
        assert [c.status for c in checks if "behaviour" in c.name] == ["not run"]
    with pytest.raises(weightship.InputError, match="staging folder is gone"):
        tasks.publish(verified)
    copy = shutil.copytree(out, out.with_name("copy"))
    with pytest.raises(weightship.InputError, match="without the checks"):
        tiny.release(adapter, copy)


def test_a_release_cannot_be_its_own_reference(verified):
    with pytest.raises(weightship.InputError, match="the plan that save_serving wrote"):
        tasks.verify_behaviour(tasks.load_checkpoint(verified.folder), verified)


def test_verify_and_promote(adapter, out):
    release, link = ship(tasks.load_checkpoint(adapter), out), out.with_name("latest")
    assert {check.status for check in weightship.verify(out)} == {"passed"}
    assert weightship.promote(release, latest=link).moved
    assert link.resolve() == out
    (out / "config.json").write_text("{}")
    for function in (weightship.verify, weightship.promote):
        with pytest.raises(weightship.CheckFailed, match=r"changed: config\.json"):
            function(release)


def test_diff_and_stats_give_tables(adapter, base, out, tmp_path):
    ship(tasks.load_checkpoint(adapter), out)
    table = weightship.diff(base, out, values=True).set_index("name")
    before, after = (tiny.load(folder).state_dict() for folder in (base, out))
    for name in before:
        error = torch.dist(before[name], after[name], torch.inf).item()
        assert table.max_error[name] == pytest.approx(error)

    turns = [[("user", "hi"), ("assistant", "hello " * count)] for count in (1, 9)]
    chats = [{"messages": [{"role": r, "content": c} for r, c in chat]} for chat in turns]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    lengths = weightship.stats(tmp_path / "chats.json", out)
    expected = [sum(len(tiny.tokenizer().tokenize(text)) for _, text in chat) for chat in turns]
    assert (list(lengths.tokens), lengths.attrs["tokens"]) == (expected, sum(expected))


def test_a_check_that_was_left_out_is_shown(base, tmp_path):
    with tasks.staging(tmp_path / "out") as staged:
        staged = tasks.save_serving(tasks.load_checkpoint(base), staged)
        release = tasks.publish(tasks.verify_hashes(staged))
    shown = CliRunner().invoke(commands, ["show", str(release.path)]).output
    assert "verify_behaviour was not called" in shown
