"""No honest release is stopped, and what a recipe changes on purpose is named."""

import architectures
import families
import peft
import pytest
import tiny
import torch
import transformers

import weightship
from tests.checks.witness.witnessing import proven, refusal, save, train, witnessed_adapter

ADAPTERS = {
    "rsLoRA with patterns": {"use_rslora": True, "rank_pattern": {"v_proj": 2}},
    "DoRA": {"use_dora": True, "target_modules": [*tiny.PROJECTIONS, "embed_tokens"]},
    "embeddings": {"target_modules": ["embed_tokens", "lm_head"]},
    "biases": {"bias": "all", "lora_bias": True, "target_modules": ["q_proj"]},
    "saved modules": {"modules_to_save": ["lm_head", "norm"]},
    "trainable tokens": {"trainable_token_indices": [7, 200]},
}


@pytest.mark.parametrize("merge", ["auto", False])
@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters(name, merge, tmp_path):
    base = tiny.llama(torch.bfloat16, attention_bias=True, tie_word_embeddings=True)
    witnessed_adapter(tmp_path, torch.bfloat16, base, **ADAPTERS[name])
    detail, _ = proven(tmp_path / "adapter", lora={"merge": merge})
    assert ("unmerged" in detail) == (merge is False)


@pytest.mark.parametrize("use_dora", [False, True], ids=["LoRA", "DoRA"])
@pytest.mark.parametrize(
    ("stored", "loaded", "factors", "released"),
    [
        ("float32", "bfloat16", "float32", "float32"),
        ("bfloat16", "float16", "float32", "bfloat16"),
        ("bfloat16", "float32", "bfloat16", "float32"),
        ("float32", "float32", "float32", "float16"),
    ],
)
def test_every_mix_of_dtypes(stored, loaded, factors, released, use_dora, tmp_path):
    base = tiny.llama(getattr(torch, stored))
    witnessed_adapter(tmp_path, getattr(torch, loaded), base, 0.05, use_dora=use_dora)
    tiny.edit_tensors(
        tmp_path / "adapter/adapter_model.safetensors",
        lambda tensors: {name: t.to(getattr(torch, factors)) for name, t in tensors.items()},
    )
    detail, _ = proven(tmp_path / "adapter", serving={"dtype": released})
    assert ("apart from its dtype" in detail) == (stored != released)


@pytest.mark.parametrize(
    "model_type", ["gpt2", "mixtral", "qwen2_vl", "bert", "t5", "whisper", "wav2vec2", "vit"]
)
def test_kinds_of_model_in_bfloat16(model_type, tmp_path):
    built = architectures.tiny_model(model_type).bfloat16()
    built.save_pretrained(tmp_path / "base")
    live = families.adapt_everything(type(built).from_pretrained(tmp_path / "base")).train()
    live.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    weightship.record_witness(live, None, tmp_path / "adapter")
    assert "outputs within" in proven(tmp_path / "adapter")[0]

    tiny.edit_json(tmp_path / "adapter/adapter_config.json", lora_alpha=6.6)
    assert "another scale" in refusal(tmp_path / "adapter")


def test_convolutions(tmp_path):
    architectures.tiny_model("vit").save_pretrained(tmp_path / "base")
    live = tiny.adapt(tiny.load(tmp_path / "base"), target_modules=["projection"], use_dora=True)
    live.save_pretrained(tmp_path / "adapter")
    weightship.record_witness(live, None, tmp_path / "adapter")
    proven(tmp_path / "adapter")


def test_a_new_head_and_a_grown_vocabulary(tmp_path):
    base, tokenizer = tiny.save_base(tmp_path / "base"), tiny.tokenizer()
    model = transformers.LlamaForSequenceClassification.from_pretrained(base, num_labels=1)
    tokenizer.add_tokens(["<laugh>"])
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8)
    save(tiny.adapt(model, task_type="SEQ_CLS"), tmp_path / "adapter", tokenizer)
    tokenizer.save_pretrained(tmp_path / "adapter")
    proven(tmp_path / "adapter")
    assert "the added tokens" in proven(tmp_path / "adapter", vocab={"add_tokens": "<sigh>"})[0]


def test_pissa_saved_as_a_plain_lora(tmp_path):
    base = tiny.load(tiny.save_base(tmp_path / "base", tiny.llama(torch.bfloat16))).bfloat16()
    config = peft.LoraConfig(r=4, target_modules=tiny.PROJECTIONS, init_lora_weights="pissa")
    live = peft.get_peft_model(base, config)
    live.peft_config["default"].init_lora_weights = True
    live.save_pretrained(tmp_path / "first")
    with torch.no_grad():
        for parameter in live.parameters():
            parameter.add_(0.01 * parameter.requires_grad * torch.randn_like(parameter))
    live.peft_config["default"].init_lora_weights = "pissa"
    first = str(tmp_path / "first")
    live.save_pretrained(tmp_path / "adapter", path_initial_model_for_weight_conversion=first)
    weightship.record_witness(live, tiny.tokenizer(), tmp_path / "adapter")
    proven(tmp_path / "adapter")


def test_a_recipe_may_change_the_model_on_purpose(tmp_path):
    witnessed_adapter(tmp_path, base=tiny.llama(vocab_size=tiny.VOCABULARY + 4))
    tiny.save_adapter(tmp_path / "style", tmp_path / "base", seed=9)
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    vocab = {"add_tokens": ["ferry", "<sigh>"], "pad_to_multiple": 64, "eos_token": "<sigh>"}
    changes = {
        "the added tokens": {"vocab": vocab},
        "the recipe's chat template": {"vocab": {"chat_template": tmp_path / "chat.jinja"}},
        "the further adapters": {"lora": {"adapters": [{"path": tmp_path / "style"}]}},
        "the recipe's `rope_scaling`": {
            "config": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
        },
    }
    for words, recipe in changes.items():
        assert f"apart from {words}." in proven(tmp_path / "adapter", **recipe)[0]

    tiny.edit_json(tmp_path / "base/config.json", hidden_act="gelu")
    for recipe in changes.values():
        assert "another activation" in refusal(tmp_path / "adapter", **recipe)


def test_an_average_is_proven_for_its_newest_checkpoint(tmp_path):
    base = tiny.save_base(tmp_path / "base")
    train(tiny.adapt(tiny.load(base)), tmp_path / "run", [weightship.WitnessCallback()])
    newest = tmp_path / "run/checkpoint-4"
    assert "step 4, apart from the earlier checkpoints" in proven(newest, average=2)[0]
    tiny.edit_json(base / "config.json", hidden_act="gelu")
    assert "another activation" in refusal(newest, average=2)


def test_a_template_that_writes_the_date_is_the_same_on_another_day(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%S.%f') }}" + tiny.CHAT
    checkpoint = save(tiny.llama(), tmp_path / "checkpoint", tokenizer)
    tokenizer.save_pretrained(checkpoint)
    assert "the same token ids and chat" in proven(checkpoint)[0]


def test_a_named_adapter_has_the_witness_of_its_checkpoint(tmp_path):
    base = tiny.load(tiny.save_base(tmp_path / "base"))
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    live = peft.get_peft_model(base, config, adapter_name="chat")
    live.add_adapter("ref", config)
    save(live, tmp_path / "checkpoint-3")
    proven(tmp_path / "checkpoint-3/chat")
    assert "another training" in refusal(tmp_path / "checkpoint-3/ref")
