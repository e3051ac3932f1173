"""Fine-tunes of today's families, as they are published, answer as trained in every runtime."""

import json
import subprocess

import families
import httpx
import numpy as np
import pytest
import tiny
import torch
import transformers
from tokenizers import AddedToken

import weightship
from tests.targets.gguf import kit
from tests.targets.gguf.test_families import GEMMA, GEMMA_CHAT, GEMMA_ROLES
from weightship.inference.measures import logit_distance
from weightship.inspection import tensor_listing
from weightship.storage.files import LocalFile
from weightship.targets.gguf import (
    context,
    converter,
    corrections,
    installation,
    libllama,
    metadata,
    ollama_answers,
    prompts,
    vision_families,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

IN_OLLAMA = "qwen3_5 qwen3_5_moe qwen3_next gemma3_text gpt_oss phi4 ministral3 lfm2".split()
NOT_IN_OLLAMA = (
    "qwen3_vl gemma3n_text gemma4 gemma4_moe deepseek_v3 nemotron_h nemotron_h_moe"
).split()
IDS = list(range(40, 100))


@pytest.fixture
def with_ollama(quick, monkeypatch):
    monkeypatch.setattr(ollama_answers, "find_ollama", kit.ollama)


def distance_in(prefix, path, ids, expected, length=256):
    """How far a file's logits are from those expected, in the llama.cpp of that prefix."""

    def run():
        llama_cpp = installation._first_llama_cpp([prefix])
        with libllama.load_model(llama_cpp, path, length=length, threads=1) as model:
            return np.stack(list(model.feed(ids)))

    return logit_distance(expected, kit.in_a_fork(run))


def error_in_9222(out, live, **options):
    expected = live(input_ids=torch.tensor([IDS])).logits[0].detach().numpy()
    path = out / "gguf/chat-F16.gguf"
    return distance_in(kit.older_llama_cpp(), path, IDS, expected, **options).error


def after_correcting(monkeypatch, edit):
    """`edit` takes the converter's `ModelBase` and its object for the model, at first None."""

    def correct_converter(conversion):
        corrections.correct_converter(conversion)
        edit(conversion.ModelBase, None)

    def correct_model(model, base):
        corrections.correct_model(model, base)
        edit(base, model)

    monkeypatch.setattr(converter, "correct_converter", correct_converter)
    monkeypatch.setattr(converter, "correct_model", correct_model)


@pytest.mark.parametrize("family", [*IN_OLLAMA, *NOT_IN_OLLAMA])
def test_a_full_fine_tune(family, tmp_path, out, with_ollama):
    """It lacks the draft layer, tokenizer.model, and the weights that transformers never reads."""
    base = families.save_base(tmp_path / "base", family)
    live = families.save_full(tmp_path / "full", base)
    # In float32, the F16 file's rounding may pick another expert in build 9222.
    live.bfloat16().save_pretrained(tmp_path / "full")
    release = kit.release(tmp_path / "full", out, base=str(base))
    checks = kit.checks(release)
    assert checks["gguf F16 in llama.cpp"].status == "passed"
    assert error_in_9222(out, families.load(tmp_path / "full")) < 0.01
    assert (out / "gguf/Modelfile").exists() == (family in IN_OLLAMA)
    if family in IN_OLLAMA:
        assert checks["Ollama answers"].status == "passed"
    if "vision_config" in families.FAMILIES[family].config:
        assert checks["gguf picture in llama-server"].status == "passed"


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h"])
def test_an_adapter(family, tmp_path, out, with_ollama):
    """The release has the base's draft layer, `auto_map` and older config."""
    live = families.save_lora(tmp_path / "lora", families.save_base(tmp_path / "base", family))
    kit.release(tmp_path / "lora", out)
    assert error_in_9222(out, live) < 0.01
    assert (out / "gguf/Modelfile").exists() == (family in IN_OLLAMA)


class TestOllama:
    @pytest.mark.parametrize(
        ("edit", "fault"),
        [
            (lambda base, model: setattr(base, "no_mtp", False), "layer 4 missing attn_qkv"),
            (
                lambda base, model: model and delattr(model, "_SHARED_INPUT_MERGES"),
                "layer 0 missing attn_qkv",
            ),
        ],
        ids=["draft layer", "joined matrices"],
    )
    def test_a_file_that_it_cannot_load_gets_no_modelfile(
        self, edit, fault, tmp_path, out, with_ollama, monkeypatch
    ):
        after_correcting(monkeypatch, edit)
        base = families.save_base(tmp_path / "base", "qwen3_5")
        checks = kit.checks(kit.release(base, out, task="text-generation"))
        assert checks["gguf F16 in llama.cpp"].status == "passed"
        assert fault in checks["Ollama Modelfile"].detail
        assert not (out / "gguf/Modelfile").exists()
        card = (out / "README.md").read_text()
        assert "has no Modelfile, since Ollama" in card and "ollama create" not in card

    @pytest.mark.parametrize("groups", [1, 2])
    def test_nor_does_one_that_it_computes_wrongly(self, groups, tmp_path, out, with_ollama):
        """Its engine ignores DeepSeek's groups of experts."""
        base = families.save_base(tmp_path / "base", "deepseek_v3", torch.bfloat16, n_group=groups)
        checks = kit.checks(kit.release(base, out, ["Q4_K_M"]))
        assert (out / "gguf/Modelfile").exists() == (groups == 1)
        assert ("computes this model wrongly" in checks["Ollama Modelfile"].detail) == (groups == 2)

    def test_nor_one_whose_prompt_it_splits_otherwise(self, tmp_path, out, with_ollama):
        """For Qwen3, its engine has Qwen's rules built in, which part the digits."""
        tokenizer = kit.bpe(template=kit.CHATML.replace("brief", "25 or 95 or 500 or 750"))
        checks = kit.checks(kit.release(kit.save_model(tmp_path / "b", "qwen3", tokenizer), out))
        assert "splits a prompt into" in checks["Ollama Modelfile"].detail


class TestLongRope:
    ROPE = {"type": "longrope", "short_factor": [1.1] * 24, "long_factor": [30.0] * 24}  # noqa: RUF012

    def test_a_short_text_is_right_in_a_long_context(self, tmp_path, out, monkeypatch):
        base = families.save_base(tmp_path / "base", "phi4", rope_scaling=self.ROPE)
        release = kit.release(base, out)
        assert "PARAMETER num_ctx 4096" in (out / "gguf/Modelfile").read_text()
        assert any("LongRoPE" in change for change in release.manifest.changes)
        assert error_in_9222(out, families.load(base), length=8192) < 0.01

        monkeypatch.setattr(converter, "correct_model", lambda *_: None)
        kit.release(base, tmp_path / "uncorrected")
        assert error_in_9222(tmp_path / "uncorrected", families.load(base), length=8192) > 0.1

    def test_one_set_of_factors_needs_no_cap(self, tmp_path):
        rope = self.ROPE | {"short_factor": self.ROPE["long_factor"]}
        base = families.save_base(tmp_path / "base", "phi4", rope_scaling=rope)
        plan = weightship.tasks.load_checkpoint(str(base))
        assert context.context_cap(plan.release.model) is None


class TestTokenizers:
    def test_sentencepiece_without_its_model_file(self, tmp_path, out):
        """The converter alone would give every piece the same score."""
        base = families.save_base(tmp_path / "base", "mistral")
        (base / "tokenizer.model").unlink()
        assert kit.checks(kit.release(base, out))["gguf token ids"].status == "passed"
        assert not (out / "tokenizer.model").exists()

    @pytest.mark.parametrize("kept", [(), ("tokenizer.model",), ("tokenizer.model", "decoder")])
    def test_gemmas_runs_of_spaces(self, kept, tmp_path, out):
        """They are added tokens, in SentencePiece's spelling."""
        runs, base = ["\u2581" * count for count in range(2, 9)], tmp_path / "base"
        tokenizer = kit.sentencepiece(
            base, "GemmaTokenizer", GEMMA_CHAT, user_defined_symbols=runs, **GEMMA_ROLES
        )
        tokenizer.add_tokens([AddedToken(run, normalized=False) for run in runs])
        kit.save_model(base, "gemma3_text", tokenizer, **GEMMA)
        if "decoder" in kept:
            added = json.loads((base / "tokenizer.json").read_text())["added_tokens"]
            decoder = {token.pop("id"): token for token in added}
            tiny.edit_json(base / "tokenizer_config.json", added_tokens_decoder=decoder)
        if not kept:
            (base / "tokenizer.model").unlink()
        kit.release(base, out)
        request = {"tokens": tokenizer.encode("if a:    b", add_special_tokens=False)}
        assert tokenizer.convert_tokens_to_ids(runs[2]) in request["tokens"]
        with kit.llama_server(kit.llama_cpp().server, "-m", out / "gguf/chat-F16.gguf") as url:
            answer = httpx.post(f"{url}/detokenize", json=request, trust_env=False)
        assert answer.json()["content"] == "if a:    b"

    def test_a_token_that_only_tokenizer_json_has(self, tmp_path, out):
        base = families.save_base(tmp_path / "base", "gemma2", vocab_size=456)
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(["<laugh>"])
        tokenizer.save_pretrained(base)
        assert "<laugh>" not in (base / "tokenizer_config.json").read_text()
        kit.release(base, out)
        with kit.llama_server(kit.llama_cpp().server, "-m", out / "gguf/chat-F16.gguf") as url:
            answer = httpx.post(f"{url}/tokenize", json={"content": "a<laugh>"}, trust_env=False)
        assert answer.json()["tokens"] == tokenizer.encode("a<laugh>", add_special_tokens=False)

    def test_a_special_token_without_a_row_stays_in_the_release(self, tmp_path, out):
        tokenizer = kit.bpe()
        rows = len(tokenizer)
        tokenizer.add_special_tokens({"pad_token": "<rowless>"})
        base = kit.save_model(tmp_path / "b", tokenizer=tokenizer, vocab_size=rows, pad_token_id=0)
        assert kit.checks(kit.release(base, out))["gguf token ids"].status == "passed"
        assert json.loads((out / "tokenizer_config.json").read_text())["pad_token"] == "<rowless>"

    @pytest.mark.parametrize("after_a_role", ["", "\\n"], ids=["published", "with a line break"])
    def test_phi_4s_markers_swallow_blanks(self, after_a_role, tmp_path, out, monkeypatch):
        base = families.save_base(tmp_path / "base", "phi4")
        template = base / "chat_template.jinja"
        template.write_text(template.read_text().replace("'|>'", f"'|>{after_a_role}'"))
        kit.release(base, out)
        assert (out / "gguf/Modelfile").exists() == (not after_a_role)
        chat = [{"role": "user", "content": "\n    return 1 "}]
        expected = transformers.AutoTokenizer.from_pretrained(base).apply_chat_template(
            chat, add_generation_prompt=True
        )
        program = kit.older_llama_cpp() / "bin/llama-server"
        with (
            kit.llama_server(program, "-m", out / "gguf/chat-F16.gguf") as url,
            httpx.Client(base_url=url, trust_env=False) as server,
        ):
            prompt = server.post("/apply-template", json={"messages": chat}).json()["prompt"]
            assert prompts.tokenize(server, prompt, special=True) == expected["input_ids"]

        monkeypatch.setattr(metadata, "stripping_markers", lambda *_: None)
        with pytest.raises(weightship.CheckFailed, match="renders a chat unlike transformers"):
            kit.release(base, tmp_path / "unwrapped")

    def test_another_class_than_the_family_was_published_with(self, tmp_path, out):
        base = families.save_base(tmp_path / "base", "phi4")
        tiny.edit_json(base / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
        assert kit.checks(kit.release(base, out))["gguf token ids"].status == "passed"


@pytest.mark.skipif("gemma3n" not in families.FAMILIES, reason="needs timm and torchvision")
@pytest.mark.parametrize("save", [families.save_lora, families.save_full])
def test_gemma_3n_with_its_towers(save, tmp_path, out):
    base = families.save_base(tmp_path / "base", "gemma3n")
    save(tmp_path / "whole", base)
    with pytest.raises(weightship.InputError, match="train the language model alone"):
        kit.release(tmp_path / "whole", out, base=str(base))
    live = save(tmp_path / "text", base, towers=False)
    kit.release(tmp_path / "text", out, base=str(base))
    assert error_in_9222(out, live) < 0.01


class TestGemma4:
    def test_an_adapter_on_a_base_that_transformers_saved(self, tmp_path, out):
        """That base lacks the keys and values that no layer uses, and llama.cpp demands.

        The adapter also unties the head, which is no part of the projector file.
        """
        base = families.save_base(tmp_path / "base", "gemma4")
        families.save_full(tmp_path / "resaved", base)
        targets = r"lm_head|.*language_model.*_proj"
        live = families.save_lora(tmp_path / "lora", tmp_path / "resaved", target_modules=targets)
        kit.release(tmp_path / "lora", out)
        assert error_in_9222(out, live) < 0.01

    def test_a_build_that_would_misread_its_pictures_refuses_them(self, tmp_path, out, monkeypatch):
        base = families.save_base(tmp_path / "base", "gemma4")
        assert kit.checks(kit.release(base, out))["gguf picture in llama-server"].status == "passed"
        model, projector = out / "gguf/chat-F16.gguf", out / "gguf/mmproj-chat-F16.gguf"
        older = kit.older_llama_cpp()
        command = [older / "bin/llama-server", "-m", model, "--mmproj", projector, "--offline"]
        started = subprocess.run(
            [*command, "--host", tmp_path / "s.sock"], capture_output=True, text=True, timeout=120
        )
        assert started.returncode and "update llama.cpp" in started.stderr
        listing = tensor_listing.list_gguf(LocalFile(projector), values=True)
        assert listing["totals"]["parameters_by_dtype"]["F8_E4M3"] == 1

        monkeypatch.setenv(installation.OWN_LLAMA_CPP, str(older))
        with pytest.raises(weightship.InputError, match="too old for the pictures"):
            kit.release(base, tmp_path / "refused")
        monkeypatch.setattr(vision_families.Gemma4, "needs_newer_build", False)
        with pytest.raises(weightship.CheckFailed, match="does not answer about a picture like"):
            kit.release(base, tmp_path / "misread")

    def test_plain_text_gets_no_bos_that_the_tokenizer_would_not_add(
        self, tmp_path, out, monkeypatch
    ):
        base, text = families.save_base(tmp_path / "base", "gemma4"), "The ferry\n\nleaves 東"
        kit.release(base, out, task="text-generation")
        for program in (kit.llama_cpp().server, kit.older_llama_cpp() / "bin/llama-server"):
            with kit.llama_server(program, "-m", out / "gguf/chat-F16.gguf") as url:
                request = {"content": text, "add_special": True}
                ids = httpx.post(f"{url}/tokenize", json=request, trust_env=False).json()["tokens"]
            assert ids == transformers.AutoTokenizer.from_pretrained(base).encode(text)

        monkeypatch.setattr(converter, "stop_forcing_bos", lambda writer: None)
        with pytest.raises(weightship.CheckFailed, match=r"adds the ids \[2\] to every text"):
            kit.release(base, tmp_path / "forced", task="text-generation")

    def test_a_sound_that_llama_cpp_hears_otherwise_is_stopped(self, tmp_path, out):
        base = families.save_base(tmp_path / "base", "gemma4")
        settings = json.loads((base / "processor_config.json").read_text())
        extractor = settings["feature_extractor"] | {"max_frequency": 3000.0}
        tiny.edit_json(base / "processor_config.json", feature_extractor=extractor)
        with pytest.raises(weightship.CheckFailed, match="does not answer about a sound like"):
            kit.release(base, out)

    def test_a_picture_that_llama_cpp_would_attend_to_otherwise(self, tmp_path, out):
        base = families.save_base(tmp_path / "base", "gemma4", use_bidirectional_attention=None)
        families.save_lora(tmp_path / "lora", base)
        with pytest.raises(weightship.InputError, match="use_bidirectional_attention"):
            kit.release(tmp_path / "lora", out)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"num_hidden_layers": 3}),
        ("lfm2", {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2}),
    ],
)
def test_ollama_runs_the_first_layers_of_a_large_file(
    family, settings, tmp_path, out, with_ollama, monkeypatch
):
    monkeypatch.setattr("weightship.targets.gguf.first_layers._WHOLE_BYTES", 0)
    model = kit.save_model(tmp_path / "model", family, block_auto_adjust_ff_dim=False, **settings)
    check = kit.checks(kit.release(model, out, ["Q8_0"]))["Ollama answers"]
    assert check.status == "passed" and "the first layers of the Q8_0 file" in check.detail
    assert not (out / "gguf/first-layers.gguf").exists()
