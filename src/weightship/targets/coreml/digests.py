"""A digest of everything that an output depends on: ops, their wiring, and the weights' bytes."""

from blake3 import blake3

from weightship.targets.coreml import graph
from weightship.targets.coreml.package import Package
from weightship.targets.coreml.schema import Message
from weightship.targets.coreml.values import find_blob
from weightship.tensors.digests import range_digest


def subgraph_digests(package: Package) -> dict[tuple[str, str, str], bytes]:
    """By function, specialization, and the name of an output or of a state that is written."""
    known_blobs: dict[tuple[str, int], bytes] = {}  # Functions share their weights.

    def blob_digest(value: Message) -> bytes:
        key = value.blobFileValue.fileName, value.blobFileValue.offset
        if key not in known_blobs:
            blob = find_blob(value, package.weight_files)
            known_blobs[key] = range_digest(blob.file, blob.start, blob.size)
        return known_blobs[key]

    found: dict[tuple[str, str, str], bytes] = {}
    for name, opset, block in graph.blocks(package.spec):
        inputs = (*package.spec.mlProgram.functions[name].inputs, *block.inputs)
        digests = {variable.name: _own_digest(variable) for variable in inputs}
        states: set[str] = set()
        for operation in block.operations:
            parts = [_own_digest(operation)]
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


def _own_digest(message: Message) -> bytes:
    return blake3(message.SerializeToString(deterministic=True)).digest()
