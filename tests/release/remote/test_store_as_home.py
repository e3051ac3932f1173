"""Patterns, `pick`, `average`, witnesses and `keep`, with everything in a bucket."""

import errno
import itertools
import json
import os

import pytest
import tiny
from gating import BEST, OVERFITTED

import weightship
from weightship.recipe.loading import parse_recipe
from weightship.release.destinations import s3_promotion
from weightship.release.promotion import retention
from weightship.release.promotion.catalogue import entries_of

pytestmark = pytest.mark.slow

UNCHECKED = {"verify": {"behaviour": False}}


@pytest.mark.parametrize(
    ("keys", "step"),
    [({}, OVERFITTED), ({"pick": {"metric": "eval_loss"}}, BEST), ({"average": 2}, OVERFITTED)],
)
def test_a_pattern_picks_as_on_a_disk(training, s3, root, tmp_path, keys, step):
    for number in (BEST, 50, OVERFITTED):
        s3.put(str(training.checkpoint(number)), f"{root}/run/checkpoint-{number}", recursive=True)
    # One whose upload is under way.
    for name in ("config.json", "model.safetensors"):
        s3.put(str(training.checkpoint(10) / name), f"{root}/run/checkpoint-70/{name}")
    there = tiny.release(f"{root}/run/checkpoint-*", f"{root}/out", **UNCHECKED, **keys)
    here = tiny.release(training.checkpoint("*"), tmp_path / "out", **UNCHECKED, **keys)
    assert (there.manifest.origin.step, there.id) == (step, here.id)
    assert any("Skipped" in note and "checkpoint-70" in note for note in there.notes)


def test_a_witness_in_a_bucket_is_checked(s3, root, tmp_path):
    live = tiny.llama()
    folder = tiny.save_base(tmp_path / "checkpoint-5", live)
    weightship.record_witness(live, tiny.tokenizer(), folder)
    s3.put(str(folder), f"{root}/run/checkpoint-5", recursive=True)
    pattern, required = f"{root}/run/checkpoint-*", {"witness": "required"}
    assert "witness" in tiny.release(pattern, f"{root}/out", verify=required).manifest.assurances
    with pytest.raises(weightship.CheckFailed, match="not the model in the trainer's memory"):
        config = tiny.read_json(folder / "config.json") | {"hidden_act": "relu"}
        s3.pipe(f"{root}/run/checkpoint-5/config.json", json.dumps(config).encode())
        tiny.release(pattern, f"{root}/other", verify=required)


@pytest.fixture
def run(root, tmp_path):
    steps = itertools.count(1)

    def run(checkpoint=None, **keys):
        if checkpoint is None:
            step = next(steps)
            checkpoint = tiny.save_base(tmp_path / f"checkpoint-{step}", tiny.llama(seed=step))
        places = {"name": "chat", "latest": f"{root}/releases/latest"}
        return tiny.release(checkpoint, f"{root}/releases/{{id}}", **places | UNCHECKED | keys)

    return run


def test_keep_removes_all_of_an_old_release_and_nothing_in_use(run, s3, root):
    old, pinned, annotated, previous = run(), run(), run(), run()
    weightship.promote(pinned, latest=f"{root}/far/away/stable")
    s3.pipe(f"{annotated.path}/notes.md", b"mine")
    live = run(keep=1)
    assert f"Removed the old release `{old.path}`." in live.notes
    assert not [name for name in s3.find(root) if old.id in name]
    assert s3.cat(f"{annotated.path}/notes.md") == b"mine"
    assert s3.exists(f"{annotated.path}/release.json")
    weightship.verify(f"{root}/far/away/stable")
    assert weightship.rollback(f"{root}/releases/latest").manifest.id == previous.id


def test_a_removal_that_is_cut_short_is_finished(run, s3, root, relay, tmp_path):
    old, _ = run(), run()
    relay.before = lambda method, path: method == "DELETE" and "safetensors" in path and 403
    with pytest.raises(weightship.InputError, match="The release itself is whole"):
        run(keep=1)
    assert not s3.exists(f"{old.path}/release.json")
    relay.reset()
    run(tmp_path / "checkpoint-3", keep=1)
    assert not [name for name in s3.find(root) if old.id in name]


def test_a_promotion_that_a_removal_overtakes_fails(run, root, tmp_path, monkeypatch):
    old, _, live = run(), run(), run()
    put = s3_promotion.put

    def remove_first(url, *arguments, **keywords):
        monkeypatch.setattr(s3_promotion, "put", put)
        run(tmp_path / "checkpoint-3", keep=1)
        return put(url, *arguments, **keywords)

    monkeypatch.setattr(s3_promotion, "put", remove_first)
    with pytest.raises(weightship.InputError, match="is being removed"):
        weightship.promote(old)
    assert s3_promotion.S3Pointer.read(f"{root}/releases/latest").current.id == live.id


def test_a_removal_waits_for_a_pointer_that_is_being_made(run, s3, root, tmp_path, monkeypatch):
    old, _, _ = run(), run(), run()
    put, stable, notes = s3_promotion.put, f"{root}/releases/stable", []

    def remove_first(url, *arguments, **keywords):
        if url == stable:
            notes.extend(run(tmp_path / "checkpoint-3", keep=1).notes)
        return put(url, *arguments, **keywords)

    monkeypatch.setattr(s3_promotion, "put", remove_first)
    weightship.promote(old, latest=stable)
    assert any("a new pointer is being set to it" in note for note in notes)
    run(tmp_path / "checkpoint-3", keep=1)
    weightship.verify(stable)
    assert not [name for name in s3.find(root) if name.endswith(".removal.json")]


def test_keep_spares_a_release_with_a_notebooks_checkpoints(run, s3):
    old, _ = run(), run()
    s3.pipe(f"{old.path}/.ipynb_checkpoints/notes.ipynb", b"mine")
    assert any(note.startswith(f"Kept `{old.path}`") for note in run(keep=1).notes)


def test_an_object_that_cannot_be_read_stops_keep_but_no_listing(run, s3, root, relay):
    pinned, _ = run(), run()
    weightship.promote(pinned, latest=f"{root}/releases/stable")
    s3.pipe(f"{root}/releases/notes.txt", b"x" * 100)
    relay.before = lambda method, path: method == "GET" and path.endswith("notes.txt") and 403
    with pytest.raises(weightship.InputError, match=r"notes\.txt"):
        run(keep=1)
    weightship.verify(f"{root}/releases/stable")
    run(latest=None)
    assert len(entries_of(f"{root}/releases")) == 4


def test_pointers_are_found_whatever_changes_beside_them(run, s3, root, relay):
    release, folder = run(), f"{root}/releases"
    links = {f"{folder}/latest", f"{folder}/.hidden", f"{root}/far/stable"}
    for link in links:
        weightship.promote(release, latest=link)
    s3.pipe({f"{folder}/empty": b"", f"{folder}/short": b"{", f"{folder}/.secret.json": b"x" * 100})
    passing = (".other.upload.json", "draft.txt", f".{release.id}.links/first-0")
    s3.pipe({f"{folder}/{name}": b"x" * 100 for name in passing})

    def interfere(method, path):
        if method == "GET" and path.endswith(passing):
            s3.rm_file(path.lstrip("/"))
        return path.endswith(".secret.json") and 403

    relay.before = interfere
    assert s3_promotion.pointers_around([release.path]) == links


@pytest.mark.parametrize("unreadable", ["its folder", "a folder in it", "what is built on it"])
def test_what_cannot_be_read_on_a_disk_stops_keep(tmp_path, monkeypatch, unreadable):
    folder = tmp_path / "releases"

    def run(step, **keys):
        checkpoint = tiny.save_base(tmp_path / f"checkpoint-{step}", tiny.llama(seed=step))
        return tiny.release(checkpoint, f"{folder}/{{id}}", name="chat", **UNCHECKED, **keys)

    def deny(name, denied):
        real = getattr(os, name)

        def attempt(path=".", *arguments, **keywords):
            if str(path) == str(denied):
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return real(path, *arguments, **keywords)

        monkeypatch.setattr(os, name, attempt)

    old, new = run(1), run(2)
    if unreadable == "its folder":
        weightship.promote(old, latest=folder / "stable")
        # The releases were found just before.
        found = retention.releases_around(f"{folder}/{{id}}")
        monkeypatch.setattr(retention, "releases_around", lambda *_, **__: found)
        deny("scandir", folder)
        deny("listdir", folder)
    elif unreadable == "a folder in it":
        (old.path / "mine").mkdir()
        (old.path / "mine/notes.md").touch()
        deny("scandir", old.path / "mine")
    else:
        tiny.save_adapter(tmp_path / "adapter", old.path)
        theirs = tiny.release(tmp_path / "adapter", f"{folder}/{{id}}", name="other", **UNCHECKED)
        deny("open", theirs.path / "release.json")
    recipe = {"name": "chat", "checkpoint": "/absent", "output": f"{folder}/{{id}}", "keep": 1}
    with pytest.raises(weightship.InputError, match="Permission denied"):
        list(retention.remove_expired(parse_recipe(recipe, tmp_path, "chat", label="chat"), new))
    assert (old.path / "release.json").exists()


def test_an_export_that_was_never_run_is_checked_later_in_a_store(model, root, s3, little_memory):
    recipe = {"latest": f"{root}/latest", "compressed": {"schemes": "fp8"}}
    with little_memory():
        held = tiny.release(model, f"{root}/{{id}}", **recipe)
    assert held.state == "held" and not s3.exists(f"{root}/latest")
    proven = tiny.release(model, f"{root}/{{id}}", **recipe)
    assert (proven.id, proven.promoted) == (held.id, True) and weightship.verify(proven)
