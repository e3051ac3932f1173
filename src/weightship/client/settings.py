"""Reads the few Prefect settings that we need without importing Prefect, which takes seconds."""

import os
import tomllib
from pathlib import Path
from typing import Any

from ..errors import InputError

# Prefect reads the first of these while it is imported.
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}


def setting(key: str) -> str | None:
    """Returns a Prefect setting such as `api.url`, or None if it is unset or empty.

    The sources are Prefect's, in its order: the environment, .env, prefect.toml, pyproject.toml,
    and the active profile.
    """
    value = _setting_outside_profiles(key)
    if value is None:
        value = _active_profile().get(_variable_name(key))
    return str(value) if value else None


def prefect_home() -> Path:
    """Returns the folder of Prefect's database and profiles: ~/.prefect by default."""
    return Path(_setting_outside_profiles("home") or "~/.prefect").expanduser()


def _variable_name(key: str) -> str:
    """Returns a setting's environment variable, such as PREFECT_API_URL for `api.url`."""
    return "PREFECT_" + key.replace(".", "_").upper()


def _setting_outside_profiles(key: str) -> Any:
    """Returns a Prefect setting from the environment, .env, prefect.toml or pyproject.toml.

    It is None if none of those has it. Prefect's profiles are not read, so that this can look up
    the settings that say where they are.
    """
    sources = (
        lambda: os.environ.get(_variable_name(key)),
        lambda: _read_dotenv().get(_variable_name(key)),
        lambda: _nested_value(_read_toml(Path("prefect.toml")), key),
        lambda: _nested_value(_read_toml(Path("pyproject.toml")), f"tool.prefect.{key}"),
    )
    return next((value for source in sources if (value := source()) is not None), None)


def _active_profile() -> dict[str, Any]:
    """Returns the settings of the active Prefect profile, by names such as PREFECT_API_URL."""
    content = _read_toml(
        Path(_setting_outside_profiles("profiles_path") or prefect_home() / "profiles.toml")
    )
    active = os.environ.get("PREFECT_PROFILE") or content.get("active")
    return content.get("profiles", {}).get(active, {})


def _read_dotenv() -> dict[str, str | None]:
    """Returns the variables in the working folder's .env, or none if there is no such file."""
    if not Path(".env").is_file():
        return {}
    from dotenv import dotenv_values

    try:
        return dotenv_values(".env")
    except (OSError, ValueError) as error:
        raise _unreadable_error(Path(".env"), error) from error


def _read_toml(path: Path) -> dict[str, Any]:
    """Returns the content of a TOML file, or an empty dict if there is no such file."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig")) if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise _unreadable_error(path, error) from error


def _nested_value(content: Any, key: str) -> Any:
    """Returns the value at a dotted key in nested dicts, or None if there is none."""
    for part in key.split("."):
        content = content.get(part) if isinstance(content, dict) else None
    return content


def _unreadable_error(path: Path, error: Exception) -> InputError:
    """Returns the error to raise for a file of settings that cannot be read or parsed."""
    return InputError(f"Cannot read Prefect's settings from {path.absolute()}: {error}.")
