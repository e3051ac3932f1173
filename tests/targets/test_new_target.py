"""A new output takes a folder, a recipe key and a line in the registry, and no other edit."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import weightship

RECIPE_KEY = """
class Toy(Settings):
    note: PathText
    scale: float = 1


class Recipe(Publishing, Loading):
    toy: Toy | None = None
"""
USER = """
import pathlib, pytest, weightship

note = pathlib.Path("note.txt").absolute()
def run(dry_run=False, **toy):
    recipe = {"name": "chat", "checkpoint": "./adapter", "output": "out/{id}"}
    return weightship.run(recipe | {"toy": {"note": note, **toy}}, dry_run=dry_run)

note.write_text("one")
assert "Would pickle the model in `toy/`." in run(dry_run=True).manifest.changes
first = run()
assert [check.status for check in first.checks if check.output == "toy"] == ["passed"]
assert "safetensors" in first.manifest.libraries
assert first.manifest.recipe["toy"] == {"note": "note.txt"}
assert (run().status, run().id) == ("up to date", first.id)
with pytest.raises(weightship.CheckFailed, match="does not answer like the saved model"):
    run(scale=1.05)
note.write_text("two")
assert run().id != first.id
print(first.path)
"""


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.slow
def test_a_toy_target_is_written_checked_shown_and_kept_up_to_date(tmp_path):
    package = shutil.copytree(Path(weightship.__file__).parent, tmp_path / "site/weightship")
    shutil.copytree(Path(__file__).with_name("toy"), package / "targets/toy")
    replace_in(package / "recipe/settings.py", "class Recipe(Publishing, Loading):\n", RECIPE_KEY)
    entry = 'TARGETS = {"toy": "weightship.targets.toy.target:ToyTarget",'
    replace_in(package / "targets/registry.py", "TARGETS = {", entry)

    live = tiny.save_adapter(tmp_path / "adapter", tiny.save_base(tmp_path / "base"))
    env = os.environ | {"PYTHONPATH": str(package.parent)}
    done = subprocess.run(
        [sys.executable, "-c", USER], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    release = Path(done.stdout.strip())

    def printed(*words):
        command = [sys.executable, "-m", "weightship", *words]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    assert json.loads(printed("show", release, "--json"))["outputs"] == ["transformers", "toy"]
    assert "toy in transformers" in printed("show", release)
    recipe = "{name: chat, checkpoint: ./adapter, output: 'out/{id}', toy: {note: note.txt}}"
    (tmp_path / "release.yaml").write_text(recipe)
    assert re.search(r"toy-server \S+/toy --name chat", printed("run", "release.yaml", "--direct"))
    assert "toy-server . --name chat" in (release / "toy/README.md").read_text()

    tiny.assert_same_logits(release / "toy", live)
    assert len(list(release.parent.iterdir())) == 2
    (release / "toy/note.txt").write_text("eno")
    with pytest.raises(weightship.CheckFailed, match=r"changed: toy/note\.txt"):
        weightship.verify(release)
