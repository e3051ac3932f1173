"""Builds the command with which vLLM serves a release that is an unmerged adapter."""

import json
import shlex

from weightship.release.manifest import Manifest
from weightship.release.output import serving_name


def adapter_command(
    manifest: Manifest, folder: str, name: str, base_folder: str | None = None
) -> str | None:
    """Returns a shell's line that serves the release in `folder` as the model `name`.

    Returns None unless the release is an adapter that vLLM is known to apply.

    Args:
        base_folder: Where the base lies on this machine, which a release does not record.
    """
    record = manifest.model.vllm if manifest.model else None
    if record is None:
        return None
    revision = ["--revision", record.revision] if record.revision and not base_folder else []
    name = serving_name(name)
    # vLLM takes an entry with a comma for JSON.
    entry = json.dumps({"name": name, "path": folder}) if "," in folder else f"{name}={folder}"
    words = ["vllm", "serve", base_folder or record.base, *revision, "--enable-lora"]
    words += ["--max-lora-rank", str(record.max_rank), "--lora-modules", entry]
    words += [word for option in record.folder_options for word in (option, folder)]
    return shlex.join(words)


def describe_use(manifest: Manifest, name: str, *, is_base_at_hand: bool = False) -> str:
    """Returns the sentences that go with `adapter_command`: what to ask for, and where the base is.

    With `is_base_at_hand`, the command was given the base's folder.
    """
    assert manifest.model is not None and manifest.model.vllm is not None
    record = manifest.model.vllm
    use = f"Ask for the model `{serving_name(name)}`: under its own name the base answers alone."
    is_known = is_base_at_hand or record.revision
    return use if is_known else f"{use} If the base is a folder, put its path for `{record.base}`."
