"""How far back a release was proven: to the trainer's memory, to its checkpoint, or not at all."""

from collections.abc import Iterable

from weightship.release.manifest import Check, Manifest


def witness_proof(checks: Iterable[Check]) -> str | None:
    """Returns what the witness proved, as a clause, or None if no witness proved anything."""
    return next((check.claim for check in checks if check.claim), None)


def proven_link(manifest: Manifest) -> str:
    """A sentence for people. Empty for a release with no model."""
    if manifest.model is None:
        return ""
    if proof := witness_proof(manifest.checks):
        return f"Proven by its witness: {proof}."
    if "behaviour" in manifest.assurances:
        is_stock = any((c.kind, c.status) == ("reference load", "passed") for c in manifest.checks)
        reader = "transformers and PEFT read" if is_stock else "weightship reads"
        return (
            f"Proven against its checkpoint as {reader} it; no witness ties that to the model "
            "that was trained."
        )
    return "Its behaviour was not proven."
