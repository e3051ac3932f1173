"""The config, generation config, chat templates and processor are compared whole."""

import architectures
import pytest
import tiny
import torch
import transformers

import weightship
from tests.checks.witness.witnessing import (
    checks_of,
    proven,
    refusal,
    save,
    train,
    witnessed_adapter,
)

LABELS = {0: "ham", 1: "spam", 2: "phish"}
MULTI = "multi_label_classification"
SYSTEM = "{% if messages[0].role == 'system' %}RULES {% endif %}"
TOOLS = "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}"


def classifier(root, **settings):
    base = tiny.save_base(root / "base")
    return transformers.LlamaForSequenceClassification.from_pretrained(base, **settings)


def stops_of(release):
    stops = tiny.load(release).generation_config.eos_token_id
    return set(stops) if isinstance(stops, list) else {stops}


def test_layer_types_beyond_the_reach_of_a_probe(tmp_path):
    settings = {"vocab_size": tiny.VOCABULARY, "sliding_window": 512}
    checkpoint = save(architectures.tiny_model("gemma2", **settings), tmp_path / "checkpoint")
    proven(checkpoint)
    tiny.edit_json(checkpoint / "config.json", layer_types=["sliding_attention"] * 2)
    assert "config.layer_types: was" in refusal(checkpoint)


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("config", {"max_position_embeddings": 1024}),
        ("config", {"sliding_window": 512}),  # Llama does not declare it, but its cache reads it.
        ("config", {"eos_token_id": 77}),
        ("config", {"pad_token_id": 3}),
        ("generation", {"eos_token_id": 2}),
        ("generation", {"eos_token_id": [2, 3, 77]}),
        ("generation", {"repetition_penalty": 1.3}),
        ("generation", {"suppress_tokens": None}),
    ],
    ids=str,
)
def test_a_saved_setting_that_is_not_the_trained_one_is_stopped(file, change, tmp_path):
    model = tiny.llama()
    model.generation_config.update(eos_token_id=[2, 3], suppress_tokens=[9])
    checkpoint = save(model, tmp_path / "checkpoint")
    name = "config.json" if file == "config" else "generation_config.json"
    tiny.edit_json(checkpoint / name, **change)
    assert f"{file}.{next(iter(change))}: was" in refusal(checkpoint)


def test_a_setting_of_a_tower_is_compared(tmp_path):
    model = architectures.tiny_model("llava", text_config={"vocab_size": tiny.VOCABULARY})
    checkpoint = save(model, tmp_path / "checkpoint")
    text = tiny.read_json(checkpoint / "config.json")["text_config"]
    tiny.edit_json(checkpoint / "config.json", text_config=text | {"max_position_embeddings": 999})
    assert "config.text_config.max_position_embeddings: was" in refusal(checkpoint)


@pytest.mark.parametrize(
    "change", [{"id2label": {0: "spam", 1: "ham", 2: "phish"}}, {"problem_type": None}], ids=str
)
def test_saved_labels_that_are_not_the_trained_ones_are_stopped(change, tmp_path):
    checkpoint = save(classifier(tmp_path, id2label=LABELS, problem_type=MULTI), tmp_path / "run")
    tiny.edit_json(checkpoint / "config.json", **change)
    assert f"config.{next(iter(change))}: was" in refusal(checkpoint)


def test_an_adapter_gets_the_labels_problem_and_padding_that_only_its_witness_holds(tmp_path):
    model = classifier(tmp_path, id2label=LABELS, problem_type=MULTI, pad_token_id=3)
    adapter = save(tiny.adapt(model, task_type="SEQ_CLS"), tmp_path / "adapter")
    detail, release = proven(adapter)
    config = tiny.load(release).config
    assert (config.id2label, config.problem_type, config.pad_token_id) == (LABELS, MULTI, 3)
    assert "apart from" not in detail

    detail, release = proven(adapter, config={"id2label": ["good", "bad", "worse"]})
    assert tiny.load(release).config.id2label[0] == "good"
    assert "apart from the recipe's `id2label`." in detail


def test_an_unmerged_adapter_does_not_claim_the_labels_that_it_cannot_hold(tmp_path):
    model = classifier(tmp_path, id2label=LABELS)
    adapter = save(tiny.adapt(model, task_type="SEQ_CLS"), tmp_path / "adapter")
    assert "apart from `id2label`" in proven(adapter, lora={"merge": False})[0]


def test_the_problem_that_a_classifier_infers_in_training_changes_no_byte(tmp_path):
    live = tiny.adapt(classifier(tmp_path, num_labels=3), task_type="SEQ_CLS")
    live(input_ids=tiny.IDS, labels=torch.tensor([0, 2]))
    assert live.config.problem_type == "single_label_classification"
    adapter = save(live, tmp_path / "adapter")
    unproven = tiny.release(adapter, tmp_path / "without", verify={"witness": "off"})
    assert (
        tiny.release(adapter, tmp_path / "with", verify={"witness": "required"}).id == unproven.id
    )


def test_an_adapter_gets_the_stop_tokens_that_only_its_witness_holds(tmp_path):
    live = witnessed_adapter(tmp_path)
    live.generation_config.update(eos_token_id=[2, 3], repetition_penalty=1.2)
    adapter = save(live, tmp_path / "adapter")
    tiny.edit_json(tmp_path / "base/generation_config.json", eos_token_id=[2, 77], min_length=9)
    detail, release = proven(adapter)
    generation = tiny.load(release).generation_config
    assert stops_of(release) == {2, 3}
    assert (generation.repetition_penalty, generation.min_length) == (None, 9)
    assert "`generation.min_length`, `generation.repetition_penalty`, for which it has" in detail
    tiny.edit_json(
        tmp_path / "base/generation_config.json", min_length=None, repetition_penalty=1.2
    )
    assert "apart from" not in proven(adapter)[0]

    detail, release = proven(adapter, generation={"repetition_penalty": 1.0})
    assert "apart from the recipe's `generation.repetition_penalty`." in detail
    detail, release = proven(adapter, vocab={"extra_stop_tokens": "<s>"})
    assert stops_of(release) == {1, 2, 3}
    assert "apart from the special tokens that the recipe or" in detail


@pytest.mark.parametrize(
    "setting",
    [{"max_new_tokens": 2}, {"suppress_tokens": [2]}, {"num_return_sequences": 4}],
    ids=str,
)
def test_what_training_set_for_its_own_samples_is_named_and_not_released(setting, tmp_path):
    live = witnessed_adapter(tmp_path)
    vars(live.generation_config).update(setting)
    detail, release = proven(save(live, tmp_path / "adapter"))
    (key,) = setting
    assert f"`generation.{key}`, for which it has the base's values" in detail
    assert key not in tiny.read_json(release / "generation_config.json")


def test_a_stop_token_that_training_put_into_the_config_alone_is_released(tmp_path):
    live = witnessed_adapter(tmp_path)
    live.config.eos_token_id = 3
    assert stops_of(proven(save(live, tmp_path / "adapter"))[1]) == {2, 3}


@pytest.mark.parametrize("is_lora", [True, False], ids=["lora", "full"])
def test_what_a_trainer_changes_in_memory_is_no_fault(is_lora, tmp_path):
    """It sets `use_cache`, and gives the configs its tokenizer's BOS, EOS and padding."""
    model = tiny.llama(bos_token_id=7, eos_token_id=3, pad_token_id=None)
    base = tiny.save_base(tmp_path / "base", model)
    model = type(model).from_pretrained(base, attention_dropout=0.1)
    model.config.tool_version = "2026.1"
    train(tiny.adapt(model) if is_lora else model, tmp_path, [weightship.WitnessCallback()], 2)
    assert (model.config.use_cache, model.config.pad_token_id) == (False, 0)
    detail, release = proven(tmp_path / "checkpoint-2")
    assert "apart from" not in detail
    assert stops_of(release) == {2, 3}


@pytest.mark.parametrize("part", [SYSTEM, TOOLS], ids=["system", "tools"])
def test_a_part_of_the_template_that_a_short_chat_does_not_reach(part, tmp_path):
    live, tokenizer = witnessed_adapter(tmp_path), tiny.tokenizer()
    tokenizer.chat_template = part + "\r\n" + tiny.CHAT
    adapter = save(live, tmp_path / "adapter", tokenizer)
    tokenizer.save_pretrained(adapter)
    proven(adapter)

    tokenizer.chat_template = tokenizer.chat_template.replace("RULES", "").replace("TOOLS", "")
    tokenizer.save_pretrained(adapter)
    assert "the chat template: was" in refusal(adapter)
    (tmp_path / "chat.jinja").write_text(tiny.CHAT)
    proven(adapter, vocab={"chat_template": tmp_path / "chat.jinja"})


def test_a_named_template_is_compared(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = {"default": tiny.CHAT, "tool_use": TOOLS + tiny.CHAT}
    checkpoint = save(tiny.llama(), tmp_path / "checkpoint", tokenizer)
    tokenizer.save_pretrained(checkpoint)
    proven(checkpoint)
    (checkpoint / "additional_chat_templates/tool_use.jinja").write_text(tiny.CHAT)
    assert "the chat template: `tool_use` was" in refusal(checkpoint)


@pytest.fixture
def llava(tmp_path):
    """A LoRA on a model that reads images, with a processor that only its base has saved."""
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    processor = transformers.LlavaProcessor(
        images, tiny.tokenizer(), 4, chat_template=SYSTEM + tiny.CHAT, image_token="<|speech_end|>"
    )
    model = architectures.tiny_model("llava", text_config={"vocab_size": tiny.VOCABULARY})
    live = witnessed_adapter(tmp_path, base=model, target_modules=["q_proj"])
    processor.save_pretrained(tmp_path / "base")
    return live, processor


@pytest.mark.parametrize(
    ("subject", "change"),
    [
        (
            "image_processor.image_mean",
            lambda p: vars(p.image_processor).update(image_mean=[0] * 3),
        ),
        ("processor.patch_size", lambda p: vars(p).update(patch_size=8)),
        ("the chat template", lambda p: vars(p).update(chat_template=tiny.CHAT)),
    ],
    ids=["image", "own", "template"],
)
def test_a_processor_that_was_changed_is_stopped_until_it_is_saved(
    subject, change, llava, tmp_path
):
    live, processor = llava
    change(processor)
    adapter = save(live, tmp_path / "adapter", processor)
    assert f"{subject}: was" in refusal(adapter)
    processor.save_pretrained(adapter)
    proven(adapter)


def test_the_verdict_names_what_was_compared(llava, tmp_path):
    live, processor = llava
    detail, _ = proven(save(live, tmp_path / "adapter", processor))
    assert "in every row" in detail
    assert "the same config and generation config and processor" in detail
    assert "the same token ids and chat template" in detail
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    assert "processor" not in proven(save(live, tmp_path / "adapter", tokenizer))[0]


def test_a_feature_extractor_whose_file_leaves_keys_to_their_defaults(tmp_path):
    checkpoint = tmp_path / "checkpoint"
    (model := architectures.tiny_model("wav2vec2")).save_pretrained(checkpoint)
    weightship.record_witness(model, transformers.Wav2Vec2FeatureExtractor(), checkpoint)
    release = tiny.release(checkpoint, tmp_path / "release")
    assert "the release has no processor" in checks_of(release)["witness, the rest"].detail

    file = checkpoint / "preprocessor_config.json"
    file.write_text('{"feature_extractor_type": "Wav2Vec2FeatureExtractor"}')
    assert "processor" in proven(checkpoint)[0]
    weightship.record_witness(
        model, transformers.Wav2Vec2FeatureExtractor(do_normalize=False), checkpoint
    )
    assert "feature_extractor.do_normalize: was false, and is true" in refusal(checkpoint)
