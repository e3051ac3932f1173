"""The behaviour check compares every built-in chat, in each template that a release has."""

import json

import pytest
import task_models
import tiny

from tests.checks.test_planted_faults import edit_file, run_with_fault

ONLY_WITH = "{{% if {} %}}Mind this.{{% endif %}}" + tiny.CHAT.replace("{", "{{").replace("}", "}}")


def writing(name, content):
    return lambda folder: (folder / name).write_text(content)


@pytest.mark.parametrize(
    ("condition", "chats"),
    [
        ("tools", "tool definitions, a tool call and its result"),
        ("enable_thinking is false", "thinking off"),
        ("messages[0].role == 'system'", "a system prompt"),
    ],
)
def test_a_template_that_differs_for_one_kind_of_chat(condition, chats, base, out):
    message = run_with_fault(base, out, writing("chat_template.jinja", ONLY_WITH.format(condition)))
    assert message.endswith(f"the chat template renders differently for {chats}")


def test_a_lost_template_for_tools(base, out):
    named = {"default": tiny.CHAT, "tool_use": ONLY_WITH.format("tools")}
    (base / "chat_template.jinja").unlink()
    listed = [{"name": name, "template": text} for name, text in named.items()]
    tiny.edit_json(base / "tokenizer_config.json", chat_template=listed)
    message = run_with_fault(base, out, edit_file("tokenizer_config.json", chat_template=tiny.CHAT))
    assert "the chat template renders differently for tool definitions" in message


def test_a_processors_template_that_differs(tmp_path, out):
    model = task_models.save_vision_chat(tmp_path / "model")
    template = (model / "chat_template.jinja").read_text()
    (model / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    other = json.dumps({"chat_template": template.replace("part.text", "part.text | lower")})
    message = run_with_fault(model, out, writing("chat_template.json", other))
    assert "the processor's chat template renders differently for one question" in message


def test_a_template_that_writes_the_time_passes_and_the_chats_are_named(base, out):
    (base / "chat_template.jinja").write_text("{{ strftime_now('%S.%f') }}" + tiny.CHAT)
    checks = {check.name: check for check in tiny.release(base, out).checks}
    assert "a tool call and its result, thinking on, thinking off" in checks["tokenization"].detail
