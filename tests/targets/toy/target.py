"""A toy output: the model's tensors in one file that torch loads, scaled by a setting."""

import io
from dataclasses import dataclass

from weightship.changes import action
from weightship.errors import CheckFailed
from weightship.recipe.fields import Settings
from weightship.release.manifest import passed
from weightship.release.writing import write_file
from weightship.storage.files import MemoryFile
from weightship.storage.locate import files_at
from weightship.storage.text import digest_of
from weightship.targets.target import Written


@dataclass(frozen=True)
class ToyTarget:
    settings: Settings
    name, title, libraries = "toy", "export-toy", ("safetensors",)

    def inputs(self):
        return files_at(self.settings.note)

    def required_checks(self):
        return ()

    def describe(self, plan):
        return (action("Pickled", "pickle", f"the {plan.architecture}."),)

    def write(self, model, folder):
        import torch

        state = io.BytesIO()
        torch.save({n: t.load() * self.settings.scale for n, t in model.tensors.items()}, state)
        contents = {
            "pytorch_model.bin": MemoryFile("weights", state.getvalue()),
            "config.json": files_at(str(model.folder / "config.json"))[0],
            "note.txt": self.inputs()[0],
        }
        files = {name: write_file(folder / name, file) for name, file in contents.items()}
        return Written(files, digest_of([self.settings.scale, files["note.txt"].sha256]))

    def check(self, folder, reference):
        import torch
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        ids = [[5, 6, 7, 8]]
        expected = torch.tensor(reference.logits(ids, range(4)))
        if not torch.allclose(model(torch.tensor(ids)).logits, expected, atol=1e-4):
            raise CheckFailed(f"The toy does not answer like {reference.label}.")
        return (passed("toy", f"It answers like {reference.label}."),)
