"""Pushes to a Hub on loopback, through the real client."""

import itertools
import json
import logging
import re
import shlex
from pathlib import Path

import pytest
import tiny
from click.testing import CliRunner
from gating import BEST, OVERFITTED
from huggingface_hub import snapshot_download

import weightship
from tests.release.remote.killing import is_killed
from tests.release.remote.writable_hub import TOKEN
from weightship.cli import commands

REPO, HUB = "org/chat", "hf://org/chat"


@pytest.fixture
def run(model, tmp_path, hub):
    """Each further call gives a newer release. The first has shards."""
    count = itertools.count()

    def run(again=False, promote=True, **keys):
        number = run.number = run.number if again else next(count)
        checkpoint = tmp_path / f"run/checkpoint-{number}"
        if not again:
            run.live = tiny.llama(seed=number)
            tiny.save_base(checkpoint, run.live)
        recipe = {
            "name": "chat",
            "checkpoint": checkpoint,
            "serving": {"max_shard_size": "1GB" if number else "60KB"},
            "verify": {"behaviour": False},
            "output": f"{tmp_path}/releases/{{id}}",
            "latest": tmp_path / "releases/latest",
            "push": HUB,
        }
        return weightship.run(recipe | keys, promote=promote)

    return run


def content_of(release):
    return {path.name: path.read_bytes() for path in release.path.iterdir()}


def own(files):
    return {n: content for n, content in files.items() if n not in (".gitattributes", "notes.md")}


def served(hub):
    return json.loads(hub.files(REPO)["release.json"])["id"]


def test_a_new_repository_is_private_and_loads(run, hub):
    release = run()
    assert hub.private == {REPO: True}
    assert own(hub.files(REPO)) == own(hub.files(REPO, release.id)) == content_of(release)
    assert list(hub.refs[REPO]["branches"]) == ["main"]
    tiny.assert_same_logits(Path(snapshot_download(REPO)), run.live)


def test_pushing_twice_changes_nothing(run, hub):
    release = run()
    hub.writes.clear()
    assert run(again=True).status == "up to date"
    weightship.push(release, HUB)
    assert hub.writes == []


def test_the_old_shards_go_and_a_persons_file_stays(run, hub, tmp_path):
    first = run()
    hub.commit(REPO, hub.files(REPO) | {"notes.md": b"mine"})
    second = run()
    assert len(content_of(first)) > len(content_of(second))
    assert own(hub.files(REPO)) == content_of(second)
    assert hub.files(REPO)["notes.md"] == b"mine"
    copies = (snapshot_download(REPO), snapshot_download(REPO, local_dir=tmp_path / "copy"))
    for place in (HUB, f"{HUB}@{second.id}", *copies):
        (added,) = (each for each in weightship.verify(place) if each.name == "added on the Hub")
        assert "notes.md" in added.detail


@pytest.mark.parametrize(
    ("name", "fault"), [("config.json", "changed"), ("adapter_config.json", "extra")]
)
def test_verify_sees_an_edit_on_the_hub(run, hub, name, fault):
    release = run()
    hub.commit(REPO, hub.files(REPO) | {name: b"{}"})
    weightship.verify(f"{HUB}@{release.id}")
    with pytest.raises(weightship.CheckFailed, match=f"{fault}: {name}"):
        weightship.verify(HUB)


@pytest.mark.parametrize("name", ["README.md", "pytorch_model.bin", "adapter_config.json"])
def test_a_strangers_file_in_the_way_is_refused(run, hub, name):
    hub.commit(REPO, {name: b"theirs"})
    with pytest.raises(weightship.InputError, match=rf"never replaced.*\s+{name}"):
        run()
    assert hub.files(REPO) == {name: b"theirs"}


def test_main_follows_latest(run, hub, tmp_path):
    before_the_push, first = run(push=[]), run()
    waiting = run(promote=False)
    assert (served(hub), own(hub.files(REPO, waiting.id))) == (first.id, content_of(waiting))
    assert "not served there" in weightship.push(waiting, HUB)[-1]
    weightship.promote(waiting)
    assert served(hub) == waiting.id
    for expected in (first, before_the_push):
        weightship.rollback(tmp_path / "releases/latest")
        assert own(hub.files(REPO)) == content_of(expected)

    unpushed = run(push=[])
    weightship.promote(unpushed)
    assert served(hub) == before_the_push.id


def test_a_trial_without_a_latest_stays_off_main(run, hub, tmp_path):
    first = run(latest=None)
    recipe = tmp_path / "chat.yaml"
    recipe.write_text(f"checkpoint: run/checkpoint-0\noutput: releases/{{id}}\npush: {HUB}\n")
    words = ["run", str(recipe), "--direct", "--json", "--set", "serving.dtype=bfloat16"]
    trial = json.loads(CliRunner().invoke(commands, words, catch_exceptions=False).stdout)
    weightship.push(trial["path"], HUB)
    assert (served(hub), list(hub.refs[REPO]["tags"])) == (first.id, [first.id, trial["id"]])


@pytest.mark.parametrize("gate", [{"require_approval": True}, {"evaluate": {"dataset": "x.jsonl"}}])
def test_a_gate_without_a_latest_cannot_guard_main(run, hub, tmp_path, gate):
    with pytest.raises(weightship.InputError, match=f"push with {next(iter(gate))} needs latest"):
        run(latest=None, **gate)
    assert (hub.writes, (tmp_path / "releases").exists()) == ([], False)


def test_a_renamed_recipe_can_stop_pushing(run, hub):
    run()
    last = run(name="renamed")
    unpushed = run(name="renamed", push=[], promote=False)
    weightship.promote(unpushed)
    assert served(hub) == last.id and unpushed.id not in hub.refs[REPO]["tags"]


@pytest.mark.parametrize("latest", [{}, {"latest": None}], ids=["latest", "none"])
def test_a_public_repository_gets_only_what_it_serves(run, hub, tmp_path, latest):
    first = run(**latest)
    hub.private[REPO] = False
    recipe = tmp_path / "chat.yaml"
    places = {"checkpoint": "run/checkpoint-0", "output": "releases/{id}", "push": HUB}
    link = latest or {"latest": "releases/latest"}
    recipe.write_text(json.dumps(places | link | {"verify": {"behaviour": False}}))
    words = ["run", str(recipe), "--direct", "--json", "--set", "serving.dtype=bfloat16"]
    trial = json.loads(CliRunner().invoke(commands, words, catch_exceptions=False).stdout)
    waiting = run(promote=False, **latest)
    assert list(hub.refs[REPO]["tags"]) == [first.id]
    assert all("is public" in " ".join(notes) for notes in (trial["notes"], waiting.notes))

    weightship.push(waiting, HUB) if latest else weightship.promote(waiting)
    assert served(hub) == waiting.id
    assert run(**latest).id == served(hub)


def test_a_held_release_stays_out_of_a_public_repository(project, hub):
    best = project.run(BEST, push=HUB)
    hub.private[REPO] = False
    assert project.run(OVERFITTED, push=HUB).state == "held"
    assert list(hub.refs[REPO]["tags"]) == [best.id]


def test_a_card_that_the_hub_rejects_names_the_way_out(hub, tmp_path):
    card = tiny.save_base(tmp_path / "model") / "README.md"
    card.write_text("---\nlicense: ours-1.0\n---\n")
    hub.unknown_licences = ["ours-1.0"]
    keys = {"output": f"{tmp_path}/out/{{id}}", "push": HUB, "verify": {"behaviour": False}}
    with pytest.raises(weightship.InputError, match=r'(?s)"license" must be one.*files\.include'):
        tiny.release(card.parent, **keys)
    assert list(hub.refs[REPO]["branches"]) == ["main"]

    card.write_text("---\nlicense: other\n---\n")
    tiny.release(card.parent, files={"include": ["README.md"]}, **keys)
    assert hub.files(REPO)["README.md"] == card.read_bytes()


@pytest.mark.parametrize("name", ["acme/chat--v2", "acme/chat.git", "acme/chat."])
def test_with_a_name_that_the_hub_forbids_nothing_is_built(run, tmp_path, name):
    with pytest.raises(weightship.InputError, match="The Hub allows no such name"):
        run(push=f"hf://{name}")
    assert not (tmp_path / "releases").exists()


def test_a_file_that_the_hub_drops_is_seen_before_any_reader_can(run, hub):
    hub.ignored = ["tokenizer.json"]
    with pytest.raises(weightship.CheckFailed, match=r"other digests.*\s+tokenizer.json"):
        run()
    assert (own(hub.files(REPO)), hub.refs[REPO]["tags"]) == ({}, {})


def test_a_damaged_release_is_not_pushed(run, hub):
    release = run(push=[])
    tiny.edit_json(release.path / "config.json", hidden_act="relu")
    with pytest.raises(weightship.CheckFailed, match=r"changed: config\.json"):
        weightship.push(release, HUB)
    assert hub.writes == []


@pytest.mark.parametrize(
    ("pattern", "status"),
    [
        ("repos/create", 401),
        ("preupload", 403),
        ("PUT", 403),
        ("commit/upload", 409),
        ("commit/main", 412),
        ("tag/", 429),
        ("commit/upload", 500),
        ("commit/main", None),
    ],
)
def test_a_failed_push_names_its_way_on(run, hub, tmp_path, caplog, pattern, status):
    caplog.set_level(logging.INFO)
    if status:
        hub.fail(pattern, status, times=1)
    else:
        hub.after = lambda method, path: pattern in path
    with pytest.raises(weightship.Error, match=f"The push to {HUB} failed") as caught:
        run()
    assert isinstance(caught.value, weightship.InputError) == (status in (401, 403))
    assert not re.search(f"{TOKEN}|s3cret", f"{caught.value} {caplog.text}")
    weightship.verify(tmp_path / "releases/latest")

    hub.after = lambda method, path: False
    if status in (412, 429):
        assert run(again=True).status == "up to date"
    else:
        command = shlex.split(re.search("run `weightship (.*)`", str(caught.value))[1])
        assert CliRunner().invoke(commands, command, catch_exceptions=False).exit_code == 0
    assert served(hub) == (tmp_path / "releases/latest").resolve().name


def test_a_commit_by_another_is_not_overwritten(run, hub):
    run()

    def interfere(method, path):
        if path.endswith("paths-info/main"):
            hub.commit(REPO, hub.files(REPO) | {"model.safetensors": b"theirs"})

    hub.after = interfere
    with pytest.raises(weightship.Error, match="412"):
        run()
    assert hub.files(REPO)["model.safetensors"] == b"theirs"


def test_without_a_token_nothing_is_built(run, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    with pytest.raises(weightship.InputError, match="Set HF_TOKEN"):
        run()
    assert not (tmp_path / "releases").exists()


@pytest.mark.slow
def test_a_push_that_is_killed_at_any_request_is_resumed(run, hub):
    old, new = run(), run(push=[])
    start, wholes = hub.files(REPO), (content_of(old), content_of(new))
    for fatal in itertools.count():
        repository, requests = f"org/killed-{fatal}", itertools.count()
        hub.commit(repository, start)
        hub.blobs.clear()
        was_killed = is_killed(
            new,
            f"hf://{repository}",
            lambda hook: setattr(hub, "after", hook),
            lambda *_, requests=requests, fatal=fatal: next(requests) == fatal,
        )
        weightship.push(new, f"hf://{repository}")
        assert own(hub.files(repository)) == own(hub.files(repository, new.id)) == wholes[1]
        assert all(own(files) in wholes for name, _, files in hub.history if name == repository)
        assert list(hub.refs[repository]["branches"]) == ["main"]
        if not was_killed:
            break
    assert fatal > 20


def test_with_no_latest_a_run_that_finishes_late_does_not_serve_its_older_step(run, hub):
    older, newer = run(latest=None, promote=False), run(latest=None)
    late = run(
        again=True,
        latest=None,
        checkpoint=older.checkpoint,
        serving=older.manifest.recipe["serving"],
    )
    assert (late.id, served(hub)) == (older.id, newer.id)
    assert "weightship push" in late.notes[-1]
    newest = run(latest=None)
    assert served(hub) == newest.id


@pytest.mark.slow
def test_a_release_with_an_export_that_was_never_run_is_not_served(run, hub, little_memory):
    proven = run(latest=None)
    with little_memory():
        held = run(latest=None, compressed={"schemes": "fp8"})
    weightship.push(held, HUB)
    assert (held.state, served(hub)) == ("held", proven.id)
