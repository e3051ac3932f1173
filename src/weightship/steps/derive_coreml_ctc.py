"""derive-CoreML-CTC: a CTC-only Core ML bundle, from a hybrid one or from the saved model."""

from weightship.recipe.model import Recipe
from weightship.release.staged import Staged

BESIDE_A_MODEL = "coreml"


def plan_coreml_ctc(recipe: Recipe, architecture: str | None) -> tuple[str, ...]:
    """Refuses bad input before anything is written, and says what the step will do."""
    assert recipe.coreml is not None
    if recipe.coreml.convert:
        from weightship.coreml.conversion.convert import plan_conversion

        return plan_conversion(recipe.coreml, architecture)
    from weightship.coreml.hybrid import plan_derivation

    return plan_derivation(recipe.coreml).changes


def derive_coreml_ctc(recipe: Recipe, staged: Staged) -> Staged:
    """Writes the bundle into staging, and checks what it wrote."""
    assert recipe.coreml is not None
    prefix = f"{BESIDE_A_MODEL}/" if recipe.checkpoint else ""
    if recipe.coreml.convert:
        from weightship.coreml.conversion.convert import convert_saved_model

        bundle = convert_saved_model(recipe.coreml, staged.folder, staged.folder / prefix)
    else:
        from weightship.coreml.derivation import derive
        from weightship.coreml.hybrid import plan_derivation

        bundle = derive(plan_derivation(recipe.coreml), staged.folder / prefix)
    return staged.adding(
        files={prefix + name: record for name, record in bundle.files.items()},
        inputs=bundle.inputs,
        changes=bundle.changes,
        checks=bundle.checks,
        identity=[bundle.identity],
    )
