"""Fills in, as a stored record is read, what version 0.2.0 and earlier did not write.

The functions take and return plain JSON, so today's classes may change without them. The names
and sentences here are those that the earlier versions wrote, and never follow today's wording.
"""

from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]

_TARGETS = ("coreml", "gguf", "mlx", "onnx", "fp8", "int8")
# Each task added its checks in a row. This is how the name of a row's first check started.
_ROW_STARTS = {
    "file set": "files",
    "tokenization": "behaviour",
    "loads in": "behaviour",
    "checkpoint reading": "behaviour",
    "behaviour": "behaviour",
    "witness": "witness",
}
# The checks that run an export, each with a file that shows that the export was written.
_RUNTIME_CHECKS = {
    "fp8 in transformers": "fp8/config.json",
    "int8 in transformers": "int8/config.json",
    "mlx in mlx-lm": "mlx/config.json",
    "Ollama Modelfile": "gguf/Modelfile",
}
# The reasons that version 0.2.0 gave for a run's move of `latest`. Any other was a person's.
_MOVE_KINDS = {
    "the first release": "first",
    "a newer checkpoint": "newer",
    "the best checkpoint": "best",
    "a changed recipe": "changed",
    "replaced under overwrite": "overwrite",
}


def upgraded_move(entry: str | Json) -> Json:
    """Converts an old entry of `latest`'s history to the current format.

    A bare id, as version 0.1 stored, becomes `{"id": ...}`. A missing `kind` is inferred from
    `why`, the reason in words that version 0.2.0 stored: "a newer checkpoint" gives "newer". An
    entry with no `why` stays without a `kind`.
    """
    if isinstance(entry, str):
        return {"id": entry}
    why = entry.get("why")
    if "kind" in entry or not isinstance(why, str):
        return entry
    kind = "rollback" if why.startswith("rolled back") else _MOVE_KINDS.get(why, "by hand")
    return entry | {"kind": kind}


def base_id_from_path(
    base_path: str, release_id: str, link: str | None, served_ids: Sequence[str]
) -> str | None:
    """Works out which release was the base model of a version 0.1 release, and returns its id.

    That version recorded only the base's path, `base_path`. If it names the `latest` link, the base
    is the release that was live before `release_id`, if there was one. If it ends in one of
    `served_ids`, it is that release. Otherwise the result is None.

    Args:
        link: The `latest` that the release records.
        served_ids: The ids in the link's history, oldest first.
    """
    name = base_path.rpartition("/")[2]
    if name == (link or "").rpartition("/")[2] and release_id in served_ids[1:]:
        return served_ids[served_ids.index(release_id, 1) - 1]
    return name if name in served_ids else None


def upgraded_checks(manifest: Json) -> list[Json]:
    """Returns the checks of a valid old release.json, with the fields that they lack inferred.

    They are `kind` (what a check proves), `output` (which export), `claim` (what a witness proved)
    and `needs` (what the machine lacked). The first two go by how the name starts: "file set" gives
    the kind "files". A check with an unknown name takes both from the check before it.
    """
    targets = _targets_in(manifest)
    starts: dict[str, tuple[str, str | None]] = {
        **{start: (kind, None) for start, kind in _ROW_STARTS.items()},
        **{target: ("export", target) for target in targets},
    }
    row = starts[targets[0] if targets else "behaviour"]
    upgraded = []
    for check in manifest.get("checks", ()):
        name = check["name"]
        row = next((own for start, own in starts.items() if name.startswith(start)), row)
        kind, output = row
        is_witness_proof = (name, check["status"]) == ("witness", "passed")
        fields = {
            "kind": "reference load" if name == "checkpoint reading" else kind,
            "output": output,
            "claim": check["detail"].partition(". ")[0] if is_witness_proof else None,
            "needs": _infer_needs(check, manifest),
        }
        upgraded.append(check | fields)
    return upgraded


def _targets_in(manifest: Json) -> list[str]:
    """Lists the export targets, such as "gguf", that a parsed release.json has.

    They are found by the recipe's keys and the release's folders. A release with no target and no
    model can only be a Core ML bundle, and gives ["coreml"].
    """
    folders = {name.partition("/")[0] for name in manifest.get("files", ()) if "/" in name}
    found = [name for name in _TARGETS if manifest["recipe"].get(name) or name in folders]
    return found if found or manifest.get("model") else ["coreml"]


def _infer_needs(check: Json, manifest: Json) -> Json | None:
    """Infers the `needs` of a check in an old release.json: what the machine lacked to run it.

    An example is `{"runtime": "Core ML"}`. An empty dict means that the check of an export was
    skipped, and that nothing records why. None means that the check does not hold the release back.
    """
    if check["status"] == "passed" or check.get("needs") is not None:
        return check.get("needs")
    if _RUNTIME_CHECKS.get(check["name"]) in manifest.get("files", ()):
        return {}
    passed = {each["name"] for each in manifest["checks"] if each["status"] == "passed"}
    if check["name"] == "coreml-values" and "coreml-apple-runtime" not in passed:
        return {"runtime": "Core ML"}
    return None
