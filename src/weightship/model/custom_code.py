"""Checks the Python files that a model's configs name in their `auto_map`. No code is imported.

A family often starts with code of its own, and joins transformers later. Its configs keep the
`auto_map`, and so does each fine-tune that transformers' class saves, though without the files.
"""

from weightship.changes import Change, action
from weightship.checkpoints.files.known_names import CONFIG
from weightship.errors import InputError, listed
from weightship.model.files import TOKENIZER_CONFIG
from weightship.model.model import Model, as_list

_AUTO_MAP = "auto_map"
_CONFIGS = (CONFIG, TOKENIZER_CONFIG, "preprocessor_config.json", "processor_config.json")


def without_absent_code(model: Model) -> tuple[Model, list[Change]]:
    """Removes each `auto_map` that names absent files for classes which transformers has itself.

    A server that is started with `--trust-remote-code` would look for those files, and fail.

    Returns:
        The model, and a change to report for each config that lost its `auto_map`.

    Raises:
        InputError: A file is absent, and transformers cannot stand in for the custom code.
    """
    missing, changes = [], []
    for name in _CONFIGS:
        classes = _local_classes(model, name)
        absent = sorted({file for file in classes.values() if file not in model.files})
        if absent and _are_in_transformers(model, list(classes)):
            model = model.patched(name, lambda config: config.pop(_AUTO_MAP))
            rest = f"the `auto_map` of {name}, whose classes are part of transformers."
            changes.append(action("Dropped", "drop", rest))
        else:
            missing += [f"{file}, named by {model.files[name].label}" for file in absent]
    if missing:
        raise InputError(
            f"The model's custom code is incomplete:{listed(missing)}\n"
            "Copy those files beside it, or set base to a folder that has them."
        )
    return model, changes


def _local_classes(model: Model, config_name: str) -> dict[str, str]:
    """Maps each class in a config's `auto_map` to the file in the model's folder that defines it.

    An entry that leads to a Hub repository is left out: `acme/chat--module.Class`, or a bare id.
    """
    auto_map = model.json(config_name).get(_AUTO_MAP)
    # The oldest tokenizer configs give just the list of their slow and their fast class.
    entries = auto_map.values() if isinstance(auto_map, dict) else [auto_map]
    references = [str(each) for entry in entries for each in as_list(entry) if each]
    parts = (each.rpartition(".") for each in references if "/" not in each and "--" not in each)
    return {name: f"{module}.py" for module, _, name in parts if module}


def _are_in_transformers(model: Model, class_names: list[str]) -> bool:
    """Tells whether transformers knows the model's type, and has a class for each of the names."""
    import transformers

    def spelling(name: str) -> str:
        """Returns a name without what changes when a class joins transformers, as MPT's did."""
        return name.removesuffix("Fast").replace("_", "").lower()

    is_known = str(model.json().get("model_type")) in transformers.CONFIG_MAPPING
    return is_known and set(map(spelling, class_names)) <= set(map(spelling, transformers.__all__))
