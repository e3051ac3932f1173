"""A project folder as weightship 0.2.0 left it, and what the commands say about it.

`chat.yaml` gates the checkpoints of a full fine-tune, and `lora.yaml` picks a LoRA's best one.
write_home.py tells the story of both.
"""

import json
import tarfile
from pathlib import Path

from click.testing import CliRunner

from weightship.cli import commands

ARCHIVE = Path(__file__).with_name("home-0.2.0.tar.xz")
ANSWERS = Path(__file__).with_name("home-0.2.0.json")
RECIPES = ("chat.yaml", "lora.yaml")
# Commands that move `latest`. Each list runs on a copy of its own.
MOVES = {
    "rollback": [["rollback", "chat.yaml", "--reason", "too slow"]],
    "rollback from the best": [["rollback", "lora.yaml"]],
    "promote the held one": [["promote", "checkpoint-60", "--recipe", "chat.yaml"]],
    "promote and take back": [
        ["promote", "checkpoint-8", "--recipe", "chat.yaml", "--reason", "a second chance"],
        ["rollback", "chat.yaml"],
    ],
}


def pack(home):
    def anonymous(member):
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return member

    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(home.iterdir()):
            archive.add(path, path.name, filter=anonymous)


def unpack(home):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(home, filter="data")


def printed(*words, status=0):
    """Runs a command in the working folder, and returns its output."""
    result = CliRunner().invoke(commands, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def cli(*words, status=0):
    return json.loads(printed(*words, "--json", status=status))


def listed(recipe):
    """Returns what `list` says of each release, by the name of its checkpoint."""
    keys = ("id", "step", "created", "state", "trial", "dtype", "outputs", "scores")
    releases = cli("list", recipe)["releases"]
    return {each["checkpoint"]: {key: each[key] for key in keys} for each in releases}


def history(recipe):
    """Returns each move of `latest`, as the id, the user and the reason."""
    file = Path("releases", Path(recipe).stem, ".latest.history.json")
    return [[move["id"], move["by"], move["why"]] for move in json.loads(file.read_text())]


def situation():
    """Returns the states and the reasons of both recipes."""
    return {
        recipe: {
            "states": {name: each["state"] for name, each in listed(recipe).items()},
            "reasons": [[release, why] for release, _, why in history(recipe)],
        }
        for recipe in RECIPES
    }


def shown(release_id):
    """Returns what `show` says of a release, without the folder that the home lies in."""
    report = cli("show", release_id)
    return report | {"path": str(Path(report["path"]).relative_to(Path.cwd()))}
