"""Works out how two checkpoints differ, as the dictionary that `diff --json` prints."""

from collections.abc import Collection
from typing import Any

from weightship.checkpoints.checkpoint import (
    Checkpoint,
    open_with_state_key,
    without_wrapper_names,
)
from weightship.checkpoints.formats import hct
from weightship.checkpoints.formats.weights import Hints
from weightship.checkpoints.keys import natural_order
from weightship.inspection.auxiliary_files import diff_files, diff_settings, diff_vocabularies
from weightship.inspection.release_records import recorded_digests
from weightship.inspection.tensor_listing import faults_of
from weightship.progress import Progress
from weightship.tensors.compare import same_bytes, same_values
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import Tensor

# The columns that `--out` writes, with their Arrow types. `--values` adds the second set.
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
# The statuses of a tensor's row.
MATCH, ONLY_IN_A, ONLY_IN_B = "match", "only in a", "only in b"
SHAPE_DIFFERS, DTYPE_DIFFERS, VALUES_DIFFER = "shape differs", "dtype differs", "values differ"
# How values were compared: all by reading them, or some only by a release's recorded digests.
BY_ELEMENTS, BY_DIGESTS = "elements", "digests"


def open_pair(
    a: str, b: str, state_key_a: str | None, state_key_b: str | None
) -> tuple[Checkpoint, Checkpoint]:
    """Opens the checkpoints `a` and `b` for `weightship diff`, and returns them in that order.

    The prefixes that DDP, FSDP and torch.compile add are removed from the tensors' names. A folder
    in the HCT format, which has a file for each tensor but does not store its name, takes the names
    from the other checkpoint. A missing shard, or an index that disagrees with its shards, raises
    no error: the diff reports it. Each `state_key` chooses the weights in a file that holds several
    sets.
    """
    first = without_wrapper_names(open_with_state_key(a, Hints(state_key_a)))
    second = without_wrapper_names(
        open_with_state_key(b, Hints(state_key_b, lambda: first.weights.tensors))
    )
    if first.weights.format == hct.FORMAT:
        return without_wrapper_names(
            open_with_state_key(a, Hints(state_key_a, lambda: second.weights.tensors))
        ), second
    return first, second


def compare_checkpoints(
    a: Checkpoint, b: Checkpoint, *, values: bool, tolerance: float | None
) -> dict[str, Any]:
    """Compares two checkpoints' tensors, configs and other files, as `diff --json` prints it.

    The result's `differences` names each kind of difference, and is empty if there is none.

    Args:
        values: Measures how far each tensor is from its counterpart. Without this, elements are
            read only as far as it takes to know whether the two checkpoints differ.
        tolerance: The largest error of an element that counts as no difference. If it is given, a
            changed dtype is shown, but does not count as a difference.
    """
    in_a, in_b = a.weights.tensors, b.weights.tensors
    names = sorted({*in_a, *in_b}, key=natural_order)
    rows = [_compare_structure(name, in_a.get(name), in_b.get(name)) for name in names]
    found = {
        "common": [name for name in names if name in in_a and name in in_b],
        "only_in_a": _names_with_status(rows, ONLY_IN_A),
        "only_in_b": _names_with_status(rows, ONLY_IN_B),
        "mismatched": _names_with_status(rows, SHAPE_DIFFERS, DTYPE_DIFFERS),
    }
    faults = [f"{side.label}: {fault}" for side in (a, b) for fault in faults_of(side)]
    settings, vocabulary = diff_settings(a, b), diff_vocabularies(a, b)
    files = diff_files(a, b)
    dtypes_count = tolerance is None
    differences = {
        "names": found["only_in_a"] or found["only_in_b"],
        "shapes": _names_with_status(rows, SHAPE_DIFFERS),
        "dtypes": dtypes_count and _names_with_status(rows, DTYPE_DIFFERS),
        "values": None,
        "config": any(dtypes_count or c["key"].split(".")[-1] != "dtype" for c in settings),
        "vocabulary": vocabulary and any(vocabulary[k] for k in ("added", "removed", "moved")),
        "files": files["files_compared"]
        and any(files[f"files_{kind}"] for kind in ("changed", "only_in_a", "only_in_b")),
        "index": faults,
    }
    compared_by: str | None = BY_ELEMENTS
    if values:
        rows = _measure_errors(rows, a, b)
        unequal = {
            row["name"]
            for row in rows
            if row.get("non_finite") or row.get("max_error", 0) > (tolerance or 0)
        }
    else:
        compared_by, unequal = _find_unequal_values(
            a, b, _names_with_status(rows, MATCH), any(differences.values())
        )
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
        "hybrid": _preview_hybrid_load(a, b, rows, faults),
        "config": settings,
        "vocabulary": vocabulary,
        **files,
        "faults": faults,
        "tensors": rows,
    }


def _compare_structure(name: str, a: Tensor | None, b: Tensor | None) -> dict[str, Any]:
    """Compares one tensor's shape and dtype in two checkpoints, and returns its row of the diff.

    The row has both shapes and dtypes, and a `status` such as "match" or "shape differs". `a` or
    `b` is None if that checkpoint lacks the tensor. Two float dtypes match if one tensor is from an
    HCT file that did not record its original dtype.
    """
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


def _names_with_status(rows: list[dict[str, Any]], *statuses: str) -> list[str]:
    """Returns the names of the tensors whose rows have one of these statuses."""
    return [row["name"] for row in rows if row["status"] in statuses]


def _find_unequal_values(
    a: Checkpoint, b: Checkpoint, names: list[str], is_known_to_differ: bool
) -> tuple[str | None, set[str]]:
    """Finds which of the named tensors differ in their values, reading as little as it can.

    If both checkpoints are releases, the tensors whose recorded digests differ are read first. A
    file may have been edited since, so the others are read too, unless a difference is known by
    then.

    Args:
        is_known_to_differ: The checkpoints already differ in something other than values. Then
            nothing is read, unless both are releases.

    Returns:
        How values were compared ("elements" if all were read, "digests" if some were not, or None
            if none was compared), and the names of the tensors that were found to differ.
    """
    of_a = recorded_digests(a)
    of_b = None if of_a is None else recorded_digests(b)
    if of_a is None or of_b is None:
        return (None, set()) if is_known_to_differ else (BY_ELEMENTS, _unequal_tensors(a, b, names))
    alike = dict.fromkeys(name for name in names if name in of_a and of_a[name] == of_b.get(name))
    unequal = _unequal_tensors(a, b, [name for name in names if name not in alike])
    if alike and (unequal or is_known_to_differ):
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


def _measure_errors(
    rows: list[dict[str, Any]], a: Checkpoint, b: Checkpoint
) -> list[dict[str, Any]]:
    """Adds to each tensor's row of a diff how far its values in `b` are from those in `a`.

    Returns new rows, sorted with the largest errors first. An embedding that grew is compared in
    the part that both checkpoints have. Tensors that cannot be compared come last, with no figures.
    """
    from weightship.inspection.value_statistics import compare_values

    progress = Progress("Comparing", sum(t.nbytes for t in a.weights.tensors.values()))
    compared, others = [], []
    for row in rows:
        x, y = a.weights.tensors.get(row["name"]), b.weights.tensors.get(row["name"])
        if x and y and len(x.shape) == len(y.shape) and x.shape[1:] == y.shape[1:]:
            compared.append(row | compare_values(x, y))
            progress(x.nbytes)
        else:
            others.append(row)
    return sorted(compared, key=lambda row: (-row["non_finite"], -row["max_error"])) + others


def _preview_hybrid_load(
    a: Checkpoint, b: Checkpoint, rows: list[dict[str, Any]], faults: list[str]
) -> dict[str, Any] | None:
    """Predicts whether an HCT checkpoint could load with its missing tensors taken from a base.

    That is what the recipe's `fill_missing_from_base` does. Exactly one of `a` and `b` must be a
    folder in the HCT format, and the other serves as the base; otherwise the result is None. It
    counts the tensors that each would supply, and lists the `obstacles`: tensors that the base
    lacks or has in another shape, according to the diff's `rows`, and the damaged files in
    `faults`.
    """
    if (a.weights.format == hct.FORMAT) == (b.weights.format == hct.FORMAT):
        return None
    only_in_hct, only_in_base = (ONLY_IN_A, ONLY_IN_B)[
        :: 1 if a.weights.format == hct.FORMAT else -1
    ]
    obstacles = [
        *(f"{name} is no tensor of the base" for name in _names_with_status(rows, only_in_hct)),
        *(
            f"{name} has another shape in the base"
            for name in _names_with_status(rows, SHAPE_DIFFERS)
        ),
        *faults,
    ]
    return {
        "complete": not obstacles,
        "from_hct": len(_names_with_status(rows, MATCH, DTYPE_DIFFERS, VALUES_DIFFER)),
        "from_base": len(_names_with_status(rows, only_in_base)),
        "obstacles": obstacles,
    }
