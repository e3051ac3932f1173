"""Times `weightship stats` against FastChat's get_stats script, and at ten times the size.

weightship encodes each distinct word once, so the text matters. The default is a hard case:
source code, with no paragraph twice. A small dataset repeated is the easiest.
"""

import argparse
import json
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from whole_command import WEIGHTSHIP, median, run

TARGET = 2.2
REPEATS = 3
MAX_MEGABYTES = 400


def paragraphs() -> Iterator[str]:
    """Installed code and its comments, each paragraph once."""
    seen = set()
    for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
        for part in path.read_text(errors="ignore").split("\n\n"):
            if (paragraph := " ".join(part.split())) and hash(paragraph) not in seen:
                seen.add(hash(paragraph))
                yield paragraph


def write_dataset(path: Path, megabytes: float) -> Path:
    texts = paragraphs()
    with path.open("w") as file:
        number = 0
        while file.tell() < megabytes * 1e6:
            turns = [
                {"from": role, "value": "\n\n".join(next(texts) for _ in range(count))}
                for role, count in [("human", 1), ("gpt", 2)] * (1 + number % 4)
            ]
            file.write(",\n" if number else "[\n")
            file.write(json.dumps({"id": number, "conversations": turns}, indent=2))
            number += 1
        file.write("\n]\n")
    return path


def write_copies(dataset: Path, path: Path, copies: int) -> Path:
    records = dataset.read_bytes().strip()[1:-1]
    with path.open("wb") as file:
        for copy in range(copies):
            file.writelines([b"," if copy else b"[", records])
        file.write(b"]")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", help="dataset_stats.py")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dataset", type=Path, help="a ShareGPT array, repeated up to the size")
    parser.add_argument("--megabytes", type=float, default=45)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source = arguments.dataset or write_dataset(Path(scratch, "0.json"), arguments.megabytes)
        copies = max(round(arguments.megabytes * 1e6 / source.stat().st_size), 1)
        dataset = write_copies(source, Path(scratch, "1.json"), copies)
        tenfold = write_copies(dataset, Path(scratch, "10.json"), 10)
        flags = ("--model-name-or-path", arguments.tokenizer, "--in-file")
        script, stats = (sys.executable, arguments.script), (*WEIGHTSHIP, "stats", "--json")
        pairs = [[run(*each, *flags, dataset) for each in (script, stats)] for _ in range(REPEATS)]
        larger = run(*stats, *flags, tenfold)
    theirs, ours = map(median, zip(*pairs, strict=True))
    figures = json.loads(ours.output)
    for line in (
        f"avg. turns: {figures['avg_turns']:.2f}",
        f"avg. prompt length: {figures['avg_prompt_tokens']:.2f}",
        f"avg. response length: {figures['avg_response_tokens']:.2f}",
        *(f"L{one['from']} - {one['to']}: {one['count']}" for one in figures["histogram"][:-1]),
    ):
        if line not in theirs.output.splitlines():
            sys.exit(f"weightship finds {line!r}, but the script says:\n{theirs.output}")
    ratio = theirs.seconds / ours.seconds
    print(f"script            {theirs}\nweightship        {ours}\nweightship, 10 x  {larger}")
    print(f"{ratio:.2f} times as fast, with the same figures (medians; the target is {TARGET})")
    sys.exit(ratio < TARGET or larger.megabytes > MAX_MEGABYTES)


if __name__ == "__main__":
    main()
