"""Lays out the results of `inspect` and `diff` as the sections of a report."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from weightship.checkpoints.formats import hct
from weightship.checkpoints.keys import natural_order
from weightship.inspection.checkpoint_diff import BY_DIGESTS, ONLY_IN_A, ONLY_IN_B, VALUES_DIFFER
from weightship.inspection.tensor_listing import VALUE_COLUMNS
from weightship.progress import format_size
from weightship.release.evaluation import format_score
from weightship.release.manifest import Manifest
from weightship.release.proof import describe_proof
from weightship.reports.sections import Row, Section, fold_layers, format_number

_WORST_SHOWN = 20
_TOKENS_SHOWN = 20
_SETTING_WIDTH = 60


def listing_sections(listing: dict[str, Any], *, fold: bool) -> Iterator[Section]:
    """Lays out `inspect`'s result as report sections: the tensors, the files and a summary.

    A GGUF file's metadata gets a section too, and so does an index that disagrees with its shards.
    With `fold`, tensors that differ only in their layer or expert number share a row.
    """
    tensors, totals = listing["tensors"], listing["totals"]
    has_values = any("nan" in tensor for tensor in tensors)
    rows = [(t["name"], str(t["shape"]), t["dtype"]) for t in tensors]
    if fold:
        by_name = {tensor["name"]: tensor for tensor in tensors}
        groups = [(name, [by_name[row[0]] for row in group]) for name, group in fold_layers(rows)]
    else:
        groups = [(tensor["name"], [tensor]) for tensor in tensors]
    yield Section(
        "Tensors",
        columns=("name", "count", "shape", "dtype", "file", *(VALUE_COLUMNS if has_values else ())),
        rows=[
            (
                *(name, format_number(len(group)), str(group[0]["shape"]), group[0]["dtype"]),
                *(_describe_files(group), *(_pool_statistics(group) if has_values else ())),
            )
            for name, group in groups
        ],
    )
    if listing["format"] != hct.FORMAT:  # HCT has a file for each tensor: too many to list.
        files = [
            (f["name"], format_number(f["tensors"]), format_size(f["bytes"]))
            for f in listing["files"]
        ]
        yield Section("Files", columns=("file", "tensors", "size"), rows=files)
    if metadata := listing.get("metadata"):
        settings = [(key, _format_setting(value)) for key, value in metadata.items()]
        yield Section("Metadata", columns=("key", "value"), rows=settings)
    dtypes = ", ".join(f"{n:,} {dtype}" for dtype, n in totals["parameters_by_dtype"].items())
    facts = {
        "format": listing["format"],
        "state key": listing["state_key"],
        "architecture": listing["architecture"] or listing["model_type"],
        "quantisation": listing["quantisation"],
        "adapter": ", ".join(f"{key}={v}" for key, v in (listing["adapter"] or {}).items()),
        "tied embeddings": {True: "yes", False: "no", None: None}[listing["tied_embeddings"]],
        "stored once": "; ".join(" = ".join(names) for names in listing["shared"]),
        "tensors": format_number(totals["tensors"]),
        "parameters": f"{totals['parameters']:,} ({dtypes})",
        "size in memory": format_size(totals["bytes"]),
    }
    lines = [f"{key}: {value}" for key, value in facts.items() if value]
    if listing["unnamed"]:
        lines.append(
            f"{listing['unnamed']} tensors are listed under their file's stem, because HCT files "
            "hold no names. Give the original model as the base to recover them."
        )
    yield Section(listing["model"], lines)
    if listing["faults"]:
        yield Section("The index and the files disagree", listing["faults"])


def release_section(manifest: Manifest) -> Section:
    """Returns the section that `inspect` adds for a release, with its checkpoint and its checks.

    It shows what the manifest records. Only `verify` reads the files back.
    """
    lines = [f"checkpoint: {manifest.origin.location}", *filter(None, [describe_proof(manifest)])]
    for status in ("passed", "not run"):
        if checks := [check.name for check in manifest.checks if check.status == status]:
            lines.append(f"checks {status}: {', '.join(checks)}")
    return Section(f"Release {manifest.id} of {manifest.name}", lines)


def comparison_sections(found: dict[str, Any], *, fold: bool) -> Iterator[Section]:
    """Lays out `found`, the result of `diff`, as report sections. The last is always "Result".

    With `fold`, tensors that differ only in their layer or expert number share a row, and only the
    20 worst errors are listed.
    """
    rows = found["tensors"]
    mismatched = set(found["mismatched"])
    alike = set(found["common"]) - mismatched
    sides = {
        "In both": [row for row in rows if row["name"] in alike],
        "Shape or dtype differs": [row for row in rows if row["name"] in mismatched],
        "Only in a": [row for row in rows if row["status"] == ONLY_IN_A],
        "Only in b": [row for row in rows if row["status"] == ONLY_IN_B],
    }
    for title, chosen in sides.items():
        if chosen:
            yield _structure_section(f"{title}: {len(chosen):,}", chosen, fold)
    if measured := [row for row in rows if "max_error" in row]:
        yield _errors_section(measured, fold)
    elif unequal := [row for row in rows if row["status"] == VALUES_DIFFER]:
        yield _structure_section(
            f"Values differ: {len(unequal):,} (--values says how much)", unequal, fold
        )
    if changes := [
        (c["file"], c["key"], *map(_format_setting, (c["a"], c["b"]))) for c in found["config"]
    ]:
        yield Section("Config", columns=("file", "key", "a", "b"), rows=changes)
    if vocabulary := found["vocabulary"]:
        lines = [f"{vocabulary['size_a']:,} tokens in a, {vocabulary['size_b']:,} in b"]
        kinds = [kind for kind in ("added", "removed", "moved") if vocabulary[kind]]
        yield Section(
            "Vocabulary", lines + [_tokens_line(kind, vocabulary[kind]) for kind in kinds]
        )
    kinds = ["changed", "only_in_a", "only_in_b"] if found["files_compared"] else []
    if files := [(name, k.replace("_", " ")) for k in kinds for name in found[f"files_{k}"]]:
        yield Section("Files", columns=("file", "is"), rows=files)
    if found["faults"]:
        yield Section("The index and the files disagree", found["faults"])
    if hybrid := found["hybrid"]:
        sources = f"{hybrid['from_hct']:,} tensors from HCT, {hybrid['from_base']:,} from the base"
        verdict = "complete" if hybrid["complete"] else "incomplete"
        yield Section(f"A hybrid load would be {verdict}", [sources, *hybrid["obstacles"]])
    yield Section("Result", list(_result_lines(found)))


def release_diff_sections(found: dict[str, Any]) -> Iterator[Section]:
    """Yields the sections of `diff` that compare two releases' recipes, inputs and any scores."""

    def rows(kind: str, shown: Any) -> list[tuple[str, ...]]:
        """Returns the table rows of `found[kind]`, with each value formatted by `shown`."""
        return [
            (row["key"], *("-" if row[side] is None else shown(row[side]) for side in "ab"))
            for row in found[kind]
        ]

    recipe = rows("recipe", lambda value: json.dumps(value, ensure_ascii=False))
    yield Section("Recipe", [] if recipe else ["The same."], ("key", "a", "b"), recipe)
    inputs = rows("inputs", str)
    yield Section("Inputs", [] if inputs else ["The same."], ("input", "a", "b"), inputs)
    if scores := rows("scores", format_score):
        is_mixed = not found["same_data"] and any("-" not in row[1:] for row in scores)
        lines = ["They were scored on different data."] if is_mixed else []
        yield Section("Scores", lines, ("score", "a", "b"), scores)


def _describe_files(group: list[dict[str, Any]]) -> str:
    """Names the file that holds a group of tensors, or counts the files if there are several."""
    files = {tensor["file"] for tensor in group}
    return files.pop() if len(files) == 1 else f"{len(files)} files"


def _pool_statistics(group: list[dict[str, Any]]) -> Row:
    """Returns the value statistics of several tensors as if they were one, as a row's cells.

    The cells are the minimum, maximum, mean and standard deviation, and the counts of NaN and
    infinity.
    """
    counts = [format_number(sum(tensor[key] for tensor in group)) for key in ("nan", "inf")]
    parts = [(t["elements"] - t["nan"] - t["inf"], t) for t in group if t["mean"] is not None]
    if not (total := sum(size for size, _ in parts)):
        return ("-", "-", "-", "-", *counts)
    mean = sum(size * t["mean"] for size, t in parts) / total
    spread = math.hypot(
        *(math.sqrt(size / total) * math.hypot(t["std"], t["mean"] - mean) for size, t in parts)
    )
    low, high = min(t["min"] for _, t in parts), max(t["max"] for _, t in parts)
    return (*map(format_number, (low, high, mean, spread)), *counts)


def _structure_section(title: str, rows: list[dict[str, Any]], fold: bool) -> Section:
    """Returns a report section with the shape and dtype of each tensor in both sides of a diff.

    With `fold`, tensors that differ only in their layer or expert number share a row.
    """

    def described(row: dict[str, Any], side: str) -> str:
        """Writes a tensor's shape and dtype in `side`, "a" or "b", or "-" if it is absent."""
        return f"{row[f'shape_{side}']} {row[f'dtype_{side}']}" if row[f"dtype_{side}"] else "-"

    cells: list[Row] = [(row["name"], described(row, "a"), described(row, "b")) for row in rows]
    cells.sort(key=lambda row: natural_order(row[0]))
    if fold:
        cells = [(name, *group[0][1:]) for name, group in fold_layers(cells)]
    return Section(title, columns=("name", "a", "b"), rows=cells)


def _errors_section(rows: list[dict[str, Any]], fold: bool) -> Section:
    """Returns `diff`'s "Values" section: how far each changed tensor is from its counterpart.

    `rows` must have the largest errors first. With `fold`, only the first 20 changed tensors are
    listed.
    """
    changed = [row for row in rows if row["max_error"] or row["non_finite"]]
    shown = changed[:_WORST_SHOWN] if fold else changed
    lines = [f"{len(changed):,} of {len(rows):,} compared tensors differ"]
    if len(shown) < len(changed):
        lines[0] += f"; the worst {len(shown)} follow (--all lists the rest)"
    return Section(
        "Values",
        lines,
        ("name", "largest error", "relative error", "cosine", "NaN or inf"),
        [
            (
                row["name"],
                format_number(row["max_error"]),
                format_number(row["relative_error"]),
                "-" if row["cosine"] is None else f"{row['cosine']:.6f}",
                format_number(row["non_finite"]),
            )
            for row in shown
        ],
    )


def _format_setting(value: Any) -> str:
    """Formats a config's value as JSON, cut to 60 characters to fit in a table."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SETTING_WIDTH else text[: _SETTING_WIDTH - 3] + "..."


def _tokens_line(kind: str, ids: Mapping[str, Any]) -> str:
    """Returns a line of a vocabulary diff, such as "2 added: '<laugh>' 32000, '<sigh>' 32001".

    `kind` is "added", "removed" or "moved". Only the first 20 tokens of `ids` are shown.
    """
    shown = [f"{token!r} {ids[token]}" for token in list(ids)[:_TOKENS_SHOWN]]
    return f"{len(ids):,} {kind}: {', '.join(shown)}" + (", ..." if len(ids) > len(shown) else "")


def _result_lines(found: dict[str, Any]) -> Iterator[str]:
    """Yields the closing lines of `diff`, which name both checkpoints and say how they differ.

    They also say which files or values were not compared.
    """
    for side in "ab":
        yield f"{side}: {found[side]}"
        if not found["files_compared"] and (files := found[f"files_only_in_{side}"]):
            yield f"Not compared, as only {side} has them: {', '.join(files)}"
    where = "" if found["files_compared"] else " in the weights"
    if found["differences"]:
        yield f"They differ in: {', '.join(found['differences'])}."
    elif found["tolerance"]:
        yield f"No difference{where} beyond the tolerance of {found['tolerance']:g}."
    else:
        yield f"No difference{where}."
    if found["values_compared_by"] is None:
        yield "Values were not compared; --values does that."
    elif found["values_compared_by"] == BY_DIGESTS:
        yield "Tensors whose digests in tensors.parquet are equal were not read."
