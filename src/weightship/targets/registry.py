"""The one list of targets, and the questions that are put to all of them.

A new target takes a line in `TARGETS`, and a key in the recipe.
"""

import os
import pkgutil
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from weightship.recipe.fields import Settings
from weightship.release.adapter_command import adapter_command, describe_use
from weightship.release.manifest import Need, Release
from weightship.resources import available_memory
from weightship.storage.paths import local_path
from weightship.targets.target import Target

# By recipe key. Their order is part of a release's id, so a new one goes last.
TARGETS = {
    "coreml": "weightship.targets.coreml.target:CoreMLTarget",
    "gguf": "weightship.targets.gguf.target:GgufTarget",
    "compressed": "weightship.targets.compressed.target:CompressedTarget",
    "mlx": "weightship.targets.mlx.target:MlxTarget",
    "onnx": "weightship.targets.onnx.target:OnnxTarget",
}


def target_class(key: str) -> type[Target]:
    """Imports and returns the `Target` class for a recipe key: "gguf" gives `GgufTarget`."""
    return pkgutil.resolve_name(TARGETS[key])


def targets_of(recipe: Settings) -> tuple[Target, ...]:
    """Returns a `Target` for each export that the recipe asks for, such as GGUF or MLX.

    They come in the order of `TARGETS`, which is part of a release's id.
    """
    sections = {key: section for key in TARGETS if (section := getattr(recipe, key))}
    made = (target_class(key).from_settings(section) for key, section in sections.items())
    return tuple(target for targets in made for target in targets)


def is_need_met(need: Need) -> bool:
    """Tells whether this machine now has the runtime and free memory that a skipped check lacked.

    It imports nothing heavy, so that a run which finds its release up to date stays quick.
    """
    if any(need.runtime in target_class(key).missing_runtimes() for key in TARGETS):
        return False
    return need.memory < available_memory()


def serving_notes(
    release: Release, targets: Sequence[Target], latest: str | None, base: str | None = None
) -> Iterator[str]:
    """Yields a note, "To serve it: `COMMAND`", for each way to serve an export or an adapter.

    The paths go through the link `latest` if that leads to this release. For a release in a remote
    store, they are relative to a downloaded copy. `base` is where the run found the base.
    """
    folder, manifest, where = str(release.path), release.manifest, ""
    if local_path(folder) is None:
        folder, where = ".", " from a copy"
    elif latest and os.path.realpath(latest) == os.path.realpath(folder):
        folder = latest
    base = base if base and Path(base).is_absolute() else None
    if line := adapter_command(manifest, folder, manifest.name, base):
        use = describe_use(manifest, manifest.name, is_base_at_hand=bool(base))
        yield f"To serve it{where}: `{line}`. {use}"
    for target in targets:
        prefix = f"{target.name}/"
        files = [name.removeprefix(prefix) for name in manifest.files if name.startswith(prefix)]
        for command in target.serve_commands(f"{folder}/{target.name}", manifest.name, files):
            options = (manifest.serve_options or {}).get(Path(command[0]).name, ())
            yield f"To serve it{where}: `{shlex.join([*command, *options])}`"
