import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import weightship
from weightship.checkpoints.training.steps import step_of
from weightship.recipe.loading import load_recipe, parse_assignments
from weightship.recipe.yaml_text import parse_yaml

MINIMAL = "checkpoint: runs/c-1\noutput: out/{id}\n"


@pytest.fixture
def read(tmp_path):
    def read_text(text, *assignments, **options):
        (tmp_path / "tts.yaml").write_text(text, **options)
        (tmp_path / "runs").mkdir(exist_ok=True)
        return load_recipe(tmp_path / "tts.yaml", parse_assignments(assignments))

    return read_text


def test_defaults_and_paths_from_the_recipes_folder(read, tmp_path):
    recipe = read(MINIMAL + "base: org/model@v1\nlora:\nvocab:\n")
    assert (recipe.name, recipe.lora.merge, recipe.verify.behaviour) == ("tts", "auto", True)
    assert recipe.checkpoint == (f"{tmp_path}/runs/c-1",)
    assert (recipe.output, recipe.base) == (f"{tmp_path}/out/{{id}}", "org/model@v1")


def test_overrides_start_at_the_working_folder(read, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    recipe = read(
        MINIMAL + "keep: 3\n", "output={name}-x", "serving.max_shard_size=1GiB", "lora.merge=false",
        "vocab.add_tokens=[<a>, no]", "vocab.eos_token=[SEP]", "keep=",
    )  # fmt: skip
    assert (recipe.output, recipe.keep) == (f"{tmp_path}/here/{{name}}-x", None)
    assert (recipe.serving.max_shard_size, recipe.lora.merge) == (2**30, False)
    assert (recipe.vocab.add_tokens, recipe.vocab.eos_token) == (("<a>", "no"), "[SEP]")


def test_text_stays_text(read):
    recipe = read(
        MINIMAL + "name: 1.10\nvocab: {add_tokens: [no, 010, null, ~, 1e3], eos_token: on}"
    )
    assert (recipe.name, recipe.vocab.eos_token) == ("1.10", "on")
    assert recipe.vocab.add_tokens == ("no", "010", "null", "~", "1e3")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_files_as_windows_saves_them(encoding, read):
    text = f"\n{MINIMAL}\nvocab:\n  add_tokens: [é]\n"
    assert read(text, encoding=encoding, newline="\r\n") == read(text)


def test_environment(read, monkeypatch):
    monkeypatch.setenv("KEEP", "4")
    recipe = read(MINIMAL + "keep: ${KEEP}\nvocab: {eos_token: '$${KEEP}'}")
    assert (recipe.keep, recipe.vocab.eos_token, recipe.written["keep"]) == (
        4,
        "${KEEP}",
        "${KEEP}",
    )


BOMB = "a: &a [x, x]\n" + "".join(
    f"{b}: &{b} [{f'*{a}, ' * 9}]\n" for a, b in zip("abcdefghij", "bcdefghijk", strict=True)
)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (MINIMAL + "vocab: {add_token: [a]}", "did you mean vocab.add_tokens"),
        (MINIMAL + "dtype: bf16", "did you mean serving.dtype"),
        (MINIMAL + "output: again", "line 3: the key 'output' is given twice"),
        (MINIMAL + "serving: {dtype: int4}", "serving.dtype: should be 'keep', 'bfloat16'"),
        (MINIMAL + "keep: 0", "keep: should be greater"),
        (MINIMAL + "lora: yes", "lora: should hold keys"),
        (MINIMAL + "base: ${NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE"),
        (MINIMAL + "name: ../up", "name: should hold no slash"),
        ("checkpoint: a\noutput: b/{stp}", "unknown placeholder {stp}"),
        ("checkpoint: a", "output: is required"),
        ("output: a", "checkpoint is required"),
        ("checkpoint: a\n\toutput: b", "line 2"),
        ("", "must hold keys"),
        (BOMB, "100,000 values"),
        ("a: &a [*a]", "20 levels"),
        ("a: " + "[" * 5000, "20 levels"),
        ("#" * 2**21, "the limit is"),
    ],
    ids=lambda value: value[-30:],
)  # fmt: skip
def test_bad_recipe_names_its_fault(text, words, read):
    with pytest.raises(weightship.InputError) as caught:
        read(text)
    assert words in str(caught.value)
    assert "tts.yaml" in str(caught.value)


TEXT = st.text(st.characters(exclude_categories=["Cs", "Cc", "Cn"]), max_size=8)
DATA = st.recursive(
    TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(DATA.filter(lambda data: "<<" not in json.dumps(data)))
def test_yaml_round_trips_text(data):
    assert parse_yaml(yaml.safe_dump({"key": data}), "test") == {"key": data}


@pytest.mark.parametrize(
    ("name", "step"),
    [("checkpoint-500", 500), ("epoch=2-step=90", 90), ("tts-model-epoch-100", 100),
     ("model_0040", 40), ("global_step12", 12), ("final_model", None), ("gpt2", None)],
)  # fmt: skip
def test_step_of_a_name(name, step):
    assert step_of(name) == step
