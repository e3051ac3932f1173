"""What the tests of inspect, diff and stats share."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from safetensors.torch import save_file

from weightship.cli import commands

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT.parent / "shared" / "samples"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="../shared/samples is absent")

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'narrator' %}{{ raise_exception('no narrators') }}{% endif %}"
    "{% if m.role != 'tool' %}{{ m.role }} {{ m.content }} </s> {% endif %}{% endfor %}"
)


def invoke(*arguments, env=None):
    """Runs a command in this process. An expected error is raised."""
    return CliRunner().invoke(commands, [*map(str, arguments)], env=env, catch_exceptions=False)


def as_json(*arguments, status=0):
    result = invoke(*arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout, parse_constant=pytest.fail)


def program(*arguments, python_options=(), **options):
    command = [sys.executable, *python_options, "-m", "weightship", *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run(command, text=True, timeout=300, check=False, **options)


def save_model(folder: Path, tensors, **json_files) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")
    for stem, content in json_files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


def save_word_tokenizer(folder: Path, *, added=(), template=TEMPLATE) -> Path:
    """One token for each word, with the traps of stored truncation, padding and an added BOS."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.add_tokens(list(added))
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    config |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def chat(*turns):
    """A ShareGPT record from pairs of a role and its text, or its number of words."""
    return {
        "conversations": [
            {"from": role, "value": " ".join(["w"] * text) if isinstance(text, int) else text}
            for role, text in turns
        ]
    }


def write_lines(path: Path, records) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
