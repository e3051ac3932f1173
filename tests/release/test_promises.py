"""Whole or absent; the same bytes twice; harmless to run again; honest about checks."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch

import weightship
from weightship import tasks
from weightship.release.verify import verify_release

QUICK = {"verify": {"behaviour": False}}


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_same_bytes_whatever_the_folder_or_thread_count(tmp_path):
    model = tiny.llama(torch.bfloat16, hidden_size=256, intermediate_size=1536, vocab_size=2048)
    base = tiny.save_base(tmp_path / "a/base", model)
    tiny.save_adapter(
        tmp_path / "a/lora", base, use_dora=True, target_modules=["embed_tokens", "up_proj"]
    )
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    releases, threads = [], torch.get_num_threads()
    for folder, count in (("a", 1), ("b", 4)):
        torch.set_num_threads(count)
        home = tmp_path / folder
        vocab, serving = {"add_tokens": ["<x>"]}, {"max_shard_size": "2MB"}
        releases.append(
            tiny.release(
                home / "lora",
                home / "{id}",
                base=home / "base",
                vocab=vocab,
                serving=serving,
                **QUICK,
            )
        )
    torch.set_num_threads(threads)
    first, second = releases
    assert first.id == second.id == first.path.name
    assert first.manifest.files == second.manifest.files
    assert [i.digest for i in first.manifest.inputs] == [i.digest for i in second.manifest.inputs]
    assert (first.path / "model.safetensors.index.json").exists()


def test_id_follows_bytes_and_not_checks_or_names(adapter, base, tmp_path):
    def new_id(**recipe):
        return tiny.release(adapter, tmp_path / f"out{len(list(tmp_path.iterdir()))}", **recipe).id

    plain = new_id()
    assert new_id(name="other", schedule="0 3 * * *", **QUICK) == plain
    ids = {plain, new_id(serving={"dtype": "float16"}), new_id(serving={"max_shard_size": "50KB"})}
    ids.add(new_id(vocab={"eos_token": "<|speech_end|>"}))
    tiny.edit_json(adapter / "adapter_config.json", lora_alpha=9)
    ids.add(new_id())
    (base / "LICENSE").write_text("terms")
    ids.add(new_id())
    tiny.edit_tensors(
        base / "model.safetensors", lambda t: t["model.norm.weight"][-1].add_(1) is None
    )
    ids.add(new_id())
    assert len(ids) == 7


def test_second_run_is_up_to_date_without_writing(adapter, out, monkeypatch, tmp_path, caplog):
    recipe = {"checkpoint": adapter, "output": out}
    first, before = weightship.run(recipe), contents(out)
    caplog.set_level("INFO", "weightship")
    again = weightship.run(recipe)
    assert (again.status, again.id, caplog.messages) == ("up to date", first.id, [])

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "lost cache"))
    assert weightship.run(recipe).status == "up to date"
    assert "Writing" in caplog.text
    assert contents(out) == before
    assert [path.name for path in out.parent.iterdir()] == ["out"]


@pytest.mark.parametrize("obstacle", ["another release", "without the checks", "damaged"])
def test_other_content_is_refused_unless_overwritten(obstacle, adapter, base, out):
    if obstacle == "without the checks":
        tiny.release(adapter, out, **QUICK)
    else:
        tiny.release(adapter if obstacle == "damaged" else base, out)
    if obstacle == "damaged":
        (out / "config.json").write_text("{}")
    before = contents(out)
    with pytest.raises(weightship.InputError, match=obstacle):
        tiny.release(adapter, out)
    assert contents(out) == before
    assert tiny.release(adapter, out, overwrite=True).status == "published"
    verify_release(str(out))


def test_overwriting_does_not_go_around_approval(adapter, base, out, tmp_path):
    settings = {"latest": tmp_path / "latest", "overwrite": True, **QUICK}
    tiny.release(base, out, **settings)
    before = contents(out)
    with pytest.raises(weightship.InputError, match="require_approval"):
        tiny.release(adapter, out, require_approval=True, **settings)
    assert contents(out) == before


@pytest.mark.parametrize("name", ["thesis.txt", "release.json"])
def test_a_folder_that_is_no_release_is_never_replaced(name, adapter, out):
    out.mkdir(parents=True)
    (out / name).write_text("{}")
    with pytest.raises(weightship.InputError, match="not a release"):
        tiny.release(adapter, out, overwrite=True)
    assert contents(out) == {name: b"{}"}


def test_inputs_are_never_written_to(adapter, base, out):
    before = contents(adapter), contents(base)
    for output in (adapter, base / "serving", base.parent):
        with pytest.raises(weightship.InputError, match="overlaps the input"):
            tiny.release(adapter, output, overwrite=True)
    tiny.release(adapter, out)
    assert (contents(adapter), contents(base)) == before


def test_skipped_check_is_recorded_as_not_run(adapter, out, monkeypatch):
    monkeypatch.setenv("WHERE", str(out))
    tiny.release(adapter, "${WHERE}", **QUICK)
    record = tiny.read_json(out / "release.json")
    behaviour = [check for check in record["checks"] if "behaviour" in check["name"]]
    assert [check["status"] for check in behaviour] == ["not run"]
    assert record["recipe"]["output"] == "${WHERE}"
    assert record["libraries"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert [entry["role"] for entry in record["inputs"]] == ["checkpoint", "base"]


def test_dry_run_writes_nothing(adapter, out):
    release = weightship.run({"checkpoint": adapter, "output": out / "{id}"}, dry_run=True)
    assert (release.status, release.id, release.checks) == ("planned", "pending", ())
    assert any("14 modules" in change for change in release.manifest.changes)
    assert not out.parent.exists()


def test_too_little_free_space_is_found_first(adapter, monkeypatch, refused):
    usage = shutil.disk_usage(adapter)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    refused(adapter, "1 kB free")


def test_disk_that_fills_up_leaves_nothing(adapter, out, refused):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        refused(adapter, "is full")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert tiny.release(adapter, out).status == "published"


def test_ctrl_c_leaves_nothing(adapter, out):
    with pytest.raises(KeyboardInterrupt), tasks.staging(out) as staged:
        tasks.verify_hashes(tasks.save_serving(tasks.load_checkpoint(adapter), staged))
        raise KeyboardInterrupt
    assert not out.parent.exists()


KILLED_BETWEEN_RENAMES = """
import os, pathlib, signal, sys, weightship
rename = pathlib.Path.rename
def rename_then_die(path, target):
    rename(path, target)
    if path == pathlib.Path(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.rename = rename_then_die
weightship.run({"checkpoint": sys.argv[1], "output": sys.argv[2], "overwrite": True})
"""


@pytest.mark.slow
def test_crash_while_overwriting_loses_neither(adapter, base, out):
    old = tiny.release(base, out)
    killed = subprocess.run([sys.executable, "-c", KILLED_BETWEEN_RENAMES, adapter, out])
    assert (killed.returncode, out.exists()) == (-signal.SIGKILL, False)
    assert tiny.release(base, out).status == "up to date"
    assert verify_release(str(out))[0].id == old.id
    assert tiny.release(adapter, out, overwrite=True).id != old.id
    assert [path.name for path in out.parent.iterdir()] == ["out"]


@pytest.mark.slow
def test_two_runs_into_one_output_do_not_mix(adapter, base, out, tmp_path):
    (tmp_path / "r.yaml").write_text(f"output: {out}\n")

    def run(checkpoint):
        return tiny.cli("run", tmp_path / "r.yaml", "--direct", "--set", f"checkpoint={checkpoint}")

    with ThreadPoolExecutor() as pool:
        results = dict(zip((adapter, base), pool.map(run, (adapter, base)), strict=True))
    assert sorted(result.returncode for result in results.values()) == [0, 2]
    winner = next(path for path, result in results.items() if result.returncode == 0)
    assert verify_release(str(out))[0].origin.name == winner.name


def test_plan_survives_pickling_and_files_are_closed_after_a_run(adapter, live, out):
    import gc
    import pickle

    def ship():
        plan = pickle.loads(pickle.dumps(tasks.merge_lora(tasks.load_checkpoint(adapter))))
        with tasks.staging(out) as staged:
            tasks.publish(tasks.verify_hashes(tasks.save_serving(plan, staged)))

    ship()
    tiny.assert_same_logits(out, live)
    gc.collect()
    held = [os.path.realpath(link) for link in Path("/dev/fd").iterdir()]
    assert not [path for path in held if path.startswith(str(adapter.parent))]


def test_release_of_format_version_1_still_verifies():
    manifest, checks = verify_release(str(Path(__file__).parent / "format-1"))
    assert (manifest.format_version, len(checks)) == (1, 5)
