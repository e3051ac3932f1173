"""Each merge is judged by the logits of the live, unmerged model."""

import pandas as pd
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

EMBEDDINGS = ["embed_tokens", "lm_head"]
VARIANTS = {
    "plain": {},
    "rslora": {"use_rslora": True, "r": 16, "lora_alpha": 16},
    "patterns": {
        "rank_pattern": {"q_proj": 2, "layers.1.mlp.up_proj": 8},
        "alpha_pattern": {"v_proj": 3, "layers.0.self_attn.v_proj": 64},
    },
    "dora": {"use_dora": True},
    "dora on embeddings": {"use_dora": True, "target_modules": EMBEDDINGS},
    "embeddings": {"target_modules": [*EMBEDDINGS, "q_proj"]},
    "embedding only": {"target_modules": ["embed_tokens"]},
    "head only": {"target_modules": ["lm_head"]},
    "saved modules": {"modules_to_save": [*EMBEDDINGS, "norm"]},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved block": {"modules_to_save": ["layers.1.mlp"], "target_modules": ["q_proj"]},
    "all biases": {"bias": "all"},
    "lora biases": {"bias": "lora_only", "target_modules": ["q_proj"]},
    "lora_bias": {"lora_bias": True, "target_modules": ["q_proj", "o_proj"]},
    "trainable tokens": {"trainable_token_indices": [200, 7, *tiny.IDS[0, :3].tolist()]},
    "trainable tokens by module": {"trainable_token_indices": {"embed_tokens": [5, 259]}},
    "tying, adapted": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "tying, saved": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "some layers": {"layers_to_transform": [1], "exclude_modules": ["k_proj"]},
    "regex": {"target_modules": r".*\.0\..*(q|v)_proj"},
    "all-linear": {"target_modules": "all-linear", "task_type": "CAUSAL_LM"},
    "velora": {"velora_config": {"num_groups": 2}},
    "monteclora": {"monteclora_config": {"num_samples": 2}},
}


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_answers_like_the_live_model(variant, tied, tmp_path, out):
    model = tiny.llama(tie_word_embeddings=tied, attention_bias=True)
    base = tiny.save_base(tmp_path / "base", model)
    live = tiny.save_adapter(tmp_path / "adapter", base, **VARIANTS[variant])
    lora = {}
    if variant == "patterns" and peft.__version__.startswith("0.21."):  # It saves them sorted.
        lora = {"alpha_pattern": VARIANTS[variant]["alpha_pattern"]}
    release = tiny.release(tmp_path / "adapter", out, lora=lora)
    tiny.assert_same_logits(out, live)
    assert {check.status for check in release.checks} == {"passed"}
    assert not list(out.glob("adapter*"))


@pytest.mark.parametrize("inner", [768, 700])
def test_wide_layers_span_several_tiles_and_strips(inner, tmp_path, out):
    model = tiny.llama(hidden_size=512, intermediate_size=inner, initializer_range=0.02)
    base = tiny.save_base(tmp_path / "base", model)
    live = tiny.save_adapter(tmp_path / "adapter", base, size=0.03)
    tiny.release(tmp_path / "adapter", out, verify={"behaviour": False})
    tiny.assert_same_logits(out, live)


def test_wide_experts_share_tiles(tmp_path, out):
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=tiny.VOCABULARY,
        hidden_size=512,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
    )
    base = tiny.save_base(tmp_path / "base", transformers.MixtralForCausalLM(config))
    experts = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]}
    live = tiny.save_adapter(tmp_path / "adapter", base, **experts)
    tiny.release(tmp_path / "adapter", out, verify={"behaviour": False})
    tiny.assert_same_logits(out, live)


@pytest.mark.parametrize(
    ("variant", "stays_tied"),
    [
        ("plain", True),
        ("head only", False),
        ("embedding only", False),
        ("saved head", False),
        ("tying, adapted", True),
        ("tying, saved", True),
        ("trainable tokens", True),
    ],
)
def test_tie_flag_follows_the_tensors(variant, stays_tied, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", tiny.llama(tie_word_embeddings=True))
    tiny.save_adapter(tmp_path / "adapter", base, **VARIANTS[variant])
    tiny.release(tmp_path / "adapter", out, verify={"behaviour": False})
    assert tiny.read_json(out / "config.json")["tie_word_embeddings"] is stays_tied
    assert ("lm_head.weight" in load_file(out / "model.safetensors")) is not stays_tied


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"lora_bias": True}], ids=str)
def test_gpt2_square_conv1d(settings, tmp_path, out):
    config = transformers.GPT2Config(
        vocab_size=tiny.VOCABULARY, n_embd=32, n_layer=2, n_head=4, eos_token_id=2, bos_token_id=1
    )
    base = tiny.save_base(tmp_path / "base", transformers.GPT2LMHeadModel(config))
    targets = ["c_attn", "c_proj", "c_fc"]
    live = tiny.save_adapter(
        tmp_path / "adapter", base, target_modules=targets, fan_in_fan_out=True, **settings
    )
    tiny.release(tmp_path / "adapter", out)
    tiny.assert_same_logits(out, live)


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"lora_bias": True}], ids=str)
def test_convolution(settings, tmp_path, out):
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16,
        image_size=8, patch_size=4,
    )  # fmt: skip
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "base")
    live = tiny.save_adapter(
        tmp_path / "adapter", tmp_path / "base", target_modules=["projection"], **settings
    )
    tiny.release(tmp_path / "adapter", out)
    pixels = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(tiny.load(out)(pixels).logits, live(pixels).logits)


def test_grouped_convolution_is_refused(tmp_path, refused):
    config = transformers.MambaConfig(vocab_size=260, hidden_size=4, num_hidden_layers=1)
    base = tiny.save_base(tmp_path / "base", transformers.MambaForCausalLM(config))
    live = tiny.adapt(tiny.load(base), target_modules=["in_proj"], r=8)
    live.save_pretrained(tmp_path / "adapter")
    prefix = "base_model.model.backbone.layers.0.mixer.conv1d"
    factors = {f"{prefix}.lora_{x}.weight": torch.ones(8, 1, n) for x, n in (("A", 4), ("B", 1))}
    tiny.edit_tensors(tmp_path / "adapter/adapter_model.safetensors", lambda t: t | factors)
    refused(tmp_path / "adapter", "conv1d", "grouped convolution")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("variant", ["plain", "embeddings", "saved modules", "trainable tokens"])
def test_adapter_that_grew_the_vocabulary(variant, tied, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", tiny.llama(tie_word_embeddings=tied))
    model, tokenizer = tiny.load(base), tiny.tokenizer()
    tokenizer.add_tokens(["<a>", "<b>"])
    tokenizer.chat_template = "{{ messages[0].content }}<a>"
    model.resize_token_embeddings(len(tokenizer))
    live = tiny.adapt(model, **VARIANTS[variant])
    live.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    tiny.release(tmp_path / "adapter", out)
    tiny.assert_same_logits(out, live)
    released = transformers.AutoTokenizer.from_pretrained(out)
    assert released.encode("<b>") == [261]
    assert released.chat_template == tokenizer.chat_template
    assert tiny.read_json(out / "config.json")["vocab_size"] == 262


def test_grown_adapter_without_its_tokenizer_is_refused(base, tmp_path, refused):
    model = tiny.load(base)
    model.resize_token_embeddings(264)
    tiny.adapt(model).save_pretrained(tmp_path / "grown", save_embedding_layers=True)
    refused(tmp_path / "grown", "260 to 264", "tokenizer")


def test_task_head_that_the_base_lacks(base, tmp_path, out):
    kind = transformers.AutoModelForSequenceClassification
    live = tiny.adapt(kind.from_pretrained(base, num_labels=3), task_type="SEQ_CLS")
    live.save_pretrained(tmp_path / "classifier")
    tiny.release(tmp_path / "classifier", out)
    tiny.assert_same_logits(out, live)
    config = tiny.read_json(out / "config.json")
    assert config["architectures"] == ["LlamaForSequenceClassification"]
    assert len(config["id2label"]) == 3
    assert "lm_head.weight" not in load_file(out / "model.safetensors")


def test_adapter_on_the_body_alone_keeps_the_head(base, tmp_path, out):
    live = tiny.adapt(transformers.AutoModel.from_pretrained(base), task_type="FEATURE_EXTRACTION")
    live.save_pretrained(tmp_path / "body")
    tiny.release(tmp_path / "body", out)
    found = tiny.load(out).model(tiny.IDS).last_hidden_state
    torch.testing.assert_close(found, live(tiny.IDS).last_hidden_state, atol=1e-4, rtol=0)


@pytest.mark.parametrize("first", [{}, {"use_dora": True}, {"modules_to_save": ["norm"]}], ids=str)
def test_several_adapters_with_weights(first, base, tmp_path, out):
    live = tiny.save_adapter(tmp_path / "first", base, **first)
    tiny.save_adapter(tmp_path / "second", base, seed=2, r=2, target_modules=["q_proj", "lm_head"])
    live.load_adapter(tmp_path / "second", "second")
    for layer in live.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_adapter(["default", "second"])
            layer.set_scale("second", 0.5)
    further = [{"path": tmp_path / "second", "weight": 0.5}]
    tiny.release(tmp_path / "first", out, lora={"adapters": further})
    tiny.assert_same_logits(out, live)


def test_adapters_that_cannot_be_stacked(adapter, base, tmp_path, refused):
    tiny.save_adapter(tmp_path / "dora", base, use_dora=True, modules_to_save=["lm_head"])
    tiny.save_adapter(tmp_path / "head", base, seed=2, modules_to_save=["lm_head"])
    refused(adapter, "DoRA first", lora={"adapters": [{"path": tmp_path / "dora"}]})
    refused(tmp_path / "dora", "lm_head.weight", lora={"adapters": [{"path": tmp_path / "head"}]})


def test_sum_is_rounded_once(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", tiny.llama(torch.bfloat16))
    live = tiny.save_adapter(tmp_path / "adapter", base)
    tiny.release(tmp_path / "adapter", out)
    tiny.release(tmp_path / "adapter", tmp_path / "wide", serving={"dtype": "fp32"})
    tiny.assert_same_logits(tmp_path / "wide", live)
    narrow, wide = (load_file(f / "model.safetensors") for f in (out, tmp_path / "wide"))
    assert all(torch.equal(narrow[name], wide[name].bfloat16()) for name in wide)


def test_erased_update_is_refused_unless_accepted(tmp_path, out, refused):
    base = tiny.save_base(tmp_path / "base", tiny.llama(torch.bfloat16))
    tiny.save_adapter(tmp_path / "adapter", base, size=2e-5)
    refused(tmp_path / "adapter", "survives rounding to bfloat16", "float32")
    tiny.release(tmp_path / "adapter", tmp_path / "wide", serving={"dtype": "float32"})
    release = tiny.release(tmp_path / "adapter", out, lora={"allow_erased_update": True})
    assert any("survives" in change for change in release.manifest.changes)


def test_table_says_what_changed_each_tensor(adapter, out):
    tiny.release(adapter, out, vocab={"add_tokens": ["<x>"]})
    table = pd.read_parquet(out / "tensors.parquet").set_index("name")
    assert list(table.changed_by["model.layers.0.mlp.up_proj.weight"]) == ["lora"]
    assert list(table.changed_by["lm_head.weight"]) == ["new rows"]
    assert list(table.changed_by["model.norm.weight"]) == []
    assert list(table["shape"]["lm_head.weight"]) == [261, 32]


def rename(old, new):
    return lambda tensors: {name.replace(old, new): t for name, t in tensors.items()}


def without(part):
    return lambda tensors: {name: t for name, t in tensors.items() if part not in name}


def changed(part, change):
    return lambda tensors: {n: change(t) if part in n else t for n, t in tensors.items()}


@pytest.mark.parametrize(
    "edit", [rename("base_model.model.", "_orig_mod.base_model.model."),
             rename("base_model.model.", "module.base_model.model._orig_mod."),
             rename(".weight", ".default.weight"),
             rename("base_model.model.", "")],
)  # fmt: skip
def test_wrapped_keys_still_land(edit, adapter, live, out):
    tiny.edit_tensors(adapter / "adapter_model.safetensors", edit)
    tiny.release(adapter, out)
    tiny.assert_same_logits(out, live)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (rename("layers.1.", "layers.7."), ["14 of the 28", "layers.7.mlp.up_proj.lora_A"]),
        (rename("model.model.layers", "model.decoder.layers"), ["28 of the 28"]),
        (lambda t: t | {"base_model.model.stray": torch.ones(2)}, ["stray"]),
        (without("0.mlp.up_proj.lora_B"), ["lacks", "0.mlp.up_proj.lora_B"]),
        (without("0.mlp.up_proj"), ["lacks", "layers.0.mlp.up_proj"]),
        (changed("1.mlp.up_proj.lora_B", lambda t: t * torch.nan), ["up_proj.lora_B", "NaN"]),
        (changed("q_proj.lora_A", lambda t: t.new_empty(0)), ["ZeRO-3", "q_proj.lora_A"]),
        (changed("q_proj.lora_A", torch.flatten), ["[128]", "[4, 32]"]),
        (changed("lora_B", torch.zeros_like), ["changes nothing"]),
        (lambda t: t | {f"module.{n}": x.clone() for n, x in t.items()}, ["wrapper's prefix"]),
    ],
)
def test_broken_adapter_is_refused(edit, words, adapter, refused):
    tiny.edit_tensors(adapter / "adapter_model.safetensors", edit)
    refused(adapter, adapter, *words)


def test_keys_one_level_short_are_refused(adapter, refused):
    tiny.edit_tensors(adapter / "adapter_model.safetensors", rename("model.model.", "model."))
    refused(adapter, "no place", verify={"behaviour": False})


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"arrow_config": {"top_k": 2}}, "Arrow"),
        ({"use_qalora": True}, "QALoRA"),
        ({"kasa_config": {"beta": 1}}, "KaSA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer replication"),
        ({"init_lora_weights": "pissa_niter_4"}, "PiSSA"),
        ({"init_lora_weights": "olora"}, "OLoRA"),
        ({"init_lora_weights": "loftq"}, "LoftQ"),
        ({"init_lora_weights": "brand_new"}, "brand_new"),
        ({"use_next_years_trick": True}, "use_next_years_trick"),
        ({"r": 8}, "[8, "),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
        ({"target_modules": ["q_proj"]}, "k_proj"),
    ],
)
def test_unmergeable_setting_is_refused_by_name(settings, word, adapter, refused):
    tiny.edit_json(adapter / "adapter_config.json", **settings)
    refused(adapter, word, verify={"behaviour": False})


def test_prompt_tuning_is_refused_by_name(base, tmp_path, refused):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(tiny.load(base), config).save_pretrained(tmp_path / "prompt")
    refused(tmp_path / "prompt", "PROMPT_TUNING")


def test_pissa_on_its_declared_residual(base, tmp_path, out):
    live = tiny.save_adapter(tmp_path / "pissa", base, init_lora_weights="pissa")
    expected = tiny.logits(live)
    residual = tiny.save_base(tmp_path / "residual", live.unload())
    tiny.release(tmp_path / "pissa", out, base=residual, lora={"base_is_residual": True})
    torch.testing.assert_close(tiny.logits(tiny.load(out)), expected, atol=2e-4, rtol=0)


def test_base_of_the_wrong_shape(adapter, tmp_path, refused):
    other = tiny.save_base(tmp_path / "other", tiny.llama(hidden_size=16))
    refused(adapter, "down_proj.lora_B.weight", "[32, 4]", "[16, 4]", base=other)


def test_merge_true_needs_an_adapter(base, refused):
    refused(base, "lora.merge", lora={"merge": True})


def test_merge_false_releases_a_clean_adapter(adapter, base, live, out):
    (adapter / "optimizer.pt").write_bytes(b"state")
    tiny.release(adapter, out, lora={"merge": False})
    assert not {"config.json", "model.safetensors", "optimizer.pt"} & {
        p.name for p in out.iterdir()
    }
    loaded = peft.PeftModel.from_pretrained(tiny.load(base), out)
    torch.testing.assert_close(tiny.logits(loaded), tiny.logits(live))
    assert tiny.cli("verify", out).returncode == 0
