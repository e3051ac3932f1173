"""Each parser under test: its samples, how they are damaged, and how a user reaches it."""

import functools
import gzip
import hashlib
import json
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random

import tiny
import yaml

import weightship
from stress import mutation, samples
from stress.samples import Sample
from tests.checkpoints.formats import hct_files
from weightship.checkpoints.formats import read_weights
from weightship.checkpoints.formats.weights import Hints
from weightship.datasets.opening import open_dataset
from weightship.datasets.statistics import measure
from weightship.model_tasks.reading import read_dataset
from weightship.recipe.loading import load_recipe
from weightship.release.verify import verify_release
from weightship.storage.locate import locate
from weightship.storage.release_files import CHECKSUMS, MANIFEST
from weightship.targets.coreml.graph import Model
from weightship.targets.coreml.package import read_package

YAML_TOKENS = (
    *("&a ", "*a", "<<: ", "? ", "- ", ": ", "!!binary ", "!!python/object:absent.Class ", "---\n"),
    *("|\n", "\t", "'", '"\\ud800"', '"\\UFFFFFFFF"', "%YAML 9.9\n", "[" * 5000, "&a [*a]"),
    "[&a0 [x, x], " + ", ".join(f"&a{n + 1} [*a{n}, *a{n}]" for n in range(40)) + "]",
)


@dataclass(frozen=True)
class Parser:
    build: Callable[[Path], list[Sample]]
    damage: Callable[[Sample, Random], Sample]
    read: Callable[[Path], object]


def damage_a_file(sample: Sample, chance: Random, endings: tuple[str, ...] = ("",)) -> Sample:
    name = chance.choice([name for name in sample if name.endswith(endings)])
    if chance.random() < 0.02:
        return {other: content for other, content in sample.items() if other != name}
    return sample | {name: _mutator(name)(sample[name], chance)}


def _mutator(name: str) -> Callable[[bytes, Random], bytes]:
    by_ending = {
        ".json": mutation.mutate_json,
        ".jsonl": _mutate_lines,
        ".gz": _mutate_gzip,
        ".yaml": _mutate_yaml,
        ".safetensors": mutation.mutate_safetensors,
        ".pt": mutation.mutate_torch_file,
        "pytorch_model.bin": mutation.mutate_torch_file,
        ".metadata": mutation.mutate_pickles,
        ".hct": _mutate_hct,
        ".mlmodel": _mutate_graph,
    }
    return next((f for end, f in by_ending.items() if name.endswith(end)), mutation.mutate_bytes)


def _mutate_lines(content: bytes, chance: Random) -> bytes:
    lines = content.split(b"\n")
    at = chance.randrange(len(lines))
    lines[at] = mutation.mutate_json(lines[at], chance)
    return b"\n".join(lines)


def _mutate_gzip(content: bytes, chance: Random) -> bytes:
    if chance.random() < 0.5:
        return mutation.mutate_bytes(content, chance)
    return gzip.compress(_mutate_lines(gzip.decompress(content), chance), mtime=0)


def _mutate_yaml(content: bytes, chance: Random) -> bytes:
    match chance.randrange(6):
        case 0:
            return mutation.mutate_text(content, chance)
        case 1:
            at = chance.choice([at + 1 for at, byte in enumerate(content) if byte in b" \n"])
            return content[:at] + chance.choice(YAML_TOKENS).encode() + content[at:]
    return yaml.safe_dump(mutation.mutate_value(yaml.safe_load(content), chance)).encode()


def _mutate_graph(content: bytes, chance: Random) -> bytes:
    if chance.random() < 0.15:
        return mutation.mutate_bytes(content, chance)
    graph = Model.FromString(content)
    mutation.mutate_message(graph, chance)
    return graph.SerializeToString(deterministic=True)


def _mutate_hct(content: bytes, chance: Random) -> bytes:
    """Hashes are taken after the damage, or they would stop it from reaching the decoders."""
    if chance.random() < 0.4:
        bodies, encoding = chance.choice(_fragments())
        bodies, at = list(bodies), chance.randrange(len(bodies))
        bodies[at] = mutation.mutate_bytes(bodies[at], chance)
        if chance.random() < 0.3:
            return hct_files.bundle(bodies)
        return hct_files.htns(bodies, (7, 13), encoding, zstd=chance.random() < 0.5)
    hashed = {b"HCTN\2": 56, b"HTNS\1": 88}.get(content[:5])
    content = mutation.mutate_bytes(content, chance)
    if hashed is None:
        return content
    header = content[:hashed]
    return header + struct.pack("<Q", hct_files.digest(header)) + content[hashed + 8 :]


def _damage_release(sample: Sample, chance: Random) -> Sample:
    """Mostly with the records made to fit, so that the checks behind the digests see it."""
    damaged = damage_a_file(sample, chance, chance.choice(((MANIFEST,), ("",))))
    if chance.random() < 0.2 or damaged.get(CHECKSUMS) != sample[CHECKSUMS]:
        return damaged
    # A changed digest changes release.json in turn, which therefore comes last.
    for name in sorted(damaged.keys() - {CHECKSUMS}, key=lambda name: name == MANIFEST):
        old, new = (hashlib.sha256(s[name]).hexdigest().encode() for s in (sample, damaged))
        for record in damaged.keys() & {MANIFEST, CHECKSUMS}:
            damaged[record] = damaged[record].replace(old, new)
    return damaged


def _read_tensors(folder: Path) -> None:
    for tensor in read_weights(locate(str(folder)), Hints()).tensors.values():
        if (found := sum(len(tile) for tile in tensor.tiles())) != tensor.numel:
            raise AssertionError(f"read {found} values of a tensor of the shape {tensor.shape}")


def _dry_run(folder: Path) -> None:
    recipe = {
        "checkpoint": next(folder.glob("checkpoint/*.pt"), folder / "checkpoint"),
        "base": folder / "base",
        "vocab": samples.VOCAB,
        "output": folder / "release",
    }
    weightship.run(recipe, dry_run=True)


def _measure_dataset(folder: Path) -> None:
    file = open_dataset(str(next(folder.iterdir(), folder / "absent.json")))
    json.dumps(measure(file, read_dataset(file, {}), _tokenizer(), added_tokens=["<laugh>"]))


_fragments = functools.cache(samples.hct_fragments)
_tokenizer = functools.cache(tiny.tokenizer)

PARSERS = {
    "safetensors": Parser(samples.safetensors_files, damage_a_file, _read_tensors),
    "torch": Parser(samples.torch_files, damage_a_file, _read_tensors),
    "distributed": Parser(samples.distributed_checkpoints, damage_a_file, _read_tensors),
    "zero": Parser(samples.zero_checkpoints, damage_a_file, _read_tensors),
    "hct": Parser(samples.hct_folders, damage_a_file, _read_tensors),
    "coreml": Parser(samples.coreml_packages, damage_a_file, read_package),
    "release": Parser(samples.releases, _damage_release, lambda path: verify_release(str(path))),
    "recipe": Parser(samples.recipes, damage_a_file, lambda at: load_recipe(at / "recipe.yaml")),
    "dataset": Parser(samples.datasets, damage_a_file, _measure_dataset),
    "model-folder": Parser(
        samples.model_folders, functools.partial(damage_a_file, endings=(".json",)), _dry_run
    ),
}
