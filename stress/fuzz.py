"""Feeds each parser damaged files. Each must end in a result or a `weightship.Error`."""

import argparse
import faulthandler
import itertools
import math
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random

import psutil

import weightship
from stress import forking
from stress.parsers import PARSERS, Parser
from stress.samples import Sample

MAX_CPU_SECONDS = 5.0
MAX_BYTES = 2 << 30
READ, REFUSED = "read", "refused"


@dataclass
class Tally:
    """How many inputs ended in each way, and for each kind of fault its first input and trace."""

    outcomes: Counter[str] = field(default_factory=Counter)
    faults: dict[str, tuple[Sample, str]] = field(default_factory=dict)

    def __str__(self) -> str:
        total, read, refused = self.outcomes.total(), self.outcomes[READ], self.outcomes[REFUSED]
        lines = [
            f"{total:,} inputs: {read:,} read, {refused:,} refused, {total - read - refused} faults"
        ]
        for kind, (_, trace) in self.faults.items():
            lines += [f"\n  {kind} ({self.outcomes[kind]} times)", trace]
        return "\n".join(lines)


class _TooSlow(BaseException):
    """Not an Exception, so that no parser takes it for damage."""


def fuzz(
    parser: Parser, scratch: Path, *, seed: int, inputs: float = math.inf, seconds: float = math.inf
) -> Tally:
    """Stops after so many inputs or seconds. A child that dies is followed by another."""
    (scratch / "samples").mkdir()
    samples, folder = parser.build(scratch / "samples"), scratch / "input"
    for sample in samples:
        parser.read(write(sample, folder))  # A sound sample must be read, or nothing is tested.

    def input_number(number: int) -> Sample:
        chance = Random(f"{seed} {number}")
        return parser.damage(chance.choice(samples), chance)

    def feed(first: int, report: Connection) -> None:
        _limit_memory()
        _trace_deaths()
        for number in itertools.count(first):
            report.send(_attempt(parser, write(input_number(number), folder)))

    tally, deadline = Tally(), time.monotonic() + seconds

    def is_done() -> bool:
        return tally.outcomes.total() >= inputs or time.monotonic() > deadline

    while not is_done():
        reports, report = multiprocessing.Pipe(duplex=False)
        child = forking.start(partial(feed, tally.outcomes.total(), report), scratch / "log")
        report.close()
        try:
            is_alive = True
            while is_alive and not is_done():
                try:
                    if not reports.poll(forking.PATIENCE_SECONDS):
                        child.kill()
                    outcome, trace = reports.recv()
                except EOFError:
                    child.join()
                    log = (scratch / "log").read_text(errors="replace")
                    is_alive, trace = False, log.rpartition("most recent call first):")[2][:600]
                    outcome = f"died with status {child.exitcode}"
                if outcome not in (READ, REFUSED, *tally.faults):
                    tally.faults[outcome] = (input_number(tally.outcomes.total()), trace)
                tally.outcomes[outcome] += 1
        finally:
            child.kill()
            child.join()
            reports.close()
    return tally


def write(sample: Sample, folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name, content in sample.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def _limit_memory() -> None:
    in_use = getattr(psutil.Process().memory_info(), "data", None)
    if in_use is not None:  # Linux alone reports and enforces it.
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + MAX_BYTES,) * 2)


def _trace_deaths() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGXCPU, all_threads=False, chain=True)


def _attempt(parser: Parser, folder: Path) -> tuple[str, str]:
    def give_up(*_: object) -> None:
        raise _TooSlow(f"more than {MAX_CPU_SECONDS} CPU seconds")

    # The timer gives a traceback. The limit ends a loop in C, where no handler can run.
    signal.signal(signal.SIGPROF, give_up)
    _, ceiling = resource.getrlimit(resource.RLIMIT_CPU)
    limit = math.ceil(time.process_time() + 2 * MAX_CPU_SECONDS)
    resource.setrlimit(resource.RLIMIT_CPU, (limit, ceiling))
    try:
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        try:
            parser.read(folder)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except weightship.Error as error:
        # Without the limit, this input would have taken the memory.
        is_memory = isinstance(error.__cause__, MemoryError)
        return _describe(error.__cause__) if is_memory else (REFUSED, "")
    except BaseException as error:  # A panic in a Rust library is no Exception.
        return _describe(error)
    return READ, ""


def _describe(error: BaseException) -> tuple[str, str]:
    """The kind of fault, named by the last line of ours that it passed, and the trace's end."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if "/weightship/" in frame.filename] or frames
    place = f"{ours[-1].filename.rpartition('/weightship/')[2]}:{ours[-1].lineno}"
    shown = ours[-2:] if frames[-1] is ours[-1] else [*ours[-2:], frames[-1]]
    lines = [f"    {frame.filename}:{frame.lineno}: {frame.line}" for frame in shown]
    message = traceback.format_exception_only(error)[0].strip()[:200]
    return f"{type(error).__name__} at {place}", "\n".join([*lines, f"    {message!a}"])


def main() -> None:
    options = argparse.ArgumentParser(prog="python -m stress.fuzz", description=__doc__)
    options.add_argument("parsers", nargs="*", help=f"default: all of {', '.join(PARSERS)}")
    options.add_argument("--seconds", type=float, default=60, help="for each (default: 60)")
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--keep", type=Path, help="a folder for the first input of each fault")
    arguments = options.parse_args()
    if unknown := set(arguments.parsers) - set(PARSERS):
        options.error(f"unknown: {', '.join(unknown)}")
    forking.stay_offline()
    faults = 0
    for name in arguments.parsers or PARSERS:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
            tally = fuzz(
                PARSERS[name], Path(scratch), seed=arguments.seed, seconds=arguments.seconds
            )
        print(f"{name}: {tally}", flush=True)
        faults += len(tally.faults)
        for number, (sample, _) in enumerate(tally.faults.values() if arguments.keep else (), 1):
            write(sample, arguments.keep / f"{name}-{arguments.seed}-{number}")
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
