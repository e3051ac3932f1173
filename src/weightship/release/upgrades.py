"""Fills in, as a release's record is read, what version 0.2.0 and earlier did not store.

The names and sentences here are those that the earlier versions wrote. They never change with
today's wording.
"""

from weightship.release.manifest import Check, CheckKind, Manifest, Need

_TARGETS = ("coreml", "gguf", "mlx", "onnx", "fp8", "int8")
# Each task added its checks in a row. This is how the name of a row's first check started.
_ROW_STARTS: dict[str, CheckKind] = {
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


def with_check_kinds(manifest: Manifest) -> Manifest:
    """Gives an earlier version's checks their kind, output, claim and needs."""
    if any(check.kind for check in manifest.checks):
        return manifest
    targets = _targets_in(manifest)
    starts: dict[str, tuple[CheckKind, str | None]] = {
        **{start: (kind, None) for start, kind in _ROW_STARTS.items()},
        **{target: ("export", target) for target in targets},
    }
    row = starts[targets[0] if targets else "behaviour"]
    upgraded = []
    for check in manifest.checks:
        row = next((own for start, own in starts.items() if check.name.startswith(start)), row)
        kind, output = row
        is_witness_proof = (check.name, check.status) == ("witness", "passed")
        fields = {
            "kind": "reference load" if check.name == "checkpoint reading" else kind,
            "output": output,
            "claim": check.detail.partition(". ")[0] if is_witness_proof else None,
            "needs": check.needs or _needs(check, manifest),
        }
        upgraded.append(check.model_copy(update=fields))
    return manifest.model_copy(update={"checks": tuple(upgraded)})


def _targets_in(manifest: Manifest) -> list[str]:
    """Lists the targets that a release holds. Only a Core ML bundle can stand without a model."""
    folders = {name.partition("/")[0] for name in manifest.files if "/" in name}
    found = [name for name in _TARGETS if manifest.recipe.get(name) or name in folders]
    return found if found or manifest.model else ["coreml"]


def _needs(check: Check, manifest: Manifest) -> Need | None:
    """Returns what the machine lacked, as far as is known, if the check left an export unrun."""
    if check.status == "passed":
        return None
    if _RUNTIME_CHECKS.get(check.name) in manifest.files:
        return Need()
    passed = {each.name for each in manifest.checks if each.status == "passed"}
    if check.name == "coreml-values" and "coreml-apple-runtime" not in passed:
        return Need(runtime="Core ML")
    return None
