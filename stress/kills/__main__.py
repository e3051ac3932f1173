"""Kills releases at random moments, and says in which steps the kills landed."""

import argparse
import contextlib
import itertools
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from stress import forking
from stress.kills.attempts import Kill, Rehearsed, kills
from stress.kills.rollouts import rehearsed_rollout
from stress.kills.scenarios import SCENARIOS, Scenario, build_inputs


@contextlib.contextmanager
def rehearsing(scenario: Scenario, folder: Path) -> Iterator[Rehearsed]:
    """Yields the scenario, run once, while its registry or its server is up."""
    if scenario.rolls_out:
        with rehearsed_rollout(scenario, folder) as rehearsed:
            yield rehearsed
    else:
        with scenario.registry() as registry:
            yield Rehearsed(scenario, folder, registry)


def play(name: str, root: Path, count: int, seed: int) -> list[Kill]:
    """Prints each fault as it is found, and then a summary."""
    landed = []
    with rehearsing(SCENARIOS[name], root / name) as rehearsed:
        start = time.monotonic()
        for kill in itertools.islice(kills(rehearsed, seed), count):
            landed.append(kill)
            for fault in kill.faults:
                print(f"FAULT in {name}, {kill.moment} ({kill.step}): {fault}", flush=True)
        seconds = (time.monotonic() - start) / count
    print(f"{name}, at {seconds:.1f} s a kill: {summary(landed)}", flush=True)
    return landed


def summary(landed: list[Kill]) -> str:
    survived = sum(not kill.faults for kill in landed)
    signals, steps = _tally(k.moment.signal.name for k in landed), _tally(k.step for k in landed)
    return f"survived {survived} of {len(landed)} ({signals})\n  {steps}"


def _tally(names: Iterable[str]) -> str:
    return ", ".join(f"{name} {count}" for name, count in Counter(names).most_common())


def main() -> None:
    options = argparse.ArgumentParser(prog="python -m stress.kills", description=__doc__)
    options.add_argument("--kills", type=int, default=25, help="in each scenario (default: 25)")
    options.add_argument("--only", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    if arguments.kills < 1:
        options.error("--kills takes 1 or more.")
    forking.stay_offline(loopback=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        build_inputs(root := Path(scratch))
        landed = [
            kill
            for name in dict.fromkeys(arguments.only)
            for kill in play(name, root, arguments.kills, arguments.seed)
        ]
    print(f"In all: {summary(landed)}")
    sys.exit(any(kill.faults for kill in landed))


if __name__ == "__main__":
    main()
