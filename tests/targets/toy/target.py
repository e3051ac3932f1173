"""A toy output: the model's tensors in one file that torch loads, scaled by a setting."""

from dataclasses import dataclass

from weightship.changes import action
from weightship.checks.logits import Match, check_logits, not_run_if_too_large
from weightship.model.libraries import torch_lock
from weightship.processes.isolated import run_isolated
from weightship.recipe.fields import Settings
from weightship.release.writing import write_file
from weightship.storage.locate import files_at
from weightship.targets.model_folder import finish_folder, require_merged
from weightship.targets.target import Target

_ABOUT = action("Pickled", "pickle", "the model in `toy/`.")
_MATCH = Match("toy in transformers", "In transformers, toy/ does not answer like the saved model")


@dataclass(frozen=True)
class ToyTarget(Target):
    settings: Settings
    name, title, libraries = "toy", "export-toy", ("safetensors",)

    def inputs(self):
        return files_at(self.settings.note)

    def describe(self, plan):
        require_merged(plan, "toy")
        return (_ABOUT,)

    def write(self, model, folder):
        import torch

        folder.mkdir()
        write_file(folder / "note.txt", self.inputs()[0])
        with torch_lock():
            tensors = {name: t.load() * self.settings.scale for name, t in model.tensors.items()}
            torch.save(tensors, folder / "pytorch_model.bin")
        commands = self.serve_commands(".", model.name, ())
        return finish_folder(model, folder, _ABOUT, library="transformers", commands=commands)

    def check(self, folder, reference):
        if skipped := not_run_if_too_large(reference.model, _MATCH.name):
            return skipped
        ids, _ = reference.probe_ids()
        found = run_isolated(logits_of, folder, ids)
        return (check_logits(_MATCH, reference.logits_at(ids), found),)

    def serve_commands(self, folder, name, files):
        return [["toy-server", folder, "--name", name]]


def logits_of(folder, ids):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model(torch.tensor([ids])).logits[0].numpy(force=True)
