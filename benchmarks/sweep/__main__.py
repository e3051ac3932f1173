"""Releases a LoRA and a full fine-tune of each model type in each format, and judges the releases.

    python -m benchmarks.sweep [NAME ...] [--families] [--format FORMAT] [--again all|faults]

Only cases with no stored result are run, so a sweep that was stopped goes on where it was. It then
writes the table in docs/families.md, and exits 1 if a chosen case is wrong, crashed or refused
late.
"""

import argparse
import itertools
import os
import sys
from pathlib import Path

# The libraries read these when they are imported. Some default configs would ask the Hub.
os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

from benchmarks.sweep import table
from benchmarks.sweep.bases import NAMES
from benchmarks.sweep.formats import FORMATS
from benchmarks.sweep.results import TUNINGS, Case, Outcome, Result, read_results, store_result
from benchmarks.sweep.running import run_cases
from tests.support.families import FAMILIES

ROOT = Path(__file__).parents[2]
RESULTS = Path(__file__).with_name("results")
PAGE = ROOT / "docs/families.md"
LOG = ROOT / ".bench/sweep.log"
AGAIN = {"all": set(Outcome), "faults": {outcome for outcome in Outcome if outcome.is_fault}}


def main(arguments: list[str]) -> int:
    """Runs the chosen cases that are due, writes the table, and returns the exit status."""
    options = _parse(arguments)
    names = dict.fromkeys([*options.names, *(FAMILIES if options.families else ())] or NAMES)
    axes = (names, options.tuning or TUNINGS, options.format or FORMATS)
    chosen = list(itertools.starmap(Case, itertools.product(*axes)))
    stored, again = read_results(RESULTS), AGAIN.get(options.again, ())
    if due := [case for case in chosen if case not in stored or stored[case].outcome in again]:
        LOG.parent.mkdir(exist_ok=True)
        LOG.write_text("")
        run_cases(due, _report, LOG)

    results = read_results(RESULTS)
    table.write_table(PAGE, results)
    faults = [case for case in chosen if results[case].outcome.is_fault]
    print(f"\n{table.summary({case: results[case] for case in chosen})}")
    for case in faults:
        print(*case, results[case].outcome)
    return int(bool(faults))


def _parse(arguments: list[str]) -> argparse.Namespace:
    """Reads the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="a family or a model type")
    parser.add_argument("--families", action="store_true", help="the families built as published")
    parser.add_argument("--format", action="append", choices=FORMATS)
    parser.add_argument("--tuning", action="append", choices=TUNINGS)
    parser.add_argument("--again", choices=AGAIN, help="also run these cases with a stored result")
    options = parser.parse_args(arguments)
    if unknown := sorted({*options.names} - {*NAMES}):
        parser.error(f"no such family or model type: {', '.join(unknown)}")
    return options


def _report(case: Case, result: Result) -> None:
    """Stores and prints a result."""
    store_result(RESULTS, case, result)
    print(*case, f"{result.outcome}: {result.detail}", flush=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
