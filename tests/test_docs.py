"""The manual's commands, recipes and links work."""

import json
import re
import shlex
from pathlib import Path

import click
import pytest
import tiny
from click.testing import CliRunner

from weightship.cli import commands
from weightship.recipe.loading import _dotted_keys, parse_recipe
from weightship.recipe.schema import recipe_schema
from weightship.recipe.settings import Recipe
from weightship.recipe.yaml_text import parse_yaml

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def command_lines(page):
    lines = "".join(blocks(page, "(?:sh|bash|shell)")).replace("\\\n", " ").splitlines()
    return [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("weightship ")
    ]


COMMANDS = [words for page in PAGES for words in command_lines(page)]
RECIPES = [
    text for page in PAGES for text in blocks(page, "yaml") if re.search("(?m)^output:", text)
]


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_command_line_parses(words):
    command = commands.get_command(click.Context(commands), words[0])
    assert command.make_context(words[0], words[1:]).args == []


@pytest.mark.parametrize("text", RECIPES, ids=lambda text: text.split("\n")[0][:40])
def test_recipe_is_valid(text, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", text):
        monkeypatch.setenv(name, "tcp://127.0.0.1:1" if "SCHEDULER" in name else "value")
    assert parse_recipe(parse_yaml(text, "docs"), tmp_path, "docs", label="docs").output


@pytest.mark.parametrize("page", ["README.md", "docs/recipes.md"])
def test_page_runs_as_written(page, tmp_path, monkeypatch):
    """Those of its commands that need no server, on a tiny model."""
    base = tiny.save_base(tmp_path / "base")
    live = tiny.save_adapter(tmp_path / "runs/chat/checkpoint-30", base)
    lora = {"r": 4, "lora_alpha": 8, "target_modules": []}
    tiny.save_trainer_file(tmp_path / "runs/tts", live, base, lora=lora)
    (tmp_path / "release.yaml").write_text(blocks(ROOT / page, "yaml")[0])
    monkeypatch.chdir(tmp_path)
    for words in command_lines(ROOT / page):
        if words[0] != "serve":
            direct = ["--direct"] if words[0] == "run" else []
            result = CliRunner().invoke(commands, words + direct, catch_exceptions=False)
            assert result.exit_code == 0, result.output
    for code in blocks(ROOT / page, "python"):
        exec(code, {})
    tiny.assert_same_logits(next(tmp_path.glob("releases/*/latest")), live, tolerance=0.2)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_every_recipe_key_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    keys = [key.rpartition(".")[2] for key in _dotted_keys(Recipe)]
    assert not [key for key in keys if not re.search(rf"[`.{{ ]{key}[`:,.}}]", manual)]


def test_published_schema_is_current_and_accepts_the_examples():
    import jsonschema
    import yaml

    schema = json.loads((ROOT / "docs/recipe.schema.json").read_text())
    assert schema == recipe_schema(), "run `make schema`"
    examples = [yaml.safe_load(path.read_text()) for path in (ROOT / "configs").glob("*.yaml")]
    for recipe in [example for example in examples if "flow" not in example]:
        jsonschema.validate(recipe, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"checkpoint": "a", "output": "b", "vocab": {"add_token": []}}, schema)
