"""A release's report as one HTML page, which runs no script and loads nothing."""

import contextlib
import itertools
import re
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from weightship import __version__
from weightship.checkpoints.checkpoint import open_checkpoint
from weightship.checkpoints.distances import SAMPLE_ELEMENTS, tensor_distances
from weightship.errors import InputError
from weightship.markdown import spans
from weightship.redaction import redacted
from weightship.release.evaluation import figure, percent
from weightship.release.promotion.catalogue import Entry, entries_beside
from weightship.release.promotion.history import ids_in
from weightship.reports import charts, facts
from weightship.reports.chain import chain_of
from weightship.reports.output_files import replacing
from weightship.reports.release import changes_section, inputs_section, key_facts


def write_page(entry: Entry, target: str) -> Path:
    """An empty `target` means NAME-ID.html in the working folder."""
    own_name = re.sub(r"[^\w.-]+", "_", f"{entry.manifest.name}-{entry.manifest.id}")
    path = Path(target or f"{own_name}.html").expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"Cannot write the page to {redacted(target)}: end its name in .html.")
    if path.resolve().is_relative_to(Path(entry.place).resolve()):
        raise InputError(
            f"{path} lies inside the release, which would then fail `verify`.\nName another file."
        )
    with replacing(target or str(path), ()) as stream:
        stream.write(page_of(entry).encode(errors="backslashreplace"))
    return path


def page_of(entry: Entry) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "prose": _prose,
        "figure": figure,
        "percent": percent,
        "when": facts.when,
    }
    own_files = resources.files(__package__)
    manifest, evaluation, tensors = entry.manifest, entry.evaluation, facts.tensors_of(entry)
    return environment.from_string((own_files / "page.html").read_text("utf-8")).render(
        style=Markup((own_files / "page.css").read_text("utf-8")),
        version=__version__,
        manifest=manifest,
        state=entry.state,
        evaluation=evaluation,
        headline=facts.headline(entry.state, manifest, evaluation),
        sentences=facts.verdict_sentences(entry.state, manifest, evaluation),
        key_facts=key_facts(manifest, tensors),
        chain=chain_of(manifest, evaluation),
        curve=charts.curve_chart(manifest.curve, manifest.origin.step),
        interval_chart=charts.interval_chart,
        samples=entry.verdict.samples if entry.verdict else (),
        inputs=inputs_section(manifest),
        changes=changes_section(manifest),
        moves=facts.moves_to(entry),
        **_layers(entry, tensors),
    )


def _layers(entry: Entry, tensors: facts.TensorRows) -> dict[str, Any]:
    """Measured against the gate's rival or the release before. With neither, what touched each."""
    changes, rival = _distances(entry)
    labels = {}
    if not changes:
        labels = {row["name"]: ", ".join(row["changed_by"] or ()) for row in tensors}
        changes, rival = {name: float(bool(label)) for name, label in labels.items()}, None
    return {
        "layers": charts.layer_chart(changes, labels),
        "measured_against": rival,
        "causes": sorted({cause for row in tensors for cause in row["changed_by"] or ()}),
        "sample_elements": SAMPLE_ELEMENTS,
    }


def _distances(entry: Entry) -> tuple[dict[str, float], str | None]:
    if entry.verdict and entry.verdict.changes:
        return entry.verdict.changes, entry.verdict.evaluation.rival_in_words
    served = ids_in(entry.history or ())
    before = next((a for a, b in itertools.pairwise(served) if b == entry.manifest.id), None)
    if served and entry.manifest.id not in served:
        before = served[-1]
    for other in entries_beside(entry) if before else ():
        if other.manifest.id == before:
            with contextlib.suppress(InputError):  # A bundle, or `keep` has just removed it.
                rival = f"the release `{before}` of `{other.manifest.origin.name}`"
                return tensor_distances(*map(open_checkpoint, (other.place, entry.place))), rival
    return {}, None


def _prose(sentence: str) -> Markup:
    """Backticks mark names, and nothing else is markup."""
    return Markup().join(
        Markup("<code>{}</code>").format(part) if is_code else escape(part)
        for part, is_code in spans(sentence)
    )
