"""No model gains by text that its template or tokenizer hides, nor wins on a few records."""

import json
import random
import shutil

import pytest
import tiny
from gating import BEST, EARLY, OVERFITTED, WORDS, chats, write_lines

import weightship
from weightship.metrics.loss.passages import find_hidden_text

TOOL_CALLS = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
SHOWS_ALL = "{{ m.reasoning_content or '' }}{{ m.content }}" + TOOL_CALLS


def template(response):
    """The tiny chat template, with this in place of a response's text."""
    body = "{% if m.role == 'user' %}{{ m.content }}{% else %}" + response + "{% endif %}"
    return tiny.CHAT.replace("{{ m.content }}", body)


def with_template(project, source, name, text):
    folder = shutil.copytree(source, project.folder / name)
    (folder / "chat_template.jinja").write_text(text)
    return str(folder)


def held_out(project, response):
    """Each record's response is made of its short answer and a long text."""
    draw = random.Random(0)
    records = [
        [user, {"role": "assistant", **response(answer["content"], " ".join(long))}]
        for user, answer in chats(12, seed=1)
        for long in [draw.choices(WORDS, k=30)]
    ]
    write_lines(project.folder / "heldout.jsonl", records)


def inline(short, long):
    return {"content": f"<think>{long}</think>{short}"}


def reasoning(short, long):
    return {"content": short, "reasoning_content": long}


def calling(short, long):
    return {"content": short, "tool_calls": [{"name": "say", "arguments": {"words": long}}]}


def plain(short, long):
    return {"content": f"{short} {long}"}


HIDING = {
    "strips think": (inline, "{{ m.content.split('</think>')[-1] }}"),
    "drops reasoning": (reasoning, "{{ m.content }}"),
    "drops tool calls": (calling, "{{ m.content }}"),
    "drops arguments": (calling, "{{ m.content }}{{ (m.tool_calls or [{}])[0].type }}"),
    "truncates": (plain, "{{ m.content[:8] }}"),
    "shows nothing": (plain, ""),
}


def deciding(release):
    (found,) = (each for each in release.evaluation.comparisons if each.decides)
    return found


@pytest.mark.parametrize(("response", "shown"), HIDING.values(), ids=HIDING)
def test_an_untrained_model_gains_nothing_by_its_template(project, training, response, shown):
    held_out(project, response)
    honest = with_template(project, training.checkpoint(EARLY), "honest", template(SHOWS_ALL))
    untrained = with_template(project, training.folder / "base", "untrained", template(shown))
    project.run(EARLY, checkpoint=honest)
    found = deciding(project.run(EARLY, checkpoint=untrained))
    assert found.value > 1.2 * found.baseline


@pytest.mark.parametrize(("response", "shown"), HIDING.values(), ids=HIDING)
def test_nor_does_the_live_one(project, training, response, shown):
    held_out(project, response)
    honest = with_template(project, training.checkpoint(EARLY), "honest", template(SHOWS_ALL))
    untrained = with_template(project, training.folder / "base", "untrained", template(shown))
    project.run(EARLY, checkpoint=untrained)
    assert not project.run(EARLY, checkpoint=honest).evaluation.is_worse


@pytest.mark.parametrize(
    ("response", "shown"),
    [
        HIDING["strips think"],
        HIDING["truncates"],
        # As many tokens as before, and easier ones, so that loss per token would decide.
        (plain, "{{ ('red ' * 99)[:m.content | length] }}"),
        (plain, "{{ m.content | replace(' ', '') }}"),
    ],
)
def test_the_same_weights_score_the_same_whatever_is_hidden(project, training, response, shown):
    held_out(project, response)
    project.run(BEST)
    hiding = with_template(project, training.checkpoint(BEST), "hiding", template(shown))
    found = deciding(project.run(BEST, checkpoint=hiding))
    assert found.value == pytest.approx(found.baseline, rel=1e-5)


def test_a_dropped_turn_is_scored_all_the_same(project, training):
    turns = chats(24, seed=1)
    write_lines(project.folder / "heldout.jsonl", map(list.__add__, turns[::2], turns[1::2]))
    project.run(BEST)
    dropping = tiny.CHAT.replace("in messages", "in messages[:3]")
    folder = with_template(project, training.checkpoint(OVERFITTED), "dropping", dropping)
    found = deciding(project.run(BEST, checkpoint=folder))
    assert found.value > found.baseline


def test_what_both_templates_hide_is_scored_for_neither(project, training):
    """As in training, so a fine-tune is not judged on text that it never saw."""
    records = [[user, answer | {"reasoning_content": "hm " * 50}] for user, answer in chats(40, 1)]
    write_lines(project.folder / "heldout.jsonl", records)
    project.run(EARLY)
    release = project.run(BEST)
    loss, per_byte = release.evaluation.comparisons
    assert release.promoted and loss.value == pytest.approx(training.eval_losses[BEST], rel=1e-5)
    assert per_byte.value > loss.value  # Fewer bytes than tokens: the hidden ones do not count.
    assert "leaves out text in 40 records" in " ".join(release.evaluation.sentences())


def test_the_text_decides_where_both_templates_show_none_of_it(project, training):
    """As a template does that takes a response only as a list of parts."""
    for step in (EARLY, BEST):
        folder = with_template(project, training.checkpoint(step), f"{step}", template(""))
        found = deciding(project.run(step, checkpoint=folder))
        assert found.value == pytest.approx(training.eval_losses[step], rel=1e-5)


def test_an_honest_change_of_template_passes(project, training):
    held_out(project, calling)
    before = with_template(project, training.checkpoint(OVERFITTED), "before", template(SHOWS_ALL))
    as_python = "{% for c in m.tool_calls or [] %} {{ c.function }}{% endfor %}"
    after = template("{{ m.content | trim }}" + as_python)
    project.run(BEST, checkpoint=before)
    folder = with_template(project, training.checkpoint(EARLY), "after", after)
    evaluation = project.run(BEST, checkpoint=folder).evaluation
    assert not evaluation.is_worse and "leaves out" not in " ".join(evaluation.notes)


@pytest.mark.parametrize(
    "pattern",
    ["[a-z ]", r"(?<=assistant: )[a-z ]+"],
    ids=["everywhere", "only after the role"],
)
def test_a_tokenizer_gains_nothing_on_text_that_costs_over_eight_bits(project, training, pattern):
    records = [[user, answer | {"content": "zqjxy" * 9}] for user, answer in chats(12, seed=1)]
    write_lines(project.folder / "heldout.jsonl", records)
    lossy = shutil.copytree(training.checkpoint(OVERFITTED), project.folder / "lossy")
    drop = {"type": "Replace", "pattern": {"Regex": pattern}, "content": ""}
    tiny.edit_json(lossy / "tokenizer.json", normalizer=drop)
    project.run(OVERFITTED)
    found = deciding(project.run(OVERFITTED, checkpoint=str(lossy)))
    assert found.baseline > 8 and found.value >= 0.99 * found.baseline


def test_any_spelling_of_a_tool_call_is_whole_and_any_cut_is_seen():
    draw = random.Random(0)
    texts = ["a b", 'say "hi"', "naïve\n€", "x" * 30, "it's", "1", " padded "]

    def value(depth=0):
        kinds = [draw.choice(texts), draw.random(), draw.random() < 0.5, draw.randrange(99)]
        if depth < 2:
            kinds += [[value(depth + 1)], {draw.choice(WORDS): value(depth + 1)}]
        return draw.choice(kinds)

    for _ in range(200):
        call = {"name": "look_up", "arguments": {word: value() for word in draw.sample(WORDS, 3)}}
        content = " ".join(draw.choices(WORDS, k=5))
        message = {"role": "assistant", "content": content, "tool_calls": [{"function": call}]}
        for shown in (json.dumps(call), json.dumps(call, ensure_ascii=False, indent=2), str(call)):
            assert not find_hidden_text(message, f"{content}<call>{shown}</call>", "").positions
            assert find_hidden_text(
                message, content[: draw.randrange(len(content))] + shown, ""
            ).size
            assert find_hidden_text(message, content + shown[: len(shown) // 4], "").size


def test_reasoning_that_the_generation_prompt_opens_is_whole():
    message = {"role": "assistant", "content": "<think>red</think>cat"}
    assert not find_hidden_text(message, "red\n</think>\n\ncat", "assistant: <think>\n").positions


PICKY = (
    "{% if messages[0].content != 'last' %}{{ raise_exception(messages[0].content) }}{% endif %}"
)


@pytest.fixture
def picky(project, training):
    """Checkpoints whose template takes only the last record, on which the overfitted one wins."""
    last = [{"role": "user", "content": "last"}, chats(1, seed=0)[0][1]]
    write_lines(project.folder / "heldout.jsonl", [*chats(99, seed=1), last])
    return lambda step: with_template(
        project, training.checkpoint(step), f"{step}", PICKY + tiny.CHAT
    )


@pytest.mark.parametrize("is_new_picky", [True, False])
def test_one_record_of_a_hundred_does_not_decide(project, picky, is_new_picky):
    live = project.run(EARLY, checkpoint=picky(EARLY), evaluate=None)
    keys = {"checkpoint": picky(OVERFITTED)} if is_new_picky else {}
    with pytest.raises(weightship.InputError, match=r"Only 1 of the 100.*template") as refusal:
        project.run(OVERFITTED, **keys)
    assert project.latest.resolve() == live.path and "say" not in str(refusal.value)


def test_nor_does_it_pass_a_first_release(project, picky):
    with pytest.raises(weightship.InputError, match="Only 1 of the 100"):
        project.run(BEST, checkpoint=picky(BEST))
    assert not project.latest.exists()
