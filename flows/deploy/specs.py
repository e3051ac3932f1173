"""The deployments that a folder of configs describes, and the files in it that are broken."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect import Flow

from weightship.client import names
from weightship.errors import InputError
from weightship.flows.promote import promote
from weightship.flows.release import release
from weightship.recipe.loading import parse_recipe
from weightship.recipe.settings import Schedule
from weightship.recipe.yaml_text import parse_yaml
from weightship.storage.files import LocalFile
from weightship.storage.text import read_text

MAX_CONFIG_BYTES = 256 << 10  # Prefect's limit for all of a run's parameters is twice this.
_NOT_IN_NAMES = "/%&><"
_VARIABLE = re.compile(r"(?<!\$)\$\{([A-Za-z_]\w*)\}")


@dataclass(frozen=True)
class DeploymentSpec:
    """A deployment that a config describes, before it is registered.

    Attributes:
        flow: The flow that it runs.
        name: The deployment's name.
        path: The config's file.
        text: The config as that file has it, with `${NAME}` unexpanded.
        schedule: The recipe's `schedule`, for the deployment of its release flow.
    """

    flow: Flow[..., Any]
    name: str
    path: Path
    text: str
    schedule: Schedule | None = None


def read_specs(
    files: list[Path], *, runs_here: bool
) -> tuple[list[DeploymentSpec], dict[Path, str]]:
    """Reads YAML configs, and returns their deployments and the error of each broken file.

    If `runs_here` is False, the runs are for workers elsewhere, so a `${NAME}` that is unset on
    this machine is no error.
    """
    specs: dict[tuple[str, str], DeploymentSpec] = {}
    broken = {}
    for path in files:
        try:
            found = {(each.flow.name, each.name): each for each in _specs_in(path, runs_here)}
            for key, spec in found.items():
                _check_name(spec, specs.get(key))
            specs |= found
        except InputError as error:
            broken[path] = str(error)
    return list(specs.values()), broken


def _specs_in(path: Path, runs_here: bool) -> Iterator[DeploymentSpec]:
    """Yields the deployments of one config, and raises InputError if the config is invalid.

    A config with a `flow` key gives one deployment of that flow. A recipe gives one of the release
    flow and, if it has a `latest`, one of the promote flow.
    """
    text = read_text(LocalFile(path), MAX_CONFIG_BYTES)
    written = parse_yaml(text, str(path))
    if not runs_here:
        written = _with_placeholders(written)
    if isinstance(written, Mapping) and "flow" in written:
        from weightship.flows import look_inside

        look_inside.check_config(written, path.parent, str(path))
        yield DeploymentSpec(look_inside.FLOWS[written["flow"]], path.stem, path, text)
        return
    recipe = parse_recipe(written, path.parent, path.stem, label=str(path))
    yield DeploymentSpec(release, recipe.name, path, text, recipe.schedule)
    if recipe.latest:
        yield DeploymentSpec(promote, names.PROMOTE_PREFIX + recipe.name, path, text)


def _check_name(spec: DeploymentSpec, namesake: DeploymentSpec | None) -> None:
    """Raises InputError if the name of the deployment `spec` is taken, or Prefect forbids it.

    `namesake` is another config's deployment of the same flow and name, if there is one.
    """
    if namesake:
        raise InputError(
            f"{spec.path}: {namesake.path} has the name {spec.name!r} too. Rename one."
        )
    if set(spec.name) & set(_NOT_IN_NAMES):
        raise InputError(
            f"{spec.path}: Prefect allows none of {_NOT_IN_NAMES} in the name {spec.name!r}."
        )


def _with_placeholders(value: Any, key: str = "") -> Any:
    """Returns a parsed config with a placeholder for each `${NAME}` that is unset or empty here.

    This lets a config be checked although some of its variables are set on the workers alone. `key`
    is the key under which `value` stands. Values under `name`, `schedule` and `flow` are left as
    they are.
    """
    if key in ("name", "schedule", "flow"):  # Registering needs their real values.
        return value
    if isinstance(value, dict):
        return {inner: _with_placeholders(item, inner) for inner, item in value.items()}
    if isinstance(value, list):
        return [_with_placeholders(item) for item in value]
    if isinstance(value, str):
        placeholder = "keep" if key == "dtype" else "1"  # "1" is a path, a number and a switch.
        return _VARIABLE.sub(lambda match: match[0] if os.getenv(match[1]) else placeholder, value)
    return value
