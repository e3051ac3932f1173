"""`verify --server` against llama-server, with releases that are hard to tell apart."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import weightship
from tests.targets.gguf import kit
from weightship.checks.server.client import API_KEY
from weightship.targets.gguf import ollama

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gguf server")]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return kit.save_model_to_serve(tmp_path_factory.mktemp("ascii") / "base")


@pytest.fixture(scope="module")
def light_adapter(base):
    tiny.save_adapter(base.with_name("light"), base, size=0.003)
    return base.with_name("light")


@pytest.fixture(scope="module")
def releases(base, light_adapter, tmp_path_factory):
    """`first` and then `second` went live. The others lie apart."""
    kit.llama_cpp()
    folder = tmp_path_factory.mktemp("served")
    live = {"output": folder / "live/{id}", "latest": folder / "live/latest"}
    types = ["F16", "Q4_K_M"]
    with pytest.MonkeyPatch.context() as patch:
        kit.fork_workers(patch)
        patch.setattr(ollama, "find_ollama", lambda: None)
        made = {
            "base": kit.release(base, folder / "base/out", types),
            "light": kit.release(light_adapter, folder / "light/out", types),
        }
        patch.setattr(ollama, "find_ollama", kit.ollama)  # Without it, a release is held.
        for seed, name in enumerate(("first", "second")):
            tiny.save_adapter(folder / name, base, size=0.03, seed=seed)
            made[name] = kit.release(folder / name, types=types, **live)
    return made | {"plain": tiny.release(folder / "second", folder / "plain/out")}


@pytest.fixture
def serve(releases):
    with contextlib.ExitStack() as stack:

        def start(name, file_type="F16", *options):
            path = releases[name].path / f"gguf/chat-{file_type}.gguf"
            return stack.enter_context(
                kit.llama_server(kit.llama_cpp().server, "-m", path, *options)
            )

        yield start


@pytest.mark.parametrize("file_type", ["F16", "Q4_K_M"])
def test_a_release_is_told_from_the_one_before(releases, serve, file_type):
    latest = releases["second"].path.with_name("latest")
    before = f"is not the release before, {releases['first'].id}"
    status, findings = kit.verify(latest, serve("second", file_type))
    assert (status, findings[before], findings["is not its base"]) == (0, "passed", "passed")
    status, findings = kit.verify(latest, serve("first", file_type))
    assert (status, findings[before]) == (1, "failed")


def test_a_release_without_gguf_files(releases, serve):
    checks = weightship.verify(releases["plain"], server=serve("second") + "/v1/")
    assert [each.status for each in checks if each.name == "server is not its base"] == ["passed"]
    with pytest.raises(weightship.CheckFailed, match="does not answer like this release"):
        weightship.verify(releases["plain"], server=serve("base"))


def test_a_base_never_passes_for_a_light_fine_tune(releases, serve):
    assert kit.verify(releases["light"], serve("light"))[0] == 0
    assert kit.verify(releases["light"], serve("base"))[0] == 1
    status, findings = kit.verify(releases["light"], serve("base", "Q4_K_M"))
    assert (status, findings["is not its base"]) == (4, "cannot tell")


def refusing_log_probabilities(request, answer):
    return 400 if any(choice.get("logprobs") for choice in answer.get("choices", ())) else None


@pytest.mark.parametrize("served", ["second", "base"])
def test_a_server_without_log_probabilities_cannot_tell(releases, serve, served):
    server, expected = serve(served), {"prompts": "passed", "answers": "cannot tell"}
    for edit in (kit.without_odds, refusing_log_probabilities):
        with kit.relay(server, edit) as url:
            assert kit.verify(releases["second"], url) == (4, expected)
            with pytest.raises(weightship.CannotTell, match="gives no log-probabilities"):
                weightship.verify(releases["second"], server=url)


def test_a_release_with_no_record_cannot_tell(serve):
    old = Path(__file__).parents[2] / "release/format-1"
    assert kit.verify(old, serve("base")) == (4, {"answers": "cannot tell"})


def slightly_off(request, answer):
    """As another runtime is: near enough to pass, but not so near as only the same weights are."""
    for choice in answer.get("choices", ()):
        for token in choice["logprobs"]["content"]:
            for top in token["top_logprobs"]:
                top["logprob"] -= 0.1


def test_a_release_before_that_is_gone_cannot_be_ruled_out(releases, serve, tmp_path):
    copy = shutil.copytree(releases["second"].path.parent, tmp_path / "live", symlinks=True)
    shutil.rmtree(copy / releases["first"].id)
    with kit.relay(serve("second"), slightly_off) as url:
        status, findings = kit.verify(copy / "latest", url)
    before = f"is not the release before, {releases['first'].id}"
    assert (status, findings["answers"], findings[before]) == (4, "passed", "cannot tell")


def test_the_key_is_sent_and_never_shown_and_no_torch_is_loaded(releases, serve, monkeypatch):
    def verify(url):
        code = (
            "import sys; sys.modules.update(torch=None, transformers=None); "
            "from weightship.cli import main; main()"
        )
        command = [sys.executable, "-c", code, "verify", releases["plain"].path, "--server", url]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert "sesame" not in done.stdout + done.stderr
        return done.returncode, done.stderr

    def repeating_the_key(request, answer):
        answer["error"] = request.headers["Authorization"]
        return 500

    url = serve("second", "F16", "--api-key", "open-sesame")
    monkeypatch.setenv("OPENAI_API_KEY", "open-sesame")
    status, said = verify(url)
    assert status == 2 and API_KEY in said
    monkeypatch.setenv(API_KEY, "open-sesame")
    assert verify(url)[0] == 0
    with kit.relay(
        url, lambda request, answer: answer.clear() or repeating_the_key(request, answer)
    ) as loud:
        status, said = verify(loud)
    assert status == 2 and "Bearer ***" in said


def test_what_is_no_such_server_is_bad_input(releases, serve):
    def refused(url, message):
        with pytest.raises(weightship.Error, match=message) as caught:
            weightship.verify(releases["plain"], server=url)
        assert caught.value.exit_status == 2

    refused("", "should be a URL")
    refused("127.0.0.1:8080", "should be a URL")
    url = serve("base")
    with kit.relay(url, lambda _, answer: answer.update(data=[{"id": "a"}, {"id": "b"}])) as two:
        refused(two, "Name one with --model")
    with kit.relay(url, lambda _, answer: answer.update(choices=[])) as empty:
        refused(empty, "not as an OpenAI-compatible server does")
    refused(empty, "does not answer")


def test_the_record_changes_no_id_and_quotes_only_its_own_questions(base, light_adapter, tmp_path):
    recorded = tiny.release(light_adapter, tmp_path / "a", verify={"prompts": ["A secret."]})
    unrecorded = tiny.release(light_adapter, tmp_path / "b", verify={"behaviour": False})
    assert (recorded.id, unrecorded.manifest.answers) == (unrecorded.id, None)
    record = recorded.manifest.answers.model_dump_json()
    assert "Who are you?" in record and "secret" not in record and "brief" not in record
