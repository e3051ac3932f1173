"""Writes the release's model card, README.md.

The base's card is not copied, because it would describe, and load, the untuned model.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from weightship.checkpoints.card import card_metadata
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CARD, is_licence
from weightship.checkpoints.formats.hugging_face import ADAPTER_FILES
from weightship.checkpoints.formats.safetensors_file import read_header
from weightship.checkpoints.inputs import Inputs
from weightship.markdown import bullets, code, code_block, document, prose, section, table, text
from weightship.recipe.publishing import Publishing
from weightship.references import is_hub_id
from weightship.release.adapter_command import adapter_command, describe_use
from weightship.release.manifest import Check, Manifest, ModelRecord
from weightship.release.privacy import without_private_paths
from weightship.release.proof import describe_proof
from weightship.storage.files import File, LocalFile, MemoryFile
from weightship.storage.text import read_json_object

_SHORT_DIGEST = 12  # A whole one pushes the other columns off the page.
_LICENCE_KEYS = ("license", "license_name", "license_link")
_HEAD = re.compile(r"\.(score|classifier|classifier\.out_proj)\.weight$")
_FOLDER_LINE = 'folder = "."  # This folder, or its id on the Hub.'


def render_model_card(
    draft: Manifest, recipe: Publishing, inputs: Inputs, folder: Path, usage: str
) -> File:
    """Returns README.md for a release: how to use it, its licence, its lineage and its checks.

    Like the model's files, the card is the same wherever the inputs and the recipe lie.

    Args:
        draft: The manifest so far, which may still hold private paths.
        folder: The staging folder, from which an adapter's config and shapes are read.
        usage: The code for the call that users of the model's task make, or "" if it has no task.
    """
    manifest = without_private_paths(draft, recipe.model_copy(update={"folder": "/"}), inputs)
    assert manifest.model is not None
    is_adapter, base = manifest.model.kind == "adapter", manifest.base
    source = base or next(record for record in manifest.inputs if record.role == "checkpoint")
    licence = _licence_metadata(inputs)
    library = "peft" if is_adapter else manifest.model.library or "transformers"
    task = {"pipeline_tag": manifest.model.task} if manifest.model.task else {}
    metadata = {"library_name": library, **task, **licence}
    if source.commit and is_hub_id(source.location):
        metadata["base_model"] = source.location
    what = "A PEFT adapter for" if is_adapter else "A"
    step = "" if manifest.origin.step is None else f" (step {manifest.origin.step})"
    loading = _loading_code(manifest, folder, is_trusted=inputs.settings.trust_remote_code)
    body = document(
        f"# {text(manifest.name if recipe.written.get('name') else manifest.model.architecture)}",
        f"{what} {code(manifest.model.architecture)}, released as {code(manifest.id)} from "
        f"{code(manifest.origin.name)}{step}"
        + (f", on the base {code(base.location)}." if base else "."),
        section(
            "How to use it" if usage else "How to load it",
            code_block(f"{loading}\n\n{usage}".strip(), "python"),
        ),
        *_vllm_section(manifest, manifest.name if recipe.written.get("name") else "adapter"),
        section("Licence", _licence_text(manifest, licence)),
        section("Lineage", _inputs_table(manifest), bullets(map(prose, manifest.changes))),
        section(
            "Checks",
            prose(describe_proof(manifest)),
            bullets(map(_check_line, manifest.checks)),
            "`release.json` has the figures. `sha256sum -c SHA256SUMS` checks a copy.",
        ),
    )
    card = f"---\n{yaml.safe_dump(metadata, allow_unicode=True)}---\n\n{body}\n"
    return MemoryFile(CARD, card.encode(errors="backslashreplace"))


def input_rows(manifest: Manifest) -> list[tuple[str, str, str]]:
    """Returns a table row for each input: its role, its short digest, and where it came from."""
    return [
        (
            record.role,
            record.digest.rpartition(":")[2][:_SHORT_DIGEST],
            record.location + (f"@{record.commit[:_SHORT_DIGEST]}" if record.commit else ""),
        )
        for record in manifest.inputs
    ]


def _vllm_section(manifest: Manifest, name: str) -> Iterator[str]:
    """Yields the section with the command that serves an adapter as `name`, if there is one."""
    if command := adapter_command(manifest, ".", name):
        use = f"Run this in the release's folder. {describe_use(manifest, name)}"
        yield section("How to serve it with vLLM", prose(use), code_block(command, "sh"))


def _check_line(check: Check) -> str:
    """Returns a check's name and status as Markdown, with the reason if it was not run."""
    why = f" ({prose(check.detail)})" if check.status == "not run" else ""
    return f"{text(check.name)}: {check.status}{why}"


def _inputs_table(manifest: Manifest) -> str:
    """Returns the inputs as a Markdown table, or the checkpoint's location if none is recorded."""
    rows = [(text(role), *map(code, rest)) for role, *rest in input_rows(manifest)]
    return table(("Input", "Digest", "From"), rows) if rows else code(manifest.origin.location)


def _loading_code(manifest: Manifest, folder: Path, *, is_trusted: bool) -> str:
    """Returns Python code that loads the release, with its processor or tokenizer if it has one.

    For a model of sentence-transformers, the code only imports that library and names the folder.
    Loading it with transformers would skip its pooling, so its task's own code loads it. Custom
    code is used only if the recipe trusted it, since otherwise transformers' class was checked.
    """
    assert manifest.model is not None
    if manifest.model.library == "sentence-transformers":
        return f"import sentence_transformers\n\n{_FOLDER_LINE}"
    kind, files = manifest.model.architecture, manifest.files
    has_code = is_trusted and any(name.endswith(".py") and "/" not in name for name in files)
    options = ", trust_remote_code=True" if has_code else ""
    if has_code:
        kind = "AutoModelForCausalLM" if kind.endswith("ForCausalLM") else "AutoModel"
    lines = ["import transformers", "", _FOLDER_LINE]
    if manifest.model.kind == "adapter":
        lines = [
            "import peft",
            *lines,
            *_adapter_loading_code(manifest.model, folder, kind, options),
        ]
    else:
        lines.append(f"model = transformers.{kind}.from_pretrained(folder{options})")
    if {"preprocessor_config.json", "processor_config.json"} & files.keys():
        lines.append(f"processor = transformers.AutoProcessor.from_pretrained(folder{options})")
    elif {"tokenizer.json", "tokenizer_config.json"} & files.keys():
        lines.append(f"tokenizer = transformers.AutoTokenizer.from_pretrained(folder{options})")
    return "\n".join(lines)


def _adapter_loading_code(
    model: ModelRecord, folder: Path, kind: str, options: str
) -> Iterator[str]:
    """Yields the lines of Python that load an adapter's base, and then the adapter on it.

    If the adapter in `folder` has a classifier head or embeddings, the lines also give the base the
    same number of labels or tokens.

    Args:
        kind: The name of the transformers class that loads the base.
        options: Further arguments of `from_pretrained` as source text, each after a comma.
    """
    config = read_json_object(LocalFile(folder / ADAPTER_CONFIG))
    tensors = read_header(LocalFile(folder / ADAPTER_FILES[0]))[0]
    if config.get("revision"):
        options += f", revision={config['revision']!r}"
    if heads := [tensor for name, tensor in tensors.items() if _HEAD.search(name)]:
        options += f", num_labels={heads[0].shape[0]}"
    name = config["base_model_name_or_path"]
    yield f"base = transformers.{kind}.from_pretrained({name!r}{options})"
    if model.vocabulary_tensors:
        yield f"base.resize_token_embeddings({tensors[model.vocabulary_tensors[0]].shape[0]})"
    yield "model = peft.PeftModel.from_pretrained(base, folder)"


def _licence_metadata(inputs: Inputs) -> dict[str, Any]:
    """Returns the `license*` keys of the base's model card, or else the checkpoint's, or {}."""
    for found in filter(None, (inputs.base, inputs.checkpoint)):
        stated = card_metadata(found.card)
        if licence := {key: stated[key] for key in _LICENCE_KEYS if stated.get(key)}:
            return licence
    return {}


def _licence_text(manifest: Manifest, licence: dict[str, Any]) -> str:
    """Returns the model card's text on the licence: its name, and the release's licence files.

    `licence` holds the `license*` keys of the source model's card. With no name and no file, the
    text says that none is stated.
    """
    name = licence.get("license_name") or licence.get("license")
    sentences = [f"The model that this was made from is under {code(name)}."] if name else []
    if files := [code(path) for path in manifest.files if is_licence(path)]:
        sentences.append(f"See {', '.join(files)}.")
    return " ".join(sentences) or "The inputs state no licence. The base model's terms still apply."
