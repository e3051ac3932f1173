"""Refuses a model that the installed llama.cpp cannot convert or run, before anything is written.

The converter's source is read, not imported: it brings a `gguf` package of its own, and so can only
be loaded in a worker process.
"""

import ast
import re
import tempfile
from pathlib import Path

from weightship.errors import InputError
from weightship.model.plan import Plan
from weightship.model.vocabulary.tokenizer import has_tokenizer
from weightship.processes.supervised import start_program
from weightship.targets.gguf.installation import OWN_LLAMA_CPP, LlamaCpp

_UPGRADE_HINT = f"Remove gguf from the recipe, or set {OWN_LLAMA_CPP} to a newer llama.cpp."


def require_supported(plan: Plan, converter: Path, llama_cpp: LlamaCpp) -> None:
    """Raises InputError unless the planned model can become a GGUF file that llama.cpp runs.

    It must have a tokenizer, and both the converter (in the folder `converter`) and llama.cpp's
    programs must know its architecture.
    """
    model = plan.release.model
    if not has_tokenizer(model):
        raise InputError(f"gguf needs a tokenizer, and {model.label} has none.\nSet base.")
    config = model.json()
    names = [plan.architecture, *((config.get("text_config") or {}).get("architectures") or ())]
    modules = _converter_modules(converter)
    known = next((name for name in names if name in modules), None)
    if known is None:
        raise InputError(
            f"llama.cpp's converter does not know {plan.architecture}.\n{_UPGRADE_HINT}"
        )
    name = _name_in_gguf(converter, modules[known], known)
    if name and not _can_load_architecture(llama_cpp, name):
        raise InputError(
            f"The llama.cpp in {llama_cpp.programs} cannot run {plan.architecture}.\n"
            f"{_UPGRADE_HINT}"
        )


def _converter_modules(converter: Path) -> dict[str, str]:
    """Maps each text model class that llama.cpp's converter knows to the module that handles it.

    The table is read from the source code in the folder `converter`, which is not imported. Raises
    InputError if it is not there.
    """
    for statement in ast.parse((converter / "conversion/__init__.py").read_bytes()).body:
        match statement:
            case ast.AnnAssign(target=ast.Name("TEXT_MODEL_MAP"), value=ast.Dict() as mapping):
                return ast.literal_eval(mapping)
    raise InputError(f"The converter in {converter} lists no models.\nUnset {OWN_LLAMA_CPP}.")


def _name_in_gguf(converter: Path, module: str, architecture: str) -> str | None:
    """Returns GGUF's name for the transformers class `architecture`: "llama" for LlamaForCausalLM.

    It searches the source of `module`, in the folder of llama.cpp's `converter`. The name comes
    from the first plain `model_arch = ...` line after the class is registered. Returns None if no
    name is found.
    """
    source = (converter / f"conversion/{module}.py").read_text("utf-8")
    registered = rf'register\([^)]*"{re.escape(architecture)}"'
    found = re.search(rf"{registered}.*?\n    model_arch = gguf\.(MODEL_ARCH\.\w+)", source, re.S)
    constants = (converter / "gguf-py/gguf/constants.py").read_text("utf-8")
    name = found and re.search(rf'{re.escape(found[1])}: +"([^"]+)"', constants)
    return name[1] if name else None


def _can_load_architecture(llama_cpp: LlamaCpp, name: str) -> bool:
    """Tells whether llama.cpp knows the architecture that GGUF calls `name`, such as "llama".

    It runs llama-quantize on a temporary GGUF file that holds nothing but that name, and returns
    True unless that reports an unknown or unsupported architecture.
    """
    import gguf

    with tempfile.TemporaryDirectory(prefix="weightship-") as folder:
        writer = gguf.GGUFWriter(Path(folder, "empty.gguf"), name)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        command = (str(llama_cpp.quantize), "--dry-run", f"{folder}/empty.gguf", "Q8_0")
        with start_program(command) as child:
            child.wait()
            return not re.search(r"(unknown|unsupported) model architecture", child.output())
