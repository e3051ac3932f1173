"""Writes a planned derivation, and checks that the encoder on disk answers as its source does."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from blake3 import blake3

from weightship.errors import CheckFailed, listed
from weightship.processes.isolated import run_isolated
from weightship.release.manifest import Check, FileRecord, InputRecord, not_run, passed
from weightship.resources import usable_cores
from weightship.storage.text import digest_of, json_file
from weightship.targets.coreml import graph
from weightship.targets.coreml.bundle import VALUES_CHECK, under_folder, write_files
from weightship.targets.coreml.derivation_plan import DERIVATION, DerivationPlan
from weightship.targets.coreml.evaluator import CannotEvaluate, Tensors, evaluate, probe_inputs
from weightship.targets.coreml.graph import Message, find_blob
from weightship.targets.coreml.package import Package, read_package
from weightship.targets.coreml.toolkit import OTHER_FRAMEWORKS
from weightship.targets.target import Written
from weightship.tensors.digests import range_digest

# Each thread holds one weight and three sets of activations.
_MAX_THREADS = 4
_UNNEEDED_LIBRARIES = (*OTHER_FRAMEWORKS, "torch", "transformers", "scipy")

_log = logging.getLogger(__name__)


def derive(plan: DerivationPlan, folder: Path) -> Written:
    """Writes into `folder` a copy of an existing Core ML model without the outputs `plan.dropped`.

    That leaves a CTC-only encoder, with the other files that `plan` lists, and a derivation.json
    that records what was removed. The encoder is read back, and its weights, ops and outputs are
    compared with the original's. Returns the files' hashes and the checks, or raises CheckFailed.
    """
    source = plan.source
    _log.info("Writing %s without %s", plan.encoder_name, ", ".join(plan.dropped))
    encoder = under_folder(plan.encoder_name, source.files_with(plan.pruned.spec))
    files = write_files(folder, {**encoder, **plan.auxiliary_files})
    weights = {
        path: files[f"{plan.encoder_name}/{path}"]
        for path, file in source.files.items()
        if file in source.weight_files.values() or path.endswith("/weight.bin")
    }

    derived = read_package(folder / plan.encoder_name)
    _log.info("Evaluating the encoder beside its source")
    checks = (
        *plan.checks,
        check_weights(weights, derived),
        check_structure(source, derived, plan.dropped),
        run_isolated(check_values, source, derived, without=_UNNEEDED_LIBRARIES),
    )
    for file in source.files.values():
        file.check_unchanged()

    main = min(weights, key=lambda path: not path.endswith("/weight.bin"), default=None)
    derivation = {
        "removed_output": plan.dropped[0] if len(plan.dropped) == 1 else plan.dropped,
        "functions": sorted(derived.spec.mlProgram.functions),
        "encoder_weight_sha256": weights[main].sha256 if main else None,
        "weight_bytes_unchanged": True,
    }
    digests = {path: record.sha256 for path, record in files.items()}
    files |= write_files(folder, {DERIVATION: json_file(DERIVATION, derivation)})
    graph_digest = source.files[source.graph_path].sha256()
    inputs = [InputRecord(role="coreml graph", location=source.label, digest=graph_digest)]
    inputs += [
        InputRecord(role="coreml weights", location=source.files[path].label, digest=record.sha256)
        for path, record in weights.items()
    ]
    identity = digest_of([graph_digest, plan.dropped, digests])
    return Written(files, identity, tuple(inputs), plan.changes, checks)


def check_weights(read: dict[str, FileRecord], derived: Package) -> Check:
    """Checks that the weight files of the Core ML copy `derived` have the original's SHA-256.

    `read` holds the hashes of the original's weight files, taken as they were copied, by path in
    the package. Raises CheckFailed if one differs.
    """
    for path, record in read.items():
        if derived.files[path].sha256() != record.sha256:
            raise CheckFailed(f"{derived.files[path].label} differs from the source's weights.")
    size = sum(record.size for record in read.values())
    return passed("coreml-weights", f"All {size:,} bytes of weights are the source's.")


def check_structure(source: Package, derived: Package, dropped: tuple[str, ...]) -> Check:
    """Checks that `derived` is the Core ML graph `source` with only the outputs `dropped` removed.

    Each remaining output, and each state that is written, must depend on the same ops and weights
    as in `source`. Raises CheckFailed if one has changed, is missing or is new.
    """
    before = {key: d for key, d in _subgraph_digests(source).items() if key[2] not in dropped}
    after = _subgraph_digests(derived)
    if changed := sorted(key for key in before | after if before.get(key) != after.get(key)):
        outputs = (f"{output} of {function} ({opset})" for function, opset, output in changed)
        raise CheckFailed(f"The derived encoder is not built as its source is:{listed(outputs)}")
    names = ", ".join(sorted({output for _, _, output in after}))
    return passed("coreml-structure", f"The ops and weights behind {names} are unchanged.")


def check_values(source: Package, derived: Package) -> Check:
    """Checks that the pruned Core ML package `derived` computes exactly what `source` does.

    Each function of both is run with NumPy on seeded test inputs, and the outputs that `derived`
    keeps must be finite and equal, or CheckFailed is raised. The check is "not run" if NumPy cannot
    evaluate a function.
    """
    functions = sorted(derived.spec.mlProgram.functions)

    def outputs(package: Package, function: str) -> dict[str, Tensors]:
        """Runs `function` of `package`, and returns its remaining outputs by test input."""
        probes = probe_inputs(source.spec, function)
        kept = graph.main_block(derived.spec.mlProgram.functions[function]).outputs
        return dict(zip(probes, evaluate(package, function, [*probes.values()], kept), strict=True))

    obstacles = []
    with ThreadPoolExecutor(min(_MAX_THREADS, usable_cores())) as pool:
        runs = {f: [pool.submit(outputs, p, f) for p in (source, derived)] for f in functions}
        for function, (before, after) in runs.items():
            try:
                _require_same_outputs(source.label, function, before.result(), after.result())
            except CannotEvaluate as error:
                obstacles.append(f"In {function}, {error}.")
    if obstacles:
        return not_run(VALUES_CHECK, " ".join(obstacles))
    return passed(
        VALUES_CHECK,
        f"At full, padded and shortest length, the outputs of {', '.join(functions)} are finite "
        "and equal the source's exactly.",
    )


def _require_same_outputs(
    label: str, function: str, before: dict[str, Tensors], after: dict[str, Tensors]
) -> None:
    """Raises CheckFailed unless a Core ML function's outputs are finite, and unchanged by pruning.

    `before` holds the original package's outputs and `after` the pruned one's, by test input
    ("full", "padded" or "shortest") and then by name. `label` names the original in the message.
    """
    for length, outputs in after.items():
        for name, values in outputs.items():
            where = f"{name} of {function}, at {length} length"
            if not np.isfinite(before[length][name]).all():
                raise CheckFailed(
                    f"{label} gives NaN or infinity in {where}.\nIn float16, a mask that fills "
                    "with the lowest float32 does this. Export it with a mask of -1e4."
                )
            if not np.array_equal(before[length][name], values):
                raise CheckFailed(f"The derived encoder differs from its source in {where}.")


def _subgraph_digests(package: Package) -> dict[tuple[str, str, str], bytes]:
    """Returns a digest for each output of a Core ML package, of the ops and weights behind it.

    It covers the ops, their wiring and the weights' bytes. The key is (function, opset, name),
    where the name is that of an output or of a state that is written.
    """
    known_blobs: dict[tuple[str, int], bytes] = {}  # Functions share their weights.

    def blob_digest(value: Message) -> bytes:
        """Returns the cached digest of a Core ML constant's bytes in its weight file."""
        key = value.blobFileValue.fileName, value.blobFileValue.offset
        if key not in known_blobs:
            blob = find_blob(value, package.weight_files)
            known_blobs[key] = range_digest(blob.file, blob.start, blob.size)
        return known_blobs[key]

    found: dict[tuple[str, str, str], bytes] = {}
    for name, opset, block in graph.blocks(package.spec):
        inputs = (*package.spec.mlProgram.functions[name].inputs, *block.inputs)
        digests = {variable.name: _message_digest(variable) for variable in inputs}
        states: set[str] = set()
        for operation in block.operations:
            parts = [_message_digest(operation)]
            parts += [digests[read] for read in sorted(graph.names_read(operation))]
            for inner in graph.nested_operations([operation]):
                parts += [
                    blob_digest(v) for v in graph.constants(inner) if v.HasField("blobFileValue")
                ]
            written = graph.states_written(operation)
            states |= written
            results = [*written, *(result.name for result in operation.outputs)]
            digests |= dict.fromkeys(results, blake3(b"".join(parts)).digest())
        found |= {(name, opset, result): digests[result] for result in (*block.outputs, *states)}
    return found


def _message_digest(message: Message) -> bytes:
    """Returns the BLAKE3 digest of a serialised protobuf message, such as one Core ML op.

    Weights and other ops that the message only refers to are not covered.
    """
    return blake3(message.SerializeToString(deterministic=True)).digest()
