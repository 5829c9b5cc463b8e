"""An audit as a CSV file and a self-contained HTML page."""

import base64
import html
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from senet_gluon.audit.findings import DataAudit
from senet_gluon.csv_output import append_rows
from senet_gluon.data.bit_depth import compute_extremes, compute_value_range, convert_to_8_bits
from senet_gluon.data.decoding import decode
from senet_gluon.data.image_dataset import ImageDataset
from senet_gluon.errors import escape_control_characters

_MAX_SHOWN_COUNT, _THUMBNAIL_SIDE = 300, 144
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Data audit</title>
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>body{font:15px system-ui;margin:2em}section{display:flex;flex-wrap:wrap;gap:1em}
figure{margin:0;width:160px;overflow-wrap:anywhere}small{color:#555}
img{width:144px;height:144px;object-fit:contain;background:#eee}</style>"""
_SECTIONS = {
    "label": "Suspect labels",
    "leak": "Near-duplicates in different splits",
    "duplicate": "Near-duplicates within a split",
    "outlier": "Outliers",
}


class AuditedImage(NamedTuple):
    split: str
    samples: ImageDataset
    position: int
    class_names: list[str]

    @property
    def path(self) -> str:
        name = self.samples.get_name(self.position)
        return name if isinstance(self.samples.store, list) else f"{self.split} {name}"

    @property
    def label(self) -> str:
        label = self.samples.labels[self.position]
        return "; ".join(
            self.class_names[index] for index in (np.flatnonzero(label) if label.ndim else [label])
        )


class _Row(NamedTuple):
    finding: str
    number: int  # the rank, or the group of near-duplicates
    path: str
    suggested_label: str = ""
    score: float | None = None


def _iterate_rows(audit: DataAudit) -> Iterator[_Row]:
    for rank, issue in enumerate(audit.label_issues, 1):
        yield _Row("label", rank, issue.path, issue.suggested_label, round(issue.probability, 4))
    leaks = {group[0] for group in audit.leaks}
    for number, group in enumerate(audit.duplicate_groups, 1):
        yield from (_Row("leak" if group[0] in leaks else "duplicate", number, path) for path in group)
    for rank, outlier in enumerate(audit.outliers, 1):
        yield _Row("outlier", rank, outlier.path, score=round(outlier.ood_score, 4))


def write_report(audit: DataAudit, images: Mapping[str, AuditedImage], directory: Path) -> None:
    rows = list(_iterate_rows(audit))
    header = ("finding", "number", "path", "split", "label", "suggested_label", "score")
    append_rows(
        directory / "audit.csv",
        [header, *((*row[:3], images[row.path].split, images[row.path].label, *row[3:]) for row in rows)],
    )
    parts = [_HEAD, f"<h1>Data audit</h1><p>{audit.summarize()}.</p>"]
    for finding, title in _SECTIONS.items():
        selected = [row for row in rows if row.finding == finding]
        parts.append(f"<h2>{title}: {len(selected)} images</h2>")
        if len(selected) > _MAX_SHOWN_COUNT:
            parts.append(f"<p>These are the first {_MAX_SHOWN_COUNT}. audit.csv has all of them.</p>")
        parts += [
            "<section>",
            *(_create_figure(row, images[row.path]) for row in selected[:_MAX_SHOWN_COUNT]),
            "</section>",
        ]
    (directory / "audit.html").write_text("\n".join(parts), encoding="utf-8", errors="backslashreplace")


def _create_figure(row: _Row, image: AuditedImage) -> str:
    path, label, suggestion = (
        html.escape(escape_control_characters(text)) for text in (row.path, image.label, row.suggested_label)
    )
    caption = f"{'Group' if row.score is None else 'Rank'} {row.number}<br>Given: <b>{label}</b>"
    caption += f"<br>Suggested: <b>{suggestion}</b>" if row.finding == "label" else ""
    element = f'<img alt="" src="data:image/jpeg;base64,{_encode_thumbnail(image)}">'
    return f"<figure>{element}<figcaption>{caption}<br><small>{path}</small></figcaption></figure>"


def _encode_thumbnail(image: AuditedImage) -> str:
    pixels = decode(
        image.samples.get_source(image.position), image.path, lambda size: max(size) / _THUMBNAIL_SIDE
    ).image
    if not isinstance(pixels, Image.Image):
        pixels = convert_to_8_bits(
            pixels, compute_value_range(np.array([compute_extremes(pixels)])), image.path
        )
    thumbnail, content = pixels.copy(), io.BytesIO()
    thumbnail.thumbnail((_THUMBNAIL_SIDE,) * 2)
    thumbnail.info.clear()  # the page may be shared, so it carries no metadata of the files
    thumbnail.save(content, "JPEG", quality=85)
    return base64.b64encode(content.getvalue()).decode()
