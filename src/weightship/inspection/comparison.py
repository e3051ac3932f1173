"""diff: how two checkpoints differ."""

from collections.abc import Collection
from typing import Any

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.formats import hct
from weightship.checkpoints.keys import natural_order
from weightship.inspection.companions import file_changes, settings_changes, vocabulary_changes
from weightship.inspection.opening import faults_of
from weightship.inspection.records import recorded_digests
from weightship.progress import Progress
from weightship.tensors.compare import same_bytes, same_values
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import Tensor

COLUMNS = {
    "name": "string",
    "status": "string",
    **dict.fromkeys(("shape_a", "shape_b"), "list<int64>"),
    **dict.fromkeys(("dtype_a", "dtype_b"), "string"),
}
VALUE_COLUMNS = {
    **dict.fromkeys(("max_error", "relative_error", "cosine"), "float64"),
    "non_finite": "int64",
}
MATCH, ONLY_IN_A, ONLY_IN_B = "match", "only in a", "only in b"
SHAPE_DIFFERS, DTYPE_DIFFERS, VALUES_DIFFER = "shape differs", "dtype differs", "values differ"
BY_ELEMENTS, BY_DIGESTS = "elements", "digests"


def compare_checkpoints(
    a: Checkpoint, b: Checkpoint, *, values: bool, tolerance: float | None
) -> dict[str, Any]:
    """With a tolerance, values are the judge: another dtype is shown, but is no difference.

    Without `values`, elements are read only as far as it takes to know whether the two differ.
    """
    in_a, in_b = a.weights.tensors, b.weights.tensors
    names = sorted({*in_a, *in_b}, key=natural_order)
    rows = [_row(name, in_a.get(name), in_b.get(name)) for name in names]
    found = {
        "common": [name for name in names if name in in_a and name in in_b],
        "only_in_a": _named(rows, ONLY_IN_A),
        "only_in_b": _named(rows, ONLY_IN_B),
        "mismatched": _named(rows, SHAPE_DIFFERS, DTYPE_DIFFERS),
    }
    faults = [f"{side.label}: {fault}" for side in (a, b) for fault in faults_of(side)]
    settings, vocabulary = settings_changes(a, b), vocabulary_changes(a, b)
    files = file_changes(a, b)
    dtypes_count = tolerance is None
    differences = {
        "names": found["only_in_a"] or found["only_in_b"],
        "shapes": _named(rows, SHAPE_DIFFERS),
        "dtypes": dtypes_count and _named(rows, DTYPE_DIFFERS),
        "values": None,
        "config": any(dtypes_count or c["key"].split(".")[-1] != "dtype" for c in settings),
        "vocabulary": vocabulary and any(vocabulary[k] for k in ("added", "removed", "moved")),
        "files": files["files_compared"]
        and any(files[f"files_{kind}"] for kind in ("changed", "only_in_a", "only_in_b")),
        "index": faults,
    }
    compared_by: str | None = BY_ELEMENTS
    if values:
        rows = _with_values(rows, a, b)
        unequal = {
            row["name"]
            for row in rows
            if row.get("non_finite") or row.get("max_error", 0) > (tolerance or 0)
        }
    else:
        compared_by, unequal = _unequal(a, b, _named(rows, MATCH), any(differences.values()))
    for file in (*a.weights.files, *b.weights.files):
        file.check_unchanged()
    for row in rows:
        if row["name"] in unequal and row["status"] == MATCH:
            row["status"] = VALUES_DIFFER
    differences["values"] = beyond = [row["name"] for row in rows if row["name"] in unequal]
    return {
        "a": a.label,
        "b": b.label,
        "differences": [kind for kind, differs in differences.items() if differs],
        **found,
        "tolerance": tolerance,
        "values_compared_by": compared_by,
        "beyond_tolerance": beyond if compared_by else None,
        "hybrid": _hybrid(a, b, rows, faults),
        "config": settings,
        "vocabulary": vocabulary,
        **files,
        "faults": faults,
        "tensors": rows,
    }


def _row(name: str, a: Tensor | None, b: Tensor | None) -> dict[str, Any]:
    if a is None or b is None:
        status = ONLY_IN_B if a is None else ONLY_IN_A
    elif a.shape != b.shape:
        status = SHAPE_DIFFERS
    elif a.dtype == b.dtype or (
        {a.dtype, b.dtype} <= {*PLAIN_FLOATS} and any(map(hct.has_lost_dtype, (a, b)))
    ):
        status = MATCH
    else:
        status = DTYPE_DIFFERS
    return {
        "name": name,
        "status": status,
        "shape_a": a and list(a.shape),
        "shape_b": b and list(b.shape),
        "dtype_a": a and a.dtype,
        "dtype_b": b and b.dtype,
    }


def _named(rows: list[dict[str, Any]], *statuses: str) -> list[str]:
    return [row["name"] for row in rows if row["status"] in statuses]


def _unequal(
    a: Checkpoint, b: Checkpoint, names: list[str], differ_anyway: bool
) -> tuple[str | None, set[str]]:
    """How values were compared, if they were, and the tensors in which they differ.

    Digests say where to look first. A file may have been edited since they were recorded, so
    whatever decides the verdict is read.
    """
    of_a = recorded_digests(a)
    of_b = None if of_a is None else recorded_digests(b)
    if of_a is None or of_b is None:
        return (None, set()) if differ_anyway else (BY_ELEMENTS, _unequal_tensors(a, b, names))
    alike = dict.fromkeys(name for name in names if name in of_a and of_a[name] == of_b.get(name))
    unequal = _unequal_tensors(a, b, [name for name in names if name not in alike])
    if alike and (unequal or differ_anyway):
        return BY_DIGESTS, unequal
    return BY_ELEMENTS, unequal | _unequal_tensors(a, b, alike)


def _unequal_tensors(a: Checkpoint, b: Checkpoint, names: Collection[str]) -> set[str]:
    """Returns those of `names` whose tensors differ, reading each up to its first difference."""
    if not names:
        return set()
    progress = Progress("Comparing", sum(a.weights.tensors[name].nbytes for name in names))
    unequal = set()
    for name in names:
        x, y = a.weights.tensors[name], b.weights.tensors[name]
        # Two dtypes meet here only where HCT has not recorded one of them.
        if not (same_bytes(x, y) if x.dtype == y.dtype else same_values(x, y, equal_nan=True)):
            unequal.add(name)
        progress(x.nbytes)
    return unequal


def _with_values(rows: list[dict[str, Any]], a: Checkpoint, b: Checkpoint) -> list[dict[str, Any]]:
    """Worst first. An embedding that grew is compared in the rows that both sides have."""
    from weightship.inspection.values import compare

    progress = Progress("Comparing", sum(t.nbytes for t in a.weights.tensors.values()))
    compared, others = [], []
    for row in rows:
        x, y = a.weights.tensors.get(row["name"]), b.weights.tensors.get(row["name"])
        if x and y and len(x.shape) == len(y.shape) and x.shape[1:] == y.shape[1:]:
            compared.append(row | compare(x, y))
            progress(x.nbytes)
        else:
            others.append(row)
    return sorted(compared, key=lambda row: (-row["non_finite"], -row["max_error"])) + others


def _hybrid(
    a: Checkpoint, b: Checkpoint, rows: list[dict[str, Any]], faults: list[str]
) -> dict[str, Any] | None:
    """What `fill_missing_from_base` would make of an HCT folder, with the other as its base."""
    if (a.weights.format == hct.FORMAT) == (b.weights.format == hct.FORMAT):
        return None
    surplus, missing = (ONLY_IN_A, ONLY_IN_B)[:: 1 if a.weights.format == hct.FORMAT else -1]
    obstacles = [
        *(f"{name} is no tensor of the base" for name in _named(rows, surplus)),
        *(f"{name} has another shape in the base" for name in _named(rows, SHAPE_DIFFERS)),
        *faults,
    ]
    return {
        "complete": not obstacles,
        "from_hct": len(_named(rows, MATCH, DTYPE_DIFFERS, VALUES_DIFFER)),
        "from_base": len(_named(rows, missing)),
        "obstacles": obstacles,
    }
