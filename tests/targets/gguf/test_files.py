"""What is written, and what is refused before anything is."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import tiny
import torch
import transformers
from click.testing import CliRunner
from tokenizers import AddedToken, Tokenizer

import weightship
from tests.targets.gguf import kit
from weightship import tasks
from weightship.checkpoints.formats.gguf_file import read_header
from weightship.cli import commands
from weightship.storage.files import MemoryFile
from weightship.targets.gguf import installation, ollama, pre_tokenizers, stand_in, ties

TYPES = ["Q4_K_M", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_S", "Q3_K_M", "Q2_K"]
STOPS = ["<over>", "<a>", "<b>", "<c>"]
RECIPE = {
    "name": "my {chat} phi-3",
    "vocab": {"add_tokens": ["333", "🚀", *STOPS[1:]], "extra_stop_tokens": STOPS},
    "generation": {"temperature": 0.5, "repetition_penalty": 1.25},
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Wide enough for K-quants, and in float32, so that each type rounds."""
    kit.llama_cpp()
    folder = tmp_path_factory.mktemp("types")
    base = kit.save_model(
        folder / "base", dtype=torch.float32, hidden_size=256, initializer_range=0.04
    )
    with pytest.MonkeyPatch.context() as patch:
        kit.fork_workers(patch)
        patch.setattr(ollama, "find_ollama", lambda: None)
        return base, kit.release(base, folder / "out", TYPES, **RECIPE)


def file_of(release, file_type):
    return release.path / f"gguf/my-chat-phi-3-{file_type}.gguf"


@pytest.mark.slow
@pytest.mark.xdist_group("gguf files")
class TestRelease:
    @pytest.mark.parametrize("file_type", [t for t in TYPES if t.startswith("Q")])
    def test_bytes_are_those_of_llama_quantize(self, released, file_type, tmp_path):
        _, release = released
        command = [
            kit.llama_cpp().quantize,
            file_of(release, "F16"),
            tmp_path / "theirs",
            file_type,
        ]
        subprocess.run([*command, "1"], check=True, capture_output=True)
        assert file_of(release, file_type).read_bytes() == (tmp_path / "theirs").read_bytes()

    def test_tensors_are_those_of_the_converter(self, released, tmp_path):
        """Its own command does not know this tokenizer, so it is told the name."""
        _, release = released
        script = installation.find_converter() / installation.CONVERTER_SCRIPT
        code = (
            f"import runpy, sys; sys.path.insert(0, {str(script.parent)!r}); import conversion; "
            "conversion.TextModel.get_vocab_base_pre = lambda *_: 'gpt-2'; "
            f"runpy.run_path({str(script)!r}, run_name='__main__')"
        )
        options = ["--outtype", "f16", "--outfile", tmp_path / "theirs.gguf"]
        subprocess.run([sys.executable, "-c", code, release.path, *options], check=True)
        ours, theirs = (
            {t.name: t.data.tobytes() for t in gguf.GGUFReader(path).tensors}
            for path in (file_of(release, "F16"), tmp_path / "theirs.gguf")
        )
        assert ours == theirs

    def test_the_same_inputs_give_the_same_bytes_anywhere(self, released, quick, tmp_path):
        base, first = released
        moved = shutil.copytree(base, tmp_path / "elsewhere-7B-v2")
        second = kit.release(moved, tmp_path / "other", TYPES, **RECIPE)
        assert second.id == first.id
        names = [name for name in first.manifest.files if name.startswith("gguf/")]
        assert len(names) == len(TYPES) + 2
        assert all(first.manifest.files[name] == second.manifest.files[name] for name in names)
        again = kit.release(moved, tmp_path / "other", TYPES, **RECIPE)
        assert (again.status, again.notes) == ("up to date", second.notes)

    def test_every_stop_and_generation_default_arrives(self, released):
        _, release = released
        assert all(f"`{stop}`" in kit.checks(release)["gguf stops"].detail for stop in STOPS)
        lines = (release.path / "gguf/Modelfile").read_text().splitlines()
        assert lines[0] == "FROM ./my-chat-phi-3-Q4_K_M.gguf"
        wanted = ['stop "<c>"', "temperature 0.5", "top_k 50", "top_p 1.0", "repeat_penalty 1.25"]
        assert {f"PARAMETER {each}" for each in wanted} <= set(lines)
        with kit.llama_server(kit.llama_cpp().server, "-m", file_of(release, "Q8_0")) as url:
            found = kit.httpx.get(f"{url}/props", trust_env=False).json()
        defaults = found["default_generation_settings"]["params"]
        expected = {"temperature": 0.5, "top_k": 50, "min_p": 0, "repeat_penalty": 1.25}
        assert {key: defaults[key] for key in expected} == expected

    def test_verify_covers_the_files(self, released, tmp_path):
        copy = shutil.copytree(released[1].path, tmp_path / "copy")
        weightship.verify(copy)
        (copy / "gguf/Modelfile").write_text("FROM other")
        with pytest.raises(weightship.CheckFailed, match="changed: gguf/Modelfile"):
            weightship.verify(copy)

    @pytest.mark.parametrize("file_type", ["BF16", "Q8_0", "Q4_K_M"])
    def test_one_wrong_row_breaks_the_tie(self, released, file_type, tmp_path):
        _, release = released
        path = shutil.copy(file_of(release, file_type), tmp_path / "edited.gguf")
        tensor = next(
            t for t in gguf.GGUFReader(path, "r+").tensors if t.name == "token_embd.weight"
        )
        tensor.data[333] = tensor.data[334]
        files = {each: file_of(release, each) for each in TYPES} | {file_type: path}
        with pytest.raises(
            weightship.CheckFailed, match=r"^edited.*\s+values: token_embd\.weight$"
        ):
            ties.check_ties(kit.llama_cpp(), files)

    def test_inspect_agrees_with_the_gguf_package(self, released):
        path = file_of(released[1], "Q4_K_M")
        shown = CliRunner().invoke(commands, ["inspect", str(path), "--values", "--json"])
        found = json.loads(shown.stdout)
        rows = {row["name"]: row for row in found["tensors"]}
        tensors = gguf.GGUFReader(path).tensors
        assert len(rows) == len(tensors)
        for tensor in tensors:
            row, values = rows[tensor.name], gguf.dequantize(tensor.data, tensor.tensor_type)
            assert (row["shape"], row["dtype"]) == (list(values.shape), tensor.tensor_type.name)
            assert (row["bytes"], row["max"]) == (tensor.n_bytes, values.max())
        assert (found["architecture"], found["quantisation"]) == ("llama", "Q4_K_M")
        text = CliRunner().invoke(commands, ["inspect", str(path)]).stdout
        assert "tokenizer.chat_template" in text and "Q6_K" in text

    def test_it_is_no_checkpoint(self, released, out):
        with pytest.raises(weightship.InputError, match="is a GGUF file"):
            tiny.release(file_of(released[1], "F16"), out)


def test_a_damaged_header_is_read_or_refused(tmp_path):
    stand_in.write_stand_in(tmp_path / "small.gguf")
    content = (tmp_path / "small.gguf").read_bytes()
    end = min(tensor.offset for tensor in read_header(MemoryFile("x", content)).tensors.values())
    chance, refused = np.random.default_rng(0), 0
    for _ in range(300):
        damaged = bytearray(content)
        damaged[chance.choice([*range(400), *range(end - 700, end)])] = chance.choice([1, 9, 255])
        try:
            read_header(MemoryFile("x", bytes(damaged)))
        except weightship.InputError:
            refused += 1
    assert refused > 50
    for length in (3, 20, end // 2, len(content) - 40):
        with pytest.raises(weightship.InputError, match=r"ends inside its header|truncated"):
            read_header(MemoryFile("x", content[:length]))


def test_a_pre_tokenizer_is_known_again_after_tokens_were_added(tmp_path):
    backend = Tokenizer.from_str(kit.bpe().backend_tokenizer.to_str())
    backend.pre_tokenizer.add_prefix_space = True  # No rules that are known by themselves.
    backend.add_tokens(["33 3"])
    known = backend.encode("🚀 333 33 3").ids
    backend.add_tokens(["333", "other", "🚀"])
    backend.save(str(tmp_path / "tokenizer.json"))

    def by_fingerprint(tokenizer):
        if tokenizer.encode("🚀 333 33 3") != known:
            raise NotImplementedError
        return "known"

    tokenizer = SimpleNamespace(encode=lambda text: backend.encode(text).ids)
    assert pre_tokenizers.pre_tokenizer_name(tokenizer, tmp_path, by_fingerprint) == "known"
    known.append(0)
    with pytest.raises(weightship.InputError, match="no pre-tokenizer"):
        pre_tokenizers.pre_tokenizer_name(tokenizer, tmp_path, by_fingerprint)


@pytest.mark.slow
def test_a_token_that_swallows_spaces_is_refused(quick, tmp_path, out):
    tokenizer = kit.bpe()
    tokenizer.add_tokens([AddedToken("<pause>", rstrip=True)])
    with pytest.raises(weightship.CheckFailed, match="does not tokenize like"):
        kit.release(kit.save_model(tmp_path / "base", tokenizer=tokenizer), out)


@pytest.fixture
def refused_at_once(out):
    def check(checkpoint, message, **recipe):
        with pytest.raises(weightship.InputError, match=message):
            recipe = {"checkpoint": checkpoint, "output": out, "gguf": True, **recipe}
            weightship.run(recipe, dry_run=True)

    return check


def test_a_recipe_is_refused_without_llama_cpp(base, refused_at_once, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.delenv(installation.OWN_LLAMA_CPP, raising=False)
    refused_at_once(base, "Run `weightship setup gguf`")
    monkeypatch.setenv(installation.OWN_LLAMA_CPP, str(tmp_path))
    refused_at_once(base, "holds neither")


def test_ones_own_checkout_is_used(monkeypatch, tmp_path):
    tools, checkout = kit.llama_cpp(), tmp_path / "llama.cpp"
    (checkout / "build/bin").mkdir(parents=True)
    (checkout / "conversion").symlink_to(installation.find_converter() / "conversion")
    (checkout / "include").symlink_to(tools.header.parent)
    for part in (tools.server, tools.quantize, tools.library("llama")):
        (checkout / "build/bin" / part.name).symlink_to(part)
    monkeypatch.setenv(installation.OWN_LLAMA_CPP, str(checkout))
    converter, found = installation.require_llama_cpp()
    assert (converter, found.programs) == (checkout, checkout / "build/bin")


def test_what_llama_cpp_cannot_run_is_refused(base, light_adapter, refused_at_once, tmp_path):
    kit.llama_cpp()
    refused_at_once(light_adapter, "needs a merged model", lora={"merge": False})
    opt = kit.save_model(tmp_path / "opt", "opt", ffn_dim=64)
    refused_at_once(opt, "converter does not know OPTForCausalLM")
    classifier = transformers.LlamaForSequenceClassification(tiny.llama().config)
    refused_at_once(tiny.save_base(tmp_path / "classifier", classifier), "text-classification")
    refused_at_once(base, "gguf.types", gguf={"types": ["Q9"]})
    refused_at_once(base, "max_kl names Q2_K", gguf={"max_kl": {"Q2_K": 1}})


def test_a_converter_that_is_newer_than_the_runtime(base, refused_at_once, monkeypatch, tmp_path):
    kit.llama_cpp()
    newer = shutil.copytree(installation.find_converter(), tmp_path / "newer")
    constants = newer / "gguf-py/gguf/constants.py"
    constants.write_text(constants.read_text().replace('"llama",', '"llama9",'))
    monkeypatch.setenv(installation.OWN_LLAMA_CPP, str(newer))
    refused_at_once(base, "cannot run LlamaForCausalLM")


def test_disk_space_is_checked_before_converting(base, out, monkeypatch):
    kit.llama_cpp()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=30 << 20))
    with pytest.raises(weightship.InputError, match="The GGUF files need"):
        kit.release(base, out)
    assert not out.parent.exists()


@pytest.mark.slow
def test_the_task_gives_the_release_that_the_recipe_does(quick, base, tmp_path):
    with tasks.staging(tmp_path / "by-tasks", name="chat") as staged:
        staged = tasks.save_serving(tasks.load_checkpoint(str(base)), staged)
        release = tasks.publish(tasks.verify_hashes(tasks.export_gguf(staged)))
    assert release.id == kit.release(base, tmp_path / "by-recipe", gguf=True).id
