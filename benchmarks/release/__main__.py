"""Builds the inputs, runs the contenders in turn, and prints one table for all formats."""

import argparse
import compileall
import datetime
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.release.contenders import CONTENDERS, HEADLINE, LARGER_THAN_MEMORY, Release, Route
from benchmarks.release.environments import machine, versions
from benchmarks.release.measuring import Figures
from benchmarks.release.releases import run_release
from benchmarks.release.report import as_markdown
from benchmarks.release.routes import run_routes
from benchmarks.release.workspace import Workspace


def parse_arguments() -> argparse.Namespace:
    """Reads the command line, and exits if it names an unknown row."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.release", description=__doc__)
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(".bench"),
        help="keeps the inputs between calls, and each call's results.json (default: .bench)",
    )
    parser.add_argument(
        "--size",
        action="append",
        choices=("1B", "8B", "moe", "small-moe", "tiny", "tiny-moe"),
        help="may be repeated; moe is a mixture of experts of 26 GB, and small-moe four of its "
        "layers (default: 1B, then 8B)",
    )
    parser.add_argument(
        "--only",
        metavar="NAME,...",
        type=lambda names: names.split(","),
        help=f"of: {', '.join(CONTENDERS)} (default: up to {[*HEADLINE][-1]}; "
        f"for moe, {', '.join(LARGER_THAN_MEMORY)})",
    )
    parser.add_argument("--runs", type=int, default=1, help="of each contender (default: 1)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.only or () if name not in CONTENDERS]:
        parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(CONTENDERS)}")
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    return arguments


def run_in_turn(names: list[str], workspace: Workspace) -> Iterator[tuple[str, Figures | str]]:
    """Runs each row once, and yields its name with its figures or with why it failed.

    The unchecked routes run together and first, so that PEFT's merged model is off the disk again
    before weightship needs the room.
    """
    rows = {name: CONTENDERS[name] for name in names}
    for row in rows.values():
        workspace.build(row.model)
    yield from run_routes({n: row for n, row in rows.items() if isinstance(row, Route)}, workspace)
    for name, row in rows.items():
        if isinstance(row, Release):
            print(f"{workspace.size}: running {row.label}", file=sys.stderr)
            try:
                yield name, run_release(row, workspace)
            except SystemExit as failure:
                yield name, str(failure)


def main() -> None:
    """Runs the benchmark, saving the results after each row. Fails if a row of weightship's did."""
    arguments = parse_arguments()
    root = arguments.folder.expanduser().resolve()
    # pip compiled the peers' code as it installed it; an editable install leaves ours as source.
    for folder in ("src", "flows", "tasks"):
        compileall.compile_dir(Path(__file__).parents[2] / folder, quiet=1)
    started = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H%M%SZ")
    results = {"started": started, "machine": machine(), "versions": versions(), "sizes": {}}
    results_file = root / "calls" / started / "results.json"
    results_file.parent.mkdir(parents=True)
    failed = []
    for size in arguments.size or ["1B", "8B"]:
        names = arguments.only or [*(LARGER_THAN_MEMORY if size == "moe" else HEADLINE)]
        for _ in range(arguments.runs):
            for name, result in run_in_turn(names, Workspace(root, size)):
                results["sizes"].setdefault(size, {}).setdefault(name, []).append(result)
                results_file.write_text(json.dumps(results, indent=2) + "\n")
                is_failure = isinstance(result, str)
                outcome = result if is_failure else f"{result['seconds']:.1f} s"
                print(f"{size}: {name}: {outcome}", file=sys.stderr)
                if is_failure and isinstance(CONTENDERS[name], Release):
                    failed.append(f"{name} at {size}")
    print(f"{as_markdown([results])}\n\nEach step's time is in {results_file}")
    if failed:
        sys.exit(f"weightship failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
