"""Whether a model can become a GGUF file, told without importing the converter."""

import ast
import re
import tempfile
from pathlib import Path

from weightship.errors import InputError
from weightship.model.plan import Plan
from weightship.model.vocabulary.tokenizer import has_tokenizer
from weightship.processes.supervised import start_program
from weightship.targets.gguf.installation import OWN_LLAMA_CPP, LlamaCpp

_NEWER = f"Remove gguf from the recipe, or set {OWN_LLAMA_CPP} to a newer llama.cpp."


def check_supported(plan: Plan, converter: Path, llama_cpp: LlamaCpp) -> None:
    from weightship.model.architecture import is_text_generator

    model = plan.release.model
    if plan.release.adapters:
        raise InputError("gguf needs a merged model; remove lora.merge: false.")
    if not is_text_generator(model):
        raise InputError(
            f"gguf takes a decoder that generates text, which {plan.architecture} is not.\n"
            "Remove gguf from the recipe."
        )
    if not has_tokenizer(model):
        raise InputError(f"gguf needs a tokenizer, and {model.label} has none.\nSet base.")
    config = model.json()
    names = [plan.architecture, *((config.get("text_config") or {}).get("architectures") or ())]
    modules = _modules(converter)
    known = next((name for name in names if name in modules), None)
    if known is None:
        raise InputError(f"llama.cpp's converter does not know {plan.architecture}.\n{_NEWER}")
    name = _name_in_gguf(converter, modules[known], known)
    if name and not _can_load(llama_cpp, name):
        raise InputError(
            f"The llama.cpp in {llama_cpp.programs} cannot run {plan.architecture}.\n{_NEWER}"
        )


def _modules(converter: Path) -> dict[str, str]:
    for statement in ast.parse((converter / "conversion/__init__.py").read_bytes()).body:
        match statement:
            case ast.AnnAssign(target=ast.Name("TEXT_MODEL_MAP"), value=ast.Dict() as mapping):
                return ast.literal_eval(mapping)
    raise InputError(f"The converter in {converter} lists no models.\nUnset {OWN_LLAMA_CPP}.")


def _name_in_gguf(converter: Path, module: str, architecture: str) -> str | None:
    """None where the converter's class does not state it plainly; the proof then finds out."""
    source = (converter / f"conversion/{module}.py").read_text("utf-8")
    registered = rf'register\([^)]*"{re.escape(architecture)}"'
    found = re.search(rf"{registered}.*?\n    model_arch = gguf\.(MODEL_ARCH\.\w+)", source, re.S)
    constants = (converter / "gguf-py/gguf/constants.py").read_text("utf-8")
    name = found and re.search(rf'{re.escape(found[1])}: +"([^"]+)"', constants)
    return name[1] if name else None


def _can_load(llama_cpp: LlamaCpp, name: str) -> bool:
    """Shows it a file that has nothing but the architecture's name."""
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
