"""Serves a LoRA release of each published family in vLLM, and compares it with the live model.

    make vllm && python -m benchmarks.vllm_families [CASE ...]

With no case named, it runs all and writes the table in docs/runtimes.md. It exits 1 if vLLM answers
wrongly, or fails on a release although it serves that release's base.
"""

import os
import sys
import tempfile
import warnings
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}  # The libraries read them on import.

import compressed_tensors  # noqa: F401  Once here, so that no forked worker has to.
import httpx
import transformers

import weightship
import weightship.targets.compressed.outputs_check
from tests.support import vllm_server
from tests.support.forks import fork_workers
from tests.support.vllm_families import CASES, DRAFTING, LIMITS, Tuned, tune

PAGE = Path(__file__).parents[1] / "docs/runtimes.md"
START, END = "<!-- Written by benchmarks/vllm_families.py -->", "<!-- End of the table -->"
SCHEMES = ("fp8", "int8")
FAULT = "**"  # A fault is set in bold.


def main(names: list[str]) -> int:
    """Runs the named cases or all, and returns the exit status."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    fork_workers()
    rows = []
    for name in names or CASES:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(f"| {' | '.join((_title(name), *_cells(name, Path(folder))))} |")
        print(rows[-1], flush=True)
    if not names:
        page = PAGE.read_text()
        table = "\n".join(
            ("| Family | The folder | `fp8/` | `int8/` |", "|---|--:|--:|--:|", *rows)
        )
        PAGE.write_text(
            f"{page[: page.index(START)]}{START}\n\n{table}\n\n{page[page.index(END) :]}"
        )
    return int(any(FAULT in row for row in rows))


def _title(name: str) -> str:
    """Names a case's family, and what is special about how it is trained or served."""
    case = CASES[name]
    traits = {
        "untied head": case.is_untied,
        "drafting": case.options == DRAFTING,
        "bfloat16": case.dtype == "bfloat16",
    }
    return ", ".join((case.family.title, *(trait for trait, holds in traits.items() if holds)))


def _cells(name: str, folder: Path) -> list[str]:
    """Releases a case, and returns what vLLM makes of the folder and of each 8-bit export."""
    tuned = tune(name, folder)
    try:
        release = tuned.release(folder / "release", *SCHEMES)
    except weightship.InputError:
        release = tuned.release(folder / "release")
    commands = tuned.commands(release)
    return [
        _cell(tuned, commands[kind], LIMITS[kind], folder / "base")
        if kind in commands
        else "refused"
        for kind in (tuned.case.dtype, *SCHEMES)
    ]


def _cell(tuned: Tuned, command: list[str], limit: float, base: Path) -> str:
    """Runs one command, and returns the error of its answers or says why there are none."""
    try:
        with vllm_server.running(command) as url:
            error = tuned.error(url)
    except (vllm_server.Refused, httpx.HTTPStatusError) as failure:
        if not _starts(base):
            return "does not start"
        print(failure, file=sys.stderr)
        return f"{FAULT}fails{FAULT}"
    return f"{error:.1g}" if error <= limit else f"{FAULT}wrong: {error:.1g}{FAULT}"


def _starts(folder: Path) -> bool:
    """Tells whether vLLM starts on a folder."""
    try:
        with vllm_server.serving(folder):
            return True
    except vllm_server.Refused:
        return False


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
