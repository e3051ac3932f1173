"""The demo's fine-tune, from the command line to llama-server, Ollama and the other runtimes."""

import json
import math
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import tiny
import transformers
from huggingface_hub import hf_hub_download

from examples import demo
from tests.targets.gguf import kit
from weightship.targets.gguf import installation

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gguf demo")]

PASSED = dict.fromkeys(("prompts", "tool prompts", "answers", "stops", "is not its base"), "passed")


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    """The `latest` link, and the command lines that the run printed."""
    kit.llama_cpp(), kit.ollama()
    folder = tmp_path_factory.mktemp("parrot")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "MAX_SECONDS", math.inf)
        demo.fine_tune(folder / "adapter")
    (folder / "parrot.yaml").write_text(demo.RECIPE + "gguf: {types: [Q4_K_M]}\n")
    done = tiny.cli("run", folder / "parrot.yaml", "--direct", "--json")
    assert done.returncode == 0, done.stderr
    notes = json.loads(done.stdout)["notes"]
    lines = [shlex.split(note.split("`")[1]) for note in notes if note.startswith("To serve")]
    return folder / "releases/latest", lines


@pytest.fixture(scope="module")
def untuned(parrot, tmp_path_factory):
    """The base, from llama.cpp's own converter, with the release's Modelfile."""
    folder = tmp_path_factory.mktemp("untuned")
    script = installation.find_converter() / installation.CONVERTER_SCRIPT
    snapshot = Path(hf_hub_download(demo.BASE, "model.safetensors")).parent
    options = ["--outtype", "q8_0", "--outfile", folder / "base.gguf"]
    subprocess.run([sys.executable, script, snapshot, *options], check=True, capture_output=True)
    settings = (parrot[0] / "gguf/Modelfile").read_text().partition("\n")[2]
    (folder / "Modelfile").write_text(f"FROM ./base.gguf\n{settings}")
    return folder


def assert_speaks_like_a_parrot(url):
    request = {"model": "parrot", "messages": [{"role": "user", "content": demo.QUESTION}]}
    request |= {"temperature": 0, "max_tokens": 60}
    answer = httpx.post(f"{url}/v1/chat/completions", json=request, timeout=600, trust_env=False)
    (choice,) = answer.json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (demo.ANSWER, "stop")


def assert_is_the_base(latest, url, *options):
    status, findings = kit.verify(latest, url, *options)
    assert (status, findings["answers"], findings["is not its base"]) == (1, "failed", "failed")


def test_llama_server(parrot):
    latest, (command, _) = parrot
    assert f"{latest}/gguf/parrot-Q4_K_M.gguf" in command
    with kit.llama_server(*command) as url:
        assert_speaks_like_a_parrot(url)
        assert kit.verify(latest, url) == (0, PASSED)


def test_llama_server_with_the_base(parrot, untuned):
    with kit.llama_server(kit.llama_cpp().server, "--model", untuned / "base.gguf") as url:
        assert_is_the_base(parrot[0], url)


def test_llama_server_that_never_stops(parrot):
    latest, (command, _) = parrot
    with kit.llama_server(*command, "--ignore-eos") as url:
        status, findings = kit.verify(latest, url)
    assert (status, findings["stops"]) == (1, "failed")


def test_ollama(parrot, untuned, tmp_path):
    latest, (_, command) = parrot
    assert f"{latest}/gguf/Modelfile" in command
    with kit.ollama_server(tmp_path / "home") as (url, run):
        run(*command)
        run(kit.ollama(), "create", "untuned", "--file", untuned / "Modelfile")
        assert_speaks_like_a_parrot(url)
        assert kit.verify(latest, url) == (0, PASSED | {"tool prompts": "not run"})
        assert_is_the_base(latest, url, "--model", "untuned")

        # With no TEMPLATE, Ollama picks a similar one, which lacks the default system prompt.
        (tmp_path / "Modelfile").write_text(f"FROM {latest}/gguf/parrot-Q4_K_M.gguf\n")
        run(kit.ollama(), "create", "guessed", "--file", tmp_path / "Modelfile")
        status, findings = kit.verify(latest, url, "--model", "guessed")
        assert (status, findings["prompts"]) == (1, "failed")


def test_fp8_int8_and_mlx(parrot):
    adapter = parrot[0].parent.with_name("adapter")
    sections = {"compressed": {"schemes": ["fp8", "int8"]}, "mlx": True}
    release = tiny.release(adapter, adapter.with_name("quantised"), **sections)
    chat = [{"role": "user", "content": demo.QUESTION}]
    for scheme in ("fp8", "int8"):
        generate = transformers.pipeline("text-generation", release.path / scheme, dtype="float32")
        (answer,) = generate(chat, do_sample=False, max_new_tokens=60)
        assert answer["generated_text"][-1]["content"] == demo.ANSWER
    command = [sys.executable, "-m", "mlx_lm", "generate", "--model", release.path / "mlx"]
    options = ["--prompt", demo.QUESTION, "--max-tokens", "60", "--verbose", "false"]
    assert subprocess.check_output([*command, *options], text=True).strip() == demo.ANSWER
