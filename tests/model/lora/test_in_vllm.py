"""The printed command makes the real vLLM answer like the live PEFT model, or none is printed."""

import re
import shlex
import shutil

import families
import httpx
import peft
import pytest
import tiny
import torch
import transformers
import vllm_server

import weightship
from tests.checkpoints.trainers.test_renamed_modules import rename
from weightship.model.lora.vllm_limits import CLASSES

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
IDS = tiny.IDS[:1]
# The parts of vLLM's joined q/k/v and gate/up layers get different ranks and scales.
UNEVEN = {
    "use_rslora": True,
    "rank_pattern": {"k_proj": 5, "up_proj": 9},
    "alpha_pattern": {"v_proj": 2, "layers.1.self_attn.o_proj": 11},
    "target_parameters": None,
}
BY_CLASS = {each.config["architectures"][0]: name for name, each in families.FAMILIES.items()}
BY_CLASS["Gemma4ForConditionalGeneration"] = "gemma4"  # The mixture shares keys with values.


def kept(checkpoint, output, lora=None, **recipe):
    """Releases an adapter unmerged, as the model `chat`. vLLM is the judge of its behaviour."""
    recipe = {"name": "chat", "verify": {"behaviour": False}} | recipe
    return tiny.release(checkpoint, output, lora={"merge": False} | (lora or {}), **recipe)


def printed(release):
    """Returns the words of the serve command that the run printed, or None."""
    found = re.search("To serve it: `(.*?)`", "\n".join(release.notes))
    return found and shlex.split(found[1])


def serving(command, *options, dtype="float32"):
    small = ["--max-model-len", "128", "--max-num-batched-tokens", "128"]
    return vllm_server.running([*command, *options, "--dtype", dtype, *small])


def post(url, path, **body):
    return httpx.post(url + path, json=body, timeout=120, trust_env=False).raise_for_status().json()


def expected_of(live):
    """Returns the log-probability of each token of IDS but the first."""
    return tiny.logits(live, IDS)[0, :-1].log_softmax(-1).gather(1, IDS[0, 1:, None])[:, 0]


def distance(url, name, expected):
    """Returns the mean distance of a served model's log-probabilities from the expected ones."""
    ids = IDS[0].tolist()
    answer = post(url, "/v1/completions", model=name, prompt=ids, max_tokens=1, prompt_logprobs=0)
    scored = zip(answer["choices"][0]["prompt_logprobs"][1:], ids[1:], strict=True)
    found = torch.tensor([each[str(token)]["logprob"] for each, token in scored])
    return float((found - expected).abs().mean())


def save_family(folder, kind):
    """Saves a tiny model of that class, in sizes that vLLM's CPU kernels take."""
    if kind == "GraniteForCausalLM":
        sizes = tiny.llama(hidden_size=64).config.to_diff_dict()
        del sizes["model_type"]
        config = transformers.GraniteConfig(**sizes, embedding_multiplier=3.0, logits_scaling=2.0)
        return tiny.save_base(folder, transformers.GraniteForCausalLM(config))
    wide = {"linear_key_head_dim": 128, "linear_value_head_dim": 128} if "3_5" in kind else {}
    return families.save_base(folder, BY_CLASS[kind], **wide)


def train(folder, base, *, ends=False, **settings):
    """Adapts the language model's linear layers, with `ends` the embeddings and the head too."""
    torch.manual_seed(1)
    settings = {"towers": False} | UNEVEN | settings
    if ends:
        probe = families.adapt_everything(families.load(base), **settings)
        settings["target_modules"] = [*probe.targeted_module_names, "embed_tokens", "lm_head"]
    live = families.adapt_everything(families.load(base), **settings)
    for name, parameter in live.named_parameters():
        if "lora_embedding_A" in name:
            torch.nn.init.normal_(parameter, std=0.005)
    live.save_pretrained(folder, save_embedding_layers=ends)
    return live


@pytest.mark.slow
@pytest.mark.parametrize("kind", CLASSES)
def test_every_listed_class_is_served_as_it_was_trained(kind, tmp_path, out):
    vllm_server.require()
    base = save_family(tmp_path / "base", kind)
    live = train(tmp_path / "adapter", base, ends=CLASSES[kind])
    command = printed(kept(tmp_path / "adapter", out))
    options = ["--language-model-only"] if hasattr(live.config, "text_config") else []
    if any(".experts." in name for name in live.state_dict()):  # The CPU cannot wrap experts.
        leaves = {name.rpartition(".")[2] for name in live.targeted_module_names}
        options += ["--lora-target-modules", *leaves]
    # The CPU's kernel for Qwen3.5's linear attention has no float32.
    dtype, bound = ("bfloat16", 0.05) if "3_5" in kind else ("float32", 1e-5)
    with serving(command, *options, dtype=dtype) as url:
        assert distance(url, "chat", expected_of(live)) < bound
        assert distance(url, str(base), expected_of(live)) > max(0.1, 5 * bound)


@pytest.mark.slow
def test_names_that_vllm_would_skip_or_refuse_are_rewritten(tmp_path):
    vllm_server.require()
    base = families.save_base(tmp_path / "base", "qwen3_vl")
    expected = expected_of(train(tmp_path / "own", base))
    for name in ("text", "wrapped"):
        shutil.copytree(tmp_path / "own", tmp_path / name)
    rename(tmp_path / "text", "model.language_model", "model")
    tiny.edit_tensors(
        tmp_path / "wrapped" / WEIGHTS,
        lambda ts: {k.replace(".self_attn", "._fsdp_wrapped_module.self_attn"): ts[k] for k in ts},
    )
    live = train(tmp_path / "towers", base, towers=True)
    for name, parameter in live.named_parameters():
        if ".visual." in name and "lora_B" in name:  # As after a training on text alone.
            parameter.data.zero_()
    live.save_pretrained(tmp_path / "towers")
    cases = {"text": expected, "wrapped": expected, "towers": expected_of(live)}

    checked = {"verify": {"behaviour": True}}
    releases = {n: kept(tmp_path / n, tmp_path / f"out-{n}", name=n, **checked) for n in cases}
    for name, release in releases.items():
        loaded = peft.PeftModel.from_pretrained(families.load(base), release.path)
        torch.testing.assert_close(expected_of(loaded), cases[name])
    command = printed(releases["text"])
    place = command.index("--lora-modules") + 1
    command[place:place] = [f"{name}={tmp_path}/out-{name}" for name in ("wrapped", "towers")]
    command[place:place] = [f"raw-{name}={tmp_path / name}" for name in ("text", "wrapped")]
    with serving(command, "--limit-mm-per-prompt", '{"video": 0, "image": 0}') as url:
        for name in cases:
            assert distance(url, name, cases[name]) < 1e-5, name
        # vLLM loads the checkpoints themselves without a word, and skips their modules.
        assert distance(url, "raw-text", expected_of(families.load(base))) < 1e-5
        assert distance(url, "raw-wrapped", expected) > 0.05


@pytest.mark.slow
def test_names_and_patterns_of_transformers_4_are_rewritten(tmp_path, out, monkeypatch):
    vllm_server.require()
    monkeypatch.chdir(tmp_path)  # The release names its base by a relative path.
    base, adapter = families.save_base(tmp_path / "base", "gemma3"), tmp_path / "adapter"
    pattern = {"model.language_model.layers.1.mlp.down_proj": 40}
    expected = expected_of(train(adapter, base, alpha_pattern=pattern))
    rename(adapter, "model.language_model", "language_model.model")
    release = kept(adapter, out, verify={"behaviour": True})
    torch.testing.assert_close(expected_of(peft.AutoPeftModel.from_pretrained(out)), expected)
    with serving(printed(release), "--language-model-only") as url:
        assert distance(url, "chat", expected) < 1e-5


@pytest.mark.slow
def test_cards_command_serves_the_releases_template_and_stop_token(tmp_path, out, monkeypatch):
    vllm_server.require()
    base = tiny.save_base(tmp_path / "base", tiny.llama(head_dim=16))
    live = tiny.save_adapter(tmp_path / "adapter", base, r=17, bias="all")
    template = "<s>{% for m in messages %}[{{ m.content }}]{% endfor %}>"
    (tmp_path / "chat.jinja").write_text(template)
    messages = [{"role": "user", "content": "Hello"}]
    prompt = tiny.tokenizer().apply_chat_template(messages, chat_template=template)["input_ids"]
    reply = live.generate(torch.tensor([prompt]), max_new_tokens=6)[0, len(prompt) :].tolist()
    stops = {"eos_token_id": [2, reply[2]]}
    kept(
        tmp_path / "adapter",
        out,
        vocab={"chat_template": tmp_path / "chat.jinja"},
        generation=stops,
    )

    command = shlex.split(re.search("```sh\n(.*?)```", (out / "README.md").read_text(), re.S)[1])
    assert command[2:6] == ["base", "--enable-lora", "--max-lora-rank", "32"]
    monkeypatch.chdir(out)
    request = {"model": "chat", "messages": messages, "temperature": 0, "max_tokens": 6}
    with serving([*command[:2], base, *command[3:]]) as url:
        answer = post(url, "/v1/chat/completions", **request, return_token_ids=True)
    assert answer["prompt_token_ids"] == prompt
    assert answer["choices"][0]["token_ids"] == reply[: reply.index(reply[2]) + 1]


@pytest.mark.slow
def test_pissa_on_its_residual_is_not_initialised_again(tmp_path):
    vllm_server.require()
    base = tiny.save_base(tmp_path / "base", tiny.llama(head_dim=16))
    live = tiny.save_adapter(tmp_path / "pissa", base, init_lora_weights="pissa")
    tiny.edit_json(tmp_path / "pissa" / CONFIG, base_model_name_or_path="acme/tiny")
    expected, out = expected_of(live), tmp_path / "a, b"
    residual = tiny.save_base(tmp_path / "residual", live.unload())
    release = kept(tmp_path / "pissa", out, {"base_is_residual": True}, base=residual)
    assert release.manifest.model.vllm.base == "residual"
    loaded = peft.PeftModel.from_pretrained(tiny.load(residual), out)
    torch.testing.assert_close(expected_of(loaded), expected)
    with serving(printed(release)) as url:
        assert distance(url, "chat", expected) < 1e-5


@pytest.mark.slow
def test_no_command_for_keys_that_are_also_values_which_vllm_serves_wrongly(tmp_path, out):
    vllm_server.require()
    shared = {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
    base = families.save_base(tmp_path / "base", "gemma4", **shared)
    live = train(tmp_path / "adapter", base)
    assert_no_command(kept(tmp_path / "adapter", out), "also gives the values")
    command = ["vllm", "serve", base, "--enable-lora", "--lora-modules", f"chat={out}"]
    with serving(command, "--language-model-only") as url:
        assert distance(url, str(base), expected_of(families.load(base))) < 1e-5
        assert distance(url, "chat", expected_of(live)) > 0.01


def assert_no_command(release, *words):
    (said,) = (line for line in release.manifest.changes if "vLLM" in line)
    assert said.startswith("Do not serve")
    assert all(word in said for word in words), said
    assert not printed(release)
    assert "vllm serve" not in (release.path / "README.md").read_text()


MERGE, PEFT_ALONE = "set `lora.merge: true`", "Serve it with PEFT."


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, ["DoRA", MERGE]),
        ({"modules_to_save": ["norm"]}, ["saved whole", "norm.weight", MERGE]),
        ({"lora_bias": True}, ["`lora_bias`", PEFT_ALONE]),
        ({"trainable_token_indices": [5]}, ["trainable tokens", MERGE]),
        ({"r": 513}, ["rank 513", MERGE]),
        ({"init_lora_weights": "pissa"}, ["PiSSA", "base_is_residual"]),
        ({"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, ["alora", PEFT_ALONE]),
    ],
)
def test_what_vllm_refuses_is_said_with_a_way_out(settings, words, base, tmp_path, out):
    tiny.save_adapter(tmp_path / "adapter", base, **settings)
    assert_no_command(kept(tmp_path / "adapter", out), *words)


def test_what_vllm_would_skip_is_said(adapter, base, tmp_path):
    assert_no_command(kept(adapter, tmp_path / "1", vocab={"add_tokens": ["<x>"]}), "new tokens")

    live = tiny.adapt(tiny.load(base), target_modules=["embed_tokens"])
    live.get_input_embeddings().base_layer.weight.data[-1, -1] += 1
    live.save_pretrained(tmp_path / "row", save_embedding_layers=True)
    assert_no_command(kept(tmp_path / "row", tmp_path / "2"), "saved whole", "embed_tokens")

    shutil.copy(base / "config.json", adapter)
    tiny.edit_json(adapter / "config.json", use_cache=False)
    assert printed(kept(adapter, tmp_path / "3"))
    tiny.edit_json(adapter / "config.json", rms_norm_eps=0.1)
    assert_no_command(kept(adapter, tmp_path / "4"), "rms_norm_eps")


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("qwen2", {"target_modules": ["lm_head"]}, "`lm_head` in this family"),
        ("qwen3_moe", {}, "experts"),
        ("qwen3_vl", {}, "outside the language model"),
        ("qwen3_5", {"target_modules": ["in_proj_z"]}, "`in_proj_z`"),
        ("lfm2", {}, "`Lfm2ForCausalLM`"),
    ],
)
def test_layers_and_families_that_vllm_does_not_adapt(family, settings, cause, tmp_path, out):
    base = families.save_base(tmp_path / "base", family)
    families.save_lora(tmp_path / "adapter", base, **settings)
    assert_no_command(kept(tmp_path / "adapter", out), cause, MERGE)


def test_other_image_settings_than_the_bases(tmp_path):
    base, adapter = families.save_base(tmp_path / "base", "gemma3"), tmp_path / "adapter"
    train(adapter, base)
    processor = transformers.AutoImageProcessor.from_pretrained(base)
    processor.save_pretrained(adapter)
    assert printed(kept(adapter, tmp_path / "same"))
    processor.image_mean = [0.1] * 3
    processor.save_pretrained(adapter)
    assert_no_command(kept(adapter, tmp_path / "other"), "image settings")


def test_dry_run_says_what_vllm_needs_or_cannot_take(adapter, base, tmp_path, out):
    def plan(checkpoint):
        recipe = {"checkpoint": checkpoint, "output": out, "lora": {"merge": False}}
        return " ".join(weightship.run(recipe, dry_run=True).manifest.changes)

    assert "vLLM can apply this adapter, given `--max-lora-rank 8`" in plan(adapter)
    config = peft.IA3Config(
        target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False
    )
    peft.get_peft_model(tiny.load(base), config).save_pretrained(tmp_path / "ia3")
    assert f"the method IA3. Serve it with PEFT, or {MERGE}" in plan(tmp_path / "ia3")
    assert not out.exists()


def test_run_show_and_card_name_a_hub_base_by_its_commit(hub, adapter, base, out):
    hub.add("acme/tiny", base)
    tiny.edit_json(adapter / CONFIG, base_model_name_or_path="acme/tiny")
    release = kept(adapter, out)
    start = f"vllm serve acme/tiny --revision {release.manifest.base.commit} --enable-lora"
    line = f"{start} --max-lora-rank 8 --lora-modules chat="
    assert shlex.join(printed(release)) == f"{line}{out} --tokenizer {out}"
    assert f"{line}{out}" in tiny.cli("show", out).stdout
    assert f"{line}. --tokenizer .\n" in (out / "README.md").read_text()
