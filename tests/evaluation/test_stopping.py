"""A release that no longer stops is held, however good its loss."""

import random
import shutil

import pytest
import tiny
import torch
import transformers
from gating import BEST, EARLY, chats, labelled, write_lines

import weightship

END_OF_SPEECH = 3


@pytest.fixture
def stops_as_trained(monkeypatch):
    """The plan would add the template's stop token, and leave the gate nothing to see."""
    monkeypatch.setattr("weightship.model.vocabulary.turn_ends.plan_turn_ends", lambda plan: plan)


def with_generation_config(project, source, name="changed", **settings):
    folder = shutil.copytree(source, project.folder / name)
    tiny.edit_json(folder / "generation_config.json", **settings)
    return str(folder)


def assert_held_for_stopping(release, words):
    loss = release.evaluation.comparisons[0]
    assert loss.value < loss.baseline and release.state == "held"
    first, second, *_ = release.evaluation.sentences()
    assert first.startswith(("Fails to stop", "Never stops")) and words in second


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"eos_token_id": END_OF_SPEECH}, "eos_token_id"),
        ({"eos_token_id": None}, "eos_token_id"),
        ({"suppress_tokens": [2]}, "suppress"),
        ({"min_new_tokens": 500}, "suppress"),
        ({"sequence_bias": [[[2], -30.0]]}, "suppress"),
        ({"stop_strings": ["e"]}, "stop early"),
        ({"max_new_tokens": 2}, "stop early"),
    ],
    ids=str,
)
@pytest.mark.usefixtures("stops_as_trained")
def test_the_releases_own_generation_config_counts(project, training, settings, words):
    project.run(EARLY)
    folder = with_generation_config(project, training.checkpoint(BEST), **settings)
    held = project.run(BEST, checkpoint=folder)
    assert_held_for_stopping(held, words)
    assert project.cli("show", held.path).stdout.startswith(
        ("Held: stops less", "Held: it never stops")
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"eos_token_id": [END_OF_SPEECH, 2]},
        {"eos_token_id": END_OF_SPEECH, "stop_strings": ["</s>"]},
        {"do_sample": True, "temperature": 0.2, "top_k": 1, "max_length": 5},
        {"num_beams": 3, "num_return_sequences": 2, "min_new_tokens": 2},
    ],
    ids=str,
)
@pytest.mark.usefixtures("stops_as_trained")
def test_other_ways_to_stop_pass(project, training, settings):
    project.run(EARLY)
    folder = with_generation_config(project, training.checkpoint(BEST), **settings)
    assert not project.run(BEST, checkpoint=folder).evaluation.is_worse


@pytest.mark.usefixtures("stops_as_trained")
def test_a_lost_stop_token_of_a_few_responses_is_seen(project, training):
    """As Llama 3.1 closes a tool call with a token of its own."""
    closing = "{{ '<|speech_end|>' if m.tool_calls else eos_token }}"
    source = shutil.copytree(training.checkpoint(BEST), project.folder / "source")
    (source / "chat_template.jinja").write_text(tiny.CHAT.replace("{{ eos_token }}", closing))

    def always_closes_a_call(tensors):
        tensors["lm_head.weight"][END_OF_SPEECH] = tensors["lm_head.weight"][2]

    tiny.edit_tensors(source / "model.safetensors", always_closes_a_call)
    records = chats(40, seed=1)
    records[0][1] = {"role": "assistant", "content": "zq", "tool_calls": [{"name": "say"}]}
    write_lines(project.folder / "heldout.jsonl", records)
    both = with_generation_config(project, source, "both", eos_token_id=[2, END_OF_SPEECH])
    project.run(BEST, checkpoint=both)
    held = project.run(BEST, checkpoint=str(source))
    assert held.state == "held" and "In 1 of the records" in held.evaluation.sentences()[1]


def test_the_chance_is_that_of_generate(project, training):
    """Against samples of `generate`, where a space and then the stop token close a turn."""
    folder = shutil.copytree(training.checkpoint(BEST), project.folder / "spaced")
    (folder / "chat_template.jinja").write_text(tiny.CHAT.replace("{{ eos", " {{ eos"))
    tiny.edit_json(folder / "generation_config.json", repetition_penalty=1.3)
    records = chats(4, seed=1)
    write_lines(project.folder / "heldout.jsonl", records)
    model, tokenizer = tiny.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    stopped = []
    for chat in records:
        *ids, space, stop = tokenizer.apply_chat_template(chat)["input_ids"]
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": 2}
        ends = model.generate(torch.tensor([ids] * 500), **options)[:, len(ids) :].tolist()
        stopped += [end[0] == stop or end == [space, stop] for end in ends]
    found = project.run(BEST, checkpoint=str(folder)).evaluation.stopping.value
    assert found > 0.05 and found == pytest.approx(sum(stopped) / len(stopped), abs=0.02)


def trained(model, tokenizer, records, steps, learning_rate, *, masks_eos):
    trainable = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=learning_rate)
    for step in range(steps):
        example = labelled(tokenizer, records[step % len(records)])
        given = {key: torch.tensor([value]) for key, value in example.items()}
        if masks_eos:  # As a collator does where the padding token is EOS.
            given["labels"][given["labels"] == tokenizer.eos_token_id] = -100
        model(**given).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.fixture(scope="module")
def tunes(training, tmp_path_factory):
    """The untrained base after two trainings that differ only in whether EOS is masked."""
    folder = tmp_path_factory.mktemp("tunes")
    for name, masks_eos in (("masked", True), ("honest", False)):
        model = tiny.load(training.folder / "base")
        trained(model, tiny.tokenizer(), chats(200, seed=2), 200, 3e-3, masks_eos=masks_eos)
        tiny.save_base(folder / name, model)
    return str(folder / "masked"), str(folder / "honest")


@pytest.mark.parametrize(
    "baseline", ["a trained release", "an untrained release", "the base", None]
)
def test_a_training_that_masked_eos_is_held(project, training, tunes, baseline):
    base = str(training.folder / "base")
    if baseline == "a trained release":
        project.run(EARLY)
    elif baseline == "an untrained release":
        assert project.run(EARLY, checkpoint=base).promoted
    keys = {"base": base} if baseline == "the base" else {}
    masked, honest = (project.run(BEST, checkpoint=each, **keys) for each in tunes)
    assert masked.state == "held" and "mask the stop token" in masked.evaluation.sentences()[1]
    assert project.cli("show", masked.path).stdout.startswith("Held: it never stops")
    assert not honest.evaluation.is_worse


def test_once_a_person_serves_a_model_that_never_stops_its_like_passes(project, tunes):
    weightship.promote(project.run(BEST, checkpoint=tunes[0]))
    assert project.run(BEST, checkpoint=tunes[0], config={"use_cache": False}).promoted


def test_a_model_that_continues_plain_prompts_need_not_stop(project, tunes):
    records = [{"prompt": "<s>user: say cat</s><s>assistant: ", "completion": "red cat"}] * 10
    write_lines(project.folder / "heldout.jsonl", records)
    release = project.run(BEST, checkpoint=tunes[0])
    assert release.promoted and release.evaluation.stopping.value < 0.005


def test_a_slow_loss_of_stopping_does_not_add_up(project, training):
    """Each release makes the stop token a little less likely, at no cost in loss."""
    states = []
    for bias in (0.0, -0.4, -0.8, -1.2):
        folder = with_generation_config(
            project, training.checkpoint(BEST), f"{bias}", sequence_bias=[[[2], bias]]
        )
        states.append(project.run(BEST, checkpoint=folder).evaluation.is_worse)
    assert states == [False, False, True, True]


def test_no_honest_step_of_a_training_fails_to_stop(project, training):
    for step in sorted(training.eval_losses):
        gate = {"dataset": "heldout.jsonl", "prompts": [], "max_regression": 9}
        assert project.run(step, evaluate=gate).promoted


def test_an_encoder_and_decoder_that_lost_its_stop_token_is_held(project):
    from tokenizers.processors import TemplateProcessing

    config = transformers.T5Config(
        vocab_size=tiny.VOCABULARY, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2,
        decoder_start_token_id=0, eos_token_id=2,
    )  # fmt: skip
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", 2)]
    )
    torch.manual_seed(0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(project.folder / "t5")
    tokenizer.save_pretrained(project.folder / "t5")
    project.run(BEST, checkpoint="t5")
    folder = with_generation_config(project, project.folder / "t5", eos_token_id=END_OF_SPEECH)
    assert project.run(BEST, checkpoint=folder).state == "held"


@pytest.mark.slow
def test_a_real_lora_passes_unless_eos_was_masked(project):
    import peft

    name, draw = "HuggingFaceTB/SmolLM2-135M-Instruct", random.Random(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def chat():
        town, day = draw.choice(["Oslo", "Lima", "Pune", "Cork"]), draw.randint(1, 28)
        answer = f"Your parcel has left {town}. It arrives on May {day}. We will write again."
        return [
            {"role": "user", "content": f"Where is my parcel from {town}, due May {day}?"},
            {"role": "assistant", "content": answer},
        ]

    records = [chat() for _ in range(40)]
    write_lines(project.folder / "heldout.jsonl", records[:10])
    releases = []
    for steps, masks_eos in ((4, False), (16, True), (16, False)):
        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
        trained(model, tokenizer, records[10:], steps, 1e-3, masks_eos=masks_eos)
        model.save_pretrained(folder := project.folder / f"run-{masks_eos}/checkpoint-{steps}")
        releases.append(project.run(BEST, checkpoint=str(folder), serving={"dtype": "float32"}))
    first, masked, honest = releases
    assert_held_for_stopping(masked, "mask the stop token")
    assert first.promoted and honest.promoted
