"""What the commands print."""

import csv
import json
import re

import pytest
import tiny
from click.testing import CliRunner

from weightship.cli import commands
from weightship.client.api import Api
from weightship.reports.runs import run_as_markdown


def said(*words):
    result = CliRunner().invoke(commands, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.slow
def test_a_run_says_each_thing_once_and_its_counts_agree(tmp_path):
    base = tiny.save_base(tmp_path / "base", tiny.llama(tie_word_embeddings=True))
    tiny.save_adapter(tmp_path / "lora", base)
    recipe = {"checkpoint": "lora", "output": "out/{id}", "latest": "out/latest"}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe | {"vocab": {"add_tokens": ["<x>"]}}))
    done = tiny.cli("run", tmp_path / "r.yaml", "--direct")
    text = done.stdout + done.stderr
    assert text.count("points at this release") == 1 and "Added 1 token:" in text
    assert set(re.findall(r"(\d+) tensors(?! that no merge)", text)) == {"20"}
    assert not re.search(r"\d (other )?files|half a step", text)


def test_a_token_with_backticks_is_shown_whole(base, out):
    from markdown_it import MarkdownIt

    release = tiny.release(base, out, vocab={"add_tokens": ["```py", "a`b"]})
    page = MarkdownIt().render(run_as_markdown(release))
    assert "<code>```py</code> <code>a`b</code>" in page


def test_inspect_of_a_release_names_it_and_writes_the_table_that_is_asked_for(adapter, out):
    release = tiny.release(adapter, out)
    text = said("inspect", out, "--out", table := out.with_name("t.csv"))
    assert f"Release {release.id}" in text and "checkpoint: adapter" in text
    assert "behaviour per module" in text
    rows = {row["name"]: row for row in csv.DictReader(table.open(newline=""))}
    assert len(rows) == 21 and rows["lm_head.weight"]["shape"] == "[260, 32]"


def test_a_dry_run_names_the_base_and_says_whether_latest_would_move(adapter, base, tmp_path):
    recipe = tmp_path / "r.yaml"
    recipe.write_text("checkpoint: adapter\noutput: out/{id}\nlatest: out/latest\n")
    text = said("run", recipe, "--direct", "--dry-run")
    assert f"its base {base}" in text and "Would merge" in text and "would move to this" in text
    assert "would not move" in said("run", recipe, "--direct", "--dry-run", "--no-promote")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("keys", "near"),
    [
        ("checkpoint: ./adaptor", "adapter"),
        ("checkpoint: adaptor-*/x", "adapter"),
        ("checkpoint: adapter\nbase: ./bases", "base"),
    ],
)
def test_a_missing_path_comes_with_the_nearest_names(keys, near, adapter, tmp_path):
    import weightship

    (tmp_path / "r.yaml").write_text(f"{keys}\noutput: out\n")
    with pytest.raises(weightship.InputError) as caught:
        weightship.run(tmp_path / "r.yaml")
    assert f"The nearest names:\n  {tmp_path / near}\n" in str(caught.value)
    assert f"start at the recipe's folder, {tmp_path}." in str(caught.value)


def test_links_to_prefect_cloud_lead_to_its_app():
    with Api("https://api.prefect.cloud/api/accounts/a1/workspaces/w2") as api:
        assert (
            api.run_url("r") == "https://app.prefect.cloud/account/a1/workspace/w2/runs/flow-run/r"
        )
