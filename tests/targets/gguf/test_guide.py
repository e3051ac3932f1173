"""docs/guide.md, pasted block by block into one shell, with a real Ollama."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny

from tests.targets.gguf import kit
from weightship.targets.gguf import installation

pytestmark = pytest.mark.slow

GUIDE = Path(__file__).parents[3] / "docs/guide.md"
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE_SECONDS = 900
# A block's status is that of its last command to fail. The terminal's own would hide those.
AROUND_A_BLOCK = """\
failed=0; trap 'failed=$?' ERR
source {0}.sh > {0}.printed 2>&1
echo $failed > {0}.status; readlink releases/latest > {0}.live
"""


@dataclass(frozen=True)
class Pasted:
    """`live` is the id that `latest` pointed at afterwards."""

    text: str
    status: int
    printed: str
    live: str


@pytest.fixture
def environment(hub, tmp_path):
    """A newcomer's. Its Hub has a tiny model under the real one's name."""
    kit.llama_cpp(), kit.ollama()
    if not shutil.which("curl"):
        pytest.skip("missing program: curl")
    # A narrower model would not overfit in the guide's few steps.
    hub.add(BASE, kit.save_model_to_serve(tmp_path / "base", hidden_size=256))
    (tmp_path / "home").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return {k: v for k, v in os.environ.items() if not k.startswith("OLLAMA_")} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(tmp_path / "home"),
        "XDG_DATA_HOME": str(installation.set_up_folder().parent),
        "GUIDE_PORT": str(port),
    }


def paste(blocks, folder, environment):
    """The shell works in `folder`, and its records lie beside that."""
    names = [folder.with_name(f"block-{number}") for number in range(len(blocks))]
    for name, text in zip(names, blocks, strict=True):
        name.with_suffix(".sh").write_text(text)
    folder.mkdir()
    shell = subprocess.Popen(
        ["bash", "-c", "".join(map(AROUND_A_BLOCK.format, names)) + "wait"],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        shell.wait(PATIENCE_SECONDS)  # It ends only once the guide has stopped its Ollama.
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
    for name, text in zip(names, blocks, strict=True):
        status, printed, live = (
            name.with_suffix(kind).read_text(errors="replace").strip()
            for kind in (".status", ".printed", ".live")
        )
        print(text, printed, f"Exit status {status}\n", sep="\n")
        yield Pasted(text, int(status), printed, live)


def test_the_guide_does_what_it_says(environment, tmp_path):
    folder = tmp_path / "empty"
    blocks = re.findall(r"(?ms)^```\w*\n(.*?)^```", GUIDE.read_text())
    pasted = list(paste(blocks, folder, environment))

    def having(command):
        return [each for each in pasted if command in each.text]

    def manifest(release_id):
        return tiny.read_json(folder / "releases" / release_id / "release.json")

    released, held = having("weightship run")
    served, stale, renewed, rolled_back = having("weightship verify")
    (asked,), (listed,), (promoted,) = map(having, ("curl", "ship list", "ship promote"))
    assert [(each, each.status) for each in pasted if each.status] == [(held, 3), (stale, 1)]

    log = tiny.read_json(folder / "runs/sailor/checkpoint-30/trainer_state.json")["log_history"]
    losses = {entry["step"]: entry["eval_loss"] for entry in log if "eval_loss" in entry}
    best, newest = manifest(released.live), manifest(promoted.live)
    assert best["origin"]["step"] == min(losses, key=losses.get) < max(losses)
    assert newest["origin"]["step"] == max(losses)
    witnessed = {each["status"] for each in best["checks"] if each["name"].startswith("witness")}
    assert witnessed == {"passed"}

    assert '"content":"Ahoy!' in asked.printed
    assert re.search(r"passed +server is not its base", served.printed)

    assert held.live == best["id"]
    assert f"Worse than the release `{best['id']}`" in held.printed
    assert re.search(rf"{newest['id']} +held", listed.printed)

    assert re.search(rf"failed +server is not the release before, {best['id']}", stale.printed)
    assert re.search(rf"passed +server is not the release before, {best['id']}", renewed.printed)

    assert rolled_back.live == best["id"]
    assert re.search(
        rf"passed +server is not the release before, {newest['id']}", rolled_back.printed
    )
