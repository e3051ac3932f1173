"""A chat model stops at the token with which its template ends a reply, and at no other new one."""

import importlib.util
import json
import re
import shutil
from pathlib import Path

import pytest
import task_models
import tiny
import torch
import transformers

import weightship
from weightship import tasks
from weightship.model.vocabulary import turn_ends

SAMPLE = Path(__file__).parents[3] / "shared/samples/families/chat-tune-of-a-base"
EOS, END = 2, 3
OWN_END = tiny.CHAT.replace("{{ eos_token }}", "<|speech_end|>\n")


def real_template(name):
    trl = Path(importlib.util.find_spec("trl").origin).parent
    return (trl / f"chat_templates/{name}.jinja").read_text()


def save_with_template(folder, template, special=True):
    """A Llama that stops at `</s>`, and has a token for all the markup in the template."""
    tokenizer = tiny.tokenizer()
    markup = re.findall(r"<[\w|/▁｜\"]+>|\[/?[A-Z_]{4,}\]", template)  # noqa: RUF001
    tokenizer.add_tokens([*sorted(set(markup)), "\n"], special_tokens=special)
    tokenizer.chat_template = template
    tiny.llama(vocab_size=len(tokenizer), num_hidden_layers=1).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def planned_stops(folder, tokenizer):
    plan = tasks.extend_vocab(tasks.load_checkpoint(folder), {})
    stops = plan.release.model.json("generation_config.json")["eos_token_id"]
    return tokenizer.convert_ids_to_tokens(stops if isinstance(stops, list) else [stops])


def generated(folder, script):
    """What `generate` gives with the release's settings, if the model wants to say `script`."""
    model = tiny.load(folder)
    output = model.generate(
        torch.tensor([[1]]),
        max_new_tokens=len(script),
        prefix_allowed_tokens_fn=lambda _, ids: [script[len(ids) - 1]],
    )
    return output[0, 1:].tolist()


def ending_check(release):
    return next(check for check in release.checks if check.name == "a reply ends")


@pytest.mark.parametrize(
    ("name", "added"),
    [
        ("qwen3", ["<|im_end|>"]),
        ("llama3_1", ["<|eot_id|>", "<|eom_id|>"]),
        ("llama3_1_v2", ["<|eot_id|>"]),  # It always opens a further reply.
        ("phi3", ["<|end|>"]),
        ("gptoss", ["<|return|>", "<|call|>"]),  # `<|end|>` also ends its thinking.
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("gemma4", ["<turn|>", "<|tool_response>"]),
        ("cohere2", ["<|END_OF_TURN_TOKEN|>"]),
        ("idefics3", ["<end_of_utterance>"]),  # It takes only lists of parts.
        ("mistral_nemo", []),
        ("olmo3_instruct_v2", []),  # `</function_calls>` comes before its EOS.
    ],
)
def test_real_templates_get_their_publishers_stops(name, added, tmp_path):
    tokenizer = save_with_template(tmp_path, real_template(name))
    assert sorted(planned_stops(tmp_path, tokenizer)) == sorted(["</s>", *added])


@pytest.mark.parametrize(
    ("closing", "added"),
    [
        ("<|im_end|>\n", ["<|im_end|>"]),
        ("\n\n", []),
        ("{{ '<|eom_id|>' if m.tool_calls else eos_token }}", ["<|eom_id|>"]),
        ("{{ eos_token if loop.last else '<|end|>' }}", []),
    ],
)
def test_tokens_that_are_not_marked_special(closing, added, tmp_path):
    template = tiny.CHAT.replace("{{ eos_token }}", closing).replace("<s>", "")
    tokenizer = save_with_template(tmp_path, template, special=False)
    assert planned_stops(tmp_path, tokenizer) == ["</s>", *added]


@pytest.mark.parametrize("has_generation_config", [True, False])
@pytest.mark.parametrize("merge", [True, False])
def test_generate_stops_at_the_end_of_the_turn(merge, has_generation_config, adapter, base, out):
    (base / "chat_template.jinja").write_text(OWN_END)
    if not has_generation_config:
        (base / "generation_config.json").unlink()
    release = tiny.release(adapter, out, lora={"merge": merge})
    assert "an answer at `<|speech_end|>`" in ending_check(release).detail
    assert "Made generation stop at `<|speech_end|>`" in (out / "release.json").read_text()
    if merge:
        assert generated(out, [40, END, 41, 42]) == [40, END]
        assert generated(out, [40, EOS, 41, 42]) == [40, EOS]
    else:
        assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [EOS, END]


def test_the_recipes_template_and_tokens_count(base, tmp_path, out):
    (tmp_path / "chat.jinja").write_text(OWN_END.replace("<|speech_end|>", "<over>"))
    vocab = {"add_special_tokens": ["<over>"], "chat_template": tmp_path / "chat.jinja"}
    tiny.release(base, out, vocab=vocab)
    assert generated(out, [40, 260, 41]) == [40, 260]


def test_another_eos_does_not_displace_the_end_of_the_turn(base, out):
    (base / "chat_template.jinja").write_text(tiny.CHAT.replace("{{ eos_token }}", "</s>"))
    tiny.release(base, out, vocab={"eos_token": "<|speech_end|>"})
    assert tiny.load(out).generation_config.eos_token_id == [END, EOS]


def test_a_template_that_only_the_processor_has(tmp_path, out):
    model = task_models.save_vision_chat(tmp_path / "model")
    template = (model / "chat_template.jinja").read_text()
    (model / "chat_template.jinja").unlink()
    template = template.replace("{{ eos_token }}", "<|speech_end|>")
    (model / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert ending_check(tiny.release(model, out)).status == "passed"
    assert tiny.load(out).generation_config.eos_token_id == [EOS, END]


def test_a_template_with_no_such_token_changes_nothing(base, out):
    (base / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    )
    assert ending_check(tiny.release(base, out)).status == "not run"
    assert tiny.load(out).generation_config.eos_token_id == EOS


def test_an_embedder_on_a_decoder_gets_no_stop_and_no_recorded_chat(base, out):
    (base / "chat_template.jinja").write_text(OWN_END)
    release = tiny.release(base, out, task="feature-extraction")
    assert tiny.load(out).generation_config.eos_token_id == EOS
    assert release.manifest.evidence.probes.endpoint == "/v1/embeddings"


@pytest.mark.parametrize(("template", "kind"), [("qwen3", "an answer"), ("gptoss", "a tool call")])
def test_a_plan_that_misses_the_token_is_stopped(template, kind, tmp_path, out, monkeypatch):
    save_with_template(tmp_path / "model", real_template(template))
    kept = turn_ends._REPLIES[:1] if kind == "a tool call" else ()
    monkeypatch.setattr(turn_ends, "_REPLIES", kept)
    with pytest.raises(weightship.CheckFailed, match=f"never stop: .* follows {kind} with"):
        tiny.release(tmp_path / "model", out)


@pytest.mark.skipif(not SAMPLE.is_dir(), reason="the shared samples are not beside the checkout")
def test_the_chat_tune_of_a_base(tmp_path):
    release = weightship.run(shutil.copytree(SAMPLE, tmp_path / "sample") / "recipe.yaml")
    end = transformers.AutoTokenizer.from_pretrained(release.path).get_vocab()["<|im_end|>"]
    assert generated(release.path, [40, end, 41]) == [40, end]
