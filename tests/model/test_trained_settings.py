"""What training set, outside the weights, is in the release."""

import json
import random
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
import yaml
from safetensors.torch import load_file

import weightship
from weightship.recipe.loading import load_recipe

SAMPLES = Path(__file__).parents[3] / "shared/samples/trainers"
LINEAR = {"rope_type": "linear", "factor": 4.0}
THETA = {"rope_type": "default", "rope_theta": 500.0}


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the shared samples are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("adapter-in-subfolder", "CausalLM"),
        ("named-adapter", "CausalLM"),
        ("projector-beside-adapter", "ImageTextToText"),
        ("reward-model-pad-id", "SequenceClassification"),
        ("rope-in-trainer-arguments", "CausalLM"),
        ("fsdp-class-name", "CausalLM"),
        ("idle-factors", "CausalLM"),
        ("mlx-lm-adapter", "CausalLM"),
        ("text-adapter-on-vlm", "CausalLM"),
        ("torchtune-epoch", "CausalLM"),
        ("verl-rank-files", "CausalLM"),
        ("vlm-from-transformers-4", "ImageTextToText"),
    ],
)
def test_trainers_sample(name, kind, tmp_path):
    folder = shutil.copytree(SAMPLES / name, tmp_path / name)
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o755)
    release = weightship.run(folder / "recipe.yaml")
    inputs = load_file(folder / "expected.safetensors")
    expected = inputs.pop("logits")
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(release.path)
    torch.testing.assert_close(model(**inputs).logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("folder", "beside"),
    [("checkpoint-40/policy", ".."), ("run/checkpoint-40", ".."), ("run", "tokenizer")],
)
def test_tokenizer_in_a_folder_next_to_the_adapter(folder, beside, base, tmp_path, out):
    tiny.save_adapter(tmp_path / folder, base)
    trained = tiny.tokenizer()
    trained.chat_template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    trained.save_pretrained(tmp_path / folder / beside)
    tiny.release(tmp_path / folder, out)
    chat = [{"role": "user", "content": "hi"}]
    served = transformers.AutoTokenizer.from_pretrained(out)
    assert served.apply_chat_template(chat, tokenize=False) == "[hi]"


def test_tokenizer_of_another_model_above_the_adapter_is_not_taken(base, tmp_path, refused):
    other = tiny.save_base(tmp_path / "outputs", tiny.llama(seed=5))
    (other / "chat_template.jinja").write_text("another")
    tiny.save_adapter(other / "lora", base)
    refused(other / "lora", "has no tokenizer", "Copy the one")


@pytest.fixture(params=["transformers 5", "transformers 4"])
def scaled(request, tmp_path):
    """An adapter that was trained with RoPE scaled, on a base with a frequency of its own."""
    base = tiny.save_base(tmp_path / "base", tiny.llama(rope_parameters=dict(THETA)))
    model = tiny.llama(rope_parameters=THETA | LINEAR)
    live = tiny.adapt(model)
    live.peft_config["default"].base_model_name_or_path = str(base)
    live.save_pretrained(tmp_path / "run/checkpoint-1")
    if request.param == "transformers 4":
        config = tiny.read_json(base / "config.json")
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
        (base / "config.json").write_text(json.dumps(config | {"rope_scaling": None}))
    return tmp_path / "run/checkpoint-1", live


@pytest.mark.parametrize("saved_as", ["mapping", "string", "yaml above", "TRL"])
def test_rope_scaling_in_the_trainers_arguments(saved_as, scaled, out):
    folder, live = scaled
    if saved_as == "TRL":
        arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[])
        arguments.model_init_kwargs = {"rope_scaling": LINEAR}
        torch.save(arguments, folder / "training_args.bin")
    elif saved_as == "yaml above":
        (folder.parent / "training_args.yaml").write_text(yaml.dump({"rope_scaling": LINEAR}))
    else:
        scaling = {"type": "linear", "factor": 4} if saved_as == "mapping" else json.dumps(LINEAR)
        (folder / "args.json").write_text(json.dumps({"rope_scaling": scaling}))
    tiny.release(folder, out)
    tiny.assert_same_logits(out, live)


def test_rope_scaling_that_cannot_be_kept_is_refused(scaled, out, refused):
    folder, live = scaled
    (folder / "args.json").write_text(json.dumps({"rope_scaling": LINEAR}))
    refused(folder, "args.json", "lora.merge", lora={"merge": False})
    (folder / "args.json").write_text('{"rope_scaling": "linear"}')
    refused(folder, "args.json", "factor", "config:")
    tiny.release(folder, out, config={"rope_scaling": LINEAR})
    tiny.assert_same_logits(out, live)


def test_further_adapter_brings_its_rope_and_problem_type(scaled, tmp_path, out):
    folder, live = scaled
    arguments = {"rope_scaling": LINEAR, "problem_type": "regression"}
    (folder / "args.json").write_text(json.dumps(arguments))
    tiny.release(tmp_path / "base", out, lora={"adapters": [{"path": folder}]})
    tiny.assert_same_logits(out, live)
    assert tiny.load(out).config.problem_type == "regression"


def test_nearest_arguments_decide_even_where_they_leave_rope_alone(adapter, live, tmp_path, out):
    adapter = adapter.rename(tmp_path / "checkpoint-1")
    (adapter / "args.json").write_text('{"rope_scaling": null}')
    (tmp_path / "training_args.yaml").write_text("rope_theta: 500")
    tiny.release(adapter, out)
    tiny.assert_same_logits(out, live)


@pytest.fixture
def sentiment(tmp_path):
    config = tiny.llama(id2label={0: "NEGATIVE", 1: "POSITIVE"}).config
    return tiny.save_base(tmp_path / "sst", transformers.LlamaForSequenceClassification(config))


def labels_of(folder):
    classify = transformers.pipeline("text-classification", str(folder), top_k=None)
    return sorted(entry["label"] for entry in classify("Hello")[0])


@pytest.mark.parametrize("how", ["saved", "adapted", "state dict"])
def test_retrained_head_never_keeps_the_bases_labels(how, sentiment, tmp_path, out, refused):
    checkpoint = tmp_path / "run"
    if how == "state dict":
        model = tiny.load(sentiment)
        model.score.weight.data = torch.randn(2, 32)
        torch.save(model.state_dict(), checkpoint)
    else:
        settings = {"task_type": "SEQ_CLS"} if how == "saved" else {"target_modules": ["score"]}
        tiny.save_adapter(checkpoint, sentiment, **settings)
    three = {"id2label": ["a", "b", "c"]}
    refused(
        checkpoint,
        "config.id2label names 3" if how == "saved" else "",
        base=sentiment,
        config=three,
    )
    tiny.release(checkpoint, out, base=sentiment)
    assert labels_of(out) == ["LABEL_0", "LABEL_1"]
    (tmp_path / "r.yaml").write_text(
        "checkpoint: run\nbase: sst\nconfig: {id2label: {0: no, 1: 1}}\noutput: named\n"
    )
    assert labels_of(weightship.run(tmp_path / "r.yaml").path) == ["1", "no"]


def test_further_adapters_head_loses_the_checkpoints_labels(sentiment, tmp_path, out):
    tiny.save_adapter(tmp_path / "run", sentiment, task_type="SEQ_CLS")
    tiny.release(sentiment, out, lora={"adapters": [{"path": tmp_path / "run"}]})
    assert labels_of(out) == ["LABEL_0", "LABEL_1"]


def test_frozen_head_keeps_its_labels(sentiment, tmp_path, out):
    tiny.save_adapter(tmp_path / "run", sentiment)
    tiny.release(tmp_path / "run", out)
    assert labels_of(out) == ["NEGATIVE", "POSITIVE"]


def test_config_gives_what_no_file_records(base, tmp_path):
    live = tiny.adapt(tiny.llama(hidden_act="gelu", rms_norm_eps=1e-2, rope_parameters=dict(THETA)))
    live.save_pretrained(tmp_path / "run")
    (tmp_path / "r.yaml").write_text(
        "checkpoint: run\nbase: base\noutput: out/{id}\n"
        "config: {hidden_act: gelu, rms_norm_eps: 1e-2, rope_theta: 500}\n"
    )
    tiny.assert_same_logits(weightship.run(tmp_path / "r.yaml").path, live)


@pytest.mark.parametrize("has_file", [True, False])
def test_generation_settings_reach_generate(has_file, base, tmp_path):
    if not has_file:
        (base / "generation_config.json").unlink()
    plain = tiny.release(base, tmp_path / "out/{id}")
    settings = {"temperature": "0.7", "max_new_tokens": "3", "min_new_tokens": 3}
    release = tiny.release(base, tmp_path / "out/{id}", generation=settings)
    assert release.id != plain.id
    model = tiny.load(release.path)
    found = model.generation_config
    assert (found.temperature, found.do_sample, found.eos_token_id) == (0.7, True, 2)
    assert model.generate(tiny.IDS).shape[1] == tiny.IDS.shape[1] + 3


@pytest.mark.slow
def test_whisper_transcribes_in_the_recipes_language(out, refused):
    recipe = {"verify": {"behaviour": False}}
    refused("openai/whisper-tiny", "language", "'xx'", generation={"language": "xx"}, **recipe)
    tiny.release("openai/whisper-tiny", out, generation={"language": "de"}, **recipe)
    model = tiny.load(out)
    found = model.generate(torch.zeros(1, 80, 3000), max_new_tokens=1, return_dict_in_generate=True)
    assert found.sequences[0, 1] == model.generation_config.lang_to_id["<|de|>"]


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ({"config": {"rope_thetaa": 5}}, ["config.rope_thetaa", "did you mean rope_theta"]),
        ({"config": {"id2label": {1: "a"}}}, ["from 0 on"]),
        ({"config": {"dtype": "float16"}}, ["serving.dtype"]),
        ({"config": {"hidden_size": 64}}, ["does not fit"]),
        ({"config": {"hidden_act": "gelu"}, "lora": {"merge": False}}, ["lora.merge"]),
        ({"generation": {"temprature": 1}}, ["did you mean temperature"]),
        ({"generation": {"temperature": "0,7"}}, ["temperature", "numbers"]),
    ],
)
def test_bad_settings_are_named(recipe, words, base, refused):
    refused(base, *words, **recipe)


def test_settings_are_read_as_json_would_be(tmp_path):
    chance = random.Random(0)
    values = [True, False, None, "no", "010", "1.2.3", "de", -7, 1e-05, 1e16]
    values += [chance.uniform(-1, 1) * 10 ** chance.randint(-12, 12) for _ in range(100)]
    values += [chance.randint(-(10**12), 10**12) for _ in range(100)]
    typed = ", ".join(value if isinstance(value, str) else json.dumps(value) for value in values)
    (tmp_path / "r.yaml").write_text(f"checkpoint: a\noutput: b\nconfig: {{key: [{typed}]}}")
    assert repr(load_recipe(tmp_path / "r.yaml").config["key"]) == repr(values)


@pytest.mark.parametrize("merge", [True, False])
def test_alpha_of_zero_is_refused_until_the_recipe_gives_it(merge, base, tmp_path, out, refused):
    live = tiny.save_adapter(tmp_path / "run", base, modules_to_save=["norm"])
    tiny.edit_json(tmp_path / "run/adapter_config.json", lora_alpha=0)
    refused(tmp_path / "run", "changes nothing", "lora.alpha", lora={"merge": merge})
    tiny.release(tmp_path / "run", out, lora={"merge": merge, "alpha": 8})
    if merge:
        tiny.assert_same_logits(out, live)
    else:
        assert tiny.read_json(out / "adapter_config.json")["lora_alpha"] == 8


def test_merge_that_changes_nothing_is_refused(adapter, base, refused):
    refused(base, "changes no weight", lora={"adapters": [{"path": adapter, "weight": 0}]})
    tiny.edit_tensors(
        adapter / "adapter_model.safetensors",
        lambda tensors: {n: t * ("lora_A" not in n) for n, t in tensors.items()},
    )
    refused(adapter, "changes no weight")


@pytest.mark.parametrize("field", ["alpha_pattern", "rank_pattern"])
@pytest.mark.parametrize("version", ["0.21.3", None])
def test_patterns_that_an_older_peft_sorted(field, version, base, tmp_path, out, refused):
    trained = {"v_proj": 2, "layers.0.self_attn.v_proj": 16}
    live = tiny.save_adapter(tmp_path / "run", base, **{field: dict(trained)})
    resorted = {field: dict(sorted(trained.items())), "peft_version": version}
    tiny.edit_json(tmp_path / "run/adapter_config.json", **resorted)
    refused(tmp_path / "run", f"lora.{field}", "layers.0.self_attn.v_proj")
    refused(base, f"lora.{field}", lora={"adapters": [{"path": tmp_path / "run"}]})
    tiny.release(tmp_path / "run", out, lora={field: trained})
    tiny.assert_same_logits(out, live)


def test_sorted_patterns_whose_order_does_not_matter(base, tmp_path, out):
    patterns = {"alpha_pattern": {"q_proj": 3, "v_proj": 5}}
    patterns["rank_pattern"] = {"layers.0.self_attn.v_proj": 2, "v_proj": 8}
    live = tiny.save_adapter(tmp_path / "run", base, **patterns)
    tiny.edit_json(tmp_path / "run/adapter_config.json", peft_version="0.17.0")
    tiny.release(tmp_path / "run", out)
    tiny.assert_same_logits(out, live)
