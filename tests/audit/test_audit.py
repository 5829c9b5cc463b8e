"""`audit_data` finds what was planted."""

import csv
import sys
from html.parser import HTMLParser

import numpy as np
from PIL import Image

from senet_gluon import audit_data, load_data
from tests.helpers import get_photo_path, run_checked

NAMES = {1: "<img src=x onerror=alert(1)>", 8: "=bag", 9: "boot & shoe"}


def test_planted_faults_are_found_and_names_stay_text(trained, tmp_path):
    sample, paths = load_data().val, []
    indices = np.flatnonzero(np.isin(sample.labels, [*NAMES]))[:200]
    for position, index in enumerate(indices):
        label = sample.labels[index]
        label = {1: 8, 8: 9, 9: 1}[label] if position < 8 else label
        paths.append(
            tmp_path / "data" / ("train" if position < 170 else "val") / NAMES[label] / f"{position}.png"
        )
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(sample.get_source(index)[:, :, 0]).save(paths[-1])
    copy, leak = paths[20].with_name("copy.jpg"), tmp_path / "data/val" / paths[21].parent.name / "leak.png"
    Image.open(paths[20]).save(copy, quality=90)
    Image.open(paths[21]).resize((56, 56), Image.LANCZOS).save(leak)
    Image.open(get_photo_path("gravel.png")).crop((0, 0, 28, 28)).save(
        foreign := paths[30].with_name("foreign.png")
    )
    before = {path: path.read_bytes() for path in (tmp_path / "data").rglob("*.*")}

    for model in (None, trained):
        audit = audit_data(tmp_path / "data", model)
        assert {issue.path for issue in audit.label_issues[:12]} >= {*map(str, paths[:8])}
        assert sorted(map(sorted, audit.duplicate_groups)) == sorted(
            sorted(map(str, pair)) for pair in [(paths[20], copy), (paths[21], leak)]
        )
        assert audit.leaks == [[str(paths[21]), str(leak)]]
    assert str(foreign) in [outlier.path for outlier in audit.outliers]

    run_checked(
        sys.executable,
        "-m",
        "senet_gluon",
        "audit",
        tmp_path / "data",
        "--model",
        trained,
        "--out",
        tmp_path / "out",
    )
    assert before == {path: path.read_bytes() for path in (tmp_path / "data").rglob("*.*")}
    with open(tmp_path / "out/audit.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert rows[0]["path"] == audit.label_issues[0].path and "'=bag" in {row["label"] for row in rows}
    parser, sources, texts = HTMLParser(), [], []
    parser.handle_starttag = lambda tag, attributes: sources.extend(
        v for k, v in attributes if k in ("src", "href")
    )
    parser.handle_data = texts.append
    parser.feed((tmp_path / "out/audit.html").read_text())
    assert len(sources) == len(rows) and all(source.startswith("data:image/jpeg") for source in sources)
    assert NAMES[1] in texts
