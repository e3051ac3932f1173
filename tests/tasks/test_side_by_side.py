"""Exports that are submitted together overlap, and give the release that a recipe gives."""

import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny

import weightship
from tests.targets.gguf import kit
from weightship import tasks
from weightship.release.writing import write_file
from weightship.storage.files import MemoryFile
from weightship.targets.compressed import target as compressed
from weightship.targets.target import Target, Written

MANUAL = Path(__file__).parents[2] / "docs/tasks.md"
# Each export waits, at its first worker process, until the other has come to its own. Then the
# first of the two waits until the second is checked. Exports that take turns break the barrier.
CALLER = """
import threading
from weightship.targets.compressed import outputs_check as fp8
from weightship.targets.mlx import target as mlx

both_at_work, mlx_is_checked = threading.Barrier(2, timeout=300), threading.Event()

def meeting(module, then):
    run_isolated = module.run_isolated

    def first_call(*arguments, **options):
        module.run_isolated = run_isolated
        both_at_work.wait()
        assert then()
        return run_isolated(*arguments, **options)

    module.run_isolated = first_call

def check_and_tell(*arguments, check=mlx.MlxTarget.check):
    try:
        return check(*arguments)
    finally:
        mlx_is_checked.set()

meeting(fp8, then=lambda: mlx_is_checked.wait(300))
meeting(mlx, then=lambda: True)
mlx.MlxTarget.check = check_and_tell
release = ship("./model")
assert mlx_is_checked.is_set()
print(release.path)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return kit.save_model(tmp_path_factory.mktemp("side-by-side") / "model")


def contents(release):
    """The root's card is left out, since it quotes the recipe."""
    return {name: file for name, file in release["files"].items() if name != "README.md"}


@pytest.mark.slow
@pytest.mark.xdist_group("prefect")
def test_the_flow_in_the_manual(model, prefect_server, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    (example,) = (each for each in examples if "write_export" in each)
    (model.parent / "ship.py").write_text(example + CALLER)
    env = prefect_server.env | {"PREFECT_API_AUTH_STRING": prefect_server.api.access.login}
    done = subprocess.run(
        [sys.executable, "ship.py"], cwd=model.parent, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    weightship.verify(folder := Path(done.stdout.strip()))

    tiny.release(model, tmp_path / "out", name="chat", compressed=True, mlx={"bits": 4})
    together, in_turn = (tiny.read_json(f / "release.json") for f in (folder, tmp_path / "out"))
    assert (together["id"], contents(together)) == (in_turn["id"], contents(in_turn))
    assert together["checks"] == in_turn["checks"]
    assert {"export-fp8", "export-MLX", "add-exports"} < {s["name"] for s in together["steps"]}


def test_targets_come_in_a_recipes_order_and_bad_sections_are_named():
    targets = tasks.targets_for(onnx=True, mlx=False, compressed={"schemes": ["int8", "fp8"]})
    assert [target.name for target in targets] == ["int8", "fp8", "onnx"]
    with pytest.raises(weightship.InputError, match="did you mean gguf"):
        tasks.targets_for(ggufs=True)
    with pytest.raises(weightship.InputError, match=r"mlx\.bits"):
        tasks.targets_for(mlx={"bits": 3})


def test_an_export_is_published_only_if_it_was_added_once(model, tmp_path, monkeypatch):
    monkeypatch.setattr(compressed.CompressedTarget, "check", lambda *_: ())
    (target,) = tasks.targets_for(compressed=True)
    with tasks.staging(tmp_path / "out") as empty:
        with pytest.raises(weightship.InputError, match="needs what save_serving returned"):
            tasks.write_export(empty, target)
        staged = tasks.save_serving(tasks.load_checkpoint(model), empty)
        export = tasks.write_export(staged, target)
        with pytest.raises(weightship.CheckFailed, match="fp8/"):
            tasks.verify_hashes(staged)
        with pytest.raises(weightship.InputError, match="has files where export-fp8 would write"):
            tasks.add_exports(staged, [export, export])
        weightship.verify(tasks.publish(tasks.verify_hashes(tasks.add_exports(staged, [export]))))


def test_an_interrupted_block_keeps_its_folder_until_its_exports_end(model, tmp_path, monkeypatch):
    (target,) = tasks.targets_for(compressed=True)
    has_begun, has_ended = threading.Event(), threading.Event()
    write = compressed.CompressedTarget.write

    def write_late(*arguments):
        has_begun.set()
        has_ended.wait(1)  # Were the block to end now, the files would be written after it.
        return write(*arguments)

    monkeypatch.setattr(compressed.CompressedTarget, "write", write_late)
    monkeypatch.setattr(compressed.CompressedTarget, "check", lambda *_: ())
    with ThreadPoolExecutor() as pool:
        with pytest.raises(KeyboardInterrupt), tasks.staging(tmp_path / "out") as staged:
            staged = tasks.save_serving(tasks.load_checkpoint(model), staged)
            export = pool.submit(tasks.write_export, staged, target)
            has_begun.wait()
            raise KeyboardInterrupt
        has_ended.set()
        assert export.result().written.files
    with pytest.raises(weightship.InputError, match="staging folder is gone"):
        tasks.write_export(staged, target)
    assert list(tmp_path.iterdir()) == []


class Unchecked(Target):
    """A caller's own format, whose files no general rule knows for an export."""

    name, title, libraries = "npz", "export-npz", ()

    def describe(self, plan):
        return ()

    def write(self, model, folder):
        weights = MemoryFile("weights", b"not a model that transformers loads")
        return Written({"model.npz": write_file(folder / "model.npz", weights)}, identity="npz")

    def check(self, folder, reference):
        return ()


def test_an_export_with_no_check_is_held_and_is_no_part_of_a_later_release(model, tmp_path):
    with tasks.staging(tmp_path / "out") as staged:
        staged = tasks.save_serving(tasks.load_checkpoint(model), staged)
        release = tasks.publish(tasks.verify_hashes(tasks.export(staged, Unchecked())))
    assert release.state == "held"
    again = tiny.release(release.path, tmp_path / "again")
    assert "npz/model.npz" not in again.manifest.files
