import csv
import json

import numpy as np
import pytest

from senet_gluon import Classifier, evaluate
from senet_gluon.classifier.metrics import MetricAccumulator, describe_lowest_recalls
from senet_gluon.data.class_names import match_class_indices
from senet_gluon.fonts import FontSelector
from senet_gluon.imagenet import get_imagenet_classes
from senet_gluon.objective import MULTI_LABEL, SINGLE_LABEL
from senet_gluon.runtime import gluon
from tests.helpers import COMMAND, create_small_classifier, run_checked, write_image_directory


def test_scores_match_a_count_in_numpy():
    metrics, probabilities = MetricAccumulator(["a", "b", "c"], SINGLE_LABEL), np.full((5, 3), 0.05)
    probabilities[range(5), [0, 0, 0, 1, 0]] = 0.9
    metrics.add(np.log(probabilities[:2]), np.array([0, 0]))
    metrics.add(np.log(probabilities[2:]), np.array([0, 1, 1]))
    scores = metrics.compute_scores()
    assert scores["confusion"] == [[3, 0, 0], [1, 1, 0], [0, 0, 0]]
    assert scores["per_class"]["a"] == {"precision": 0.75, "recall": 1, "count": 3}
    assert (scores["top1"], scores["balanced_top1"]) == (0.8, 0.75)
    assert scores["calibration_error"] == pytest.approx(0.1)
    assert describe_lowest_recalls(scores).endswith(": b 50% of 2")


def test_scores_of_several_labels_match_a_count_in_numpy():
    metrics = MetricAccumulator(["a", "b"], MULTI_LABEL)
    metrics.add(np.array([[2.0, 1], [-1, 3], [-2, -2]]), np.array([[1, 1], [1, 0], [0, 0]], bool))
    scores = metrics.compute_scores()
    assert scores["per_class"]["a"] == {"precision": 1, "recall": 0.5, "count": 2}
    assert (scores["top1"], scores["f1"], scores["confusion"]) == (2 / 3, 4 / 6, [[1, 1], [0, 1]])


def test_numbers_match_by_value():
    labels = sorted(map(str, range(12)))
    tiny = create_small_classifier(classes=12)
    model, images = (
        Classifier(tiny.net, labels, tiny.preprocessing),
        np.random.default_rng(0).integers(255, size=(40, 1, 1, 3), dtype="uint8"),
    )
    answers = np.array([int(prediction.label) for prediction in model.predict(images)])
    assert any(labels[answer] != str(answer) for answer in answers)
    for data in ((images, answers), gluon.data.DataLoader(gluon.data.ArrayDataset(images, answers), 3)):
        assert evaluate(model, data)["top1"] == 1


def test_imagenet_directories_by_wordnet_id_or_index():
    names = ["n01443537", "n02124075_Egyptian_cat", "999", "007"]
    positions = match_class_indices(names, np.arange(4), list(get_imagenet_classes().values()), "The model")
    assert positions.tolist() == [1, 285, 999, 7]


def test_the_report_and_the_csv_keep_text_as_text(tmp_path):
    model, data = create_small_classifier(), write_image_directory(tmp_path / "data")
    model.labels = ["=1+1", "猫", "$a_b$"]
    for old, new in zip(("blue", "green", "red"), model.labels):
        (data / old).rename(data / new)
    model.save(tmp_path / "model")
    scores = json.loads(
        run_checked(*COMMAND, "evaluate", "model", data, "--json", "--out", "report", cwd=tmp_path).stdout
    )
    with open(tmp_path / "report/predictions.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert {row["label"] for row in rows} == {"'=1+1", "猫", "$a_b$"}
    assert sum(int(row["right"]) for row in rows) == np.trace(scores["confusion"]) < 18
    assert all((tmp_path / f"report/{name}.png").stat().st_size > 5000 for name in ("confusion", "mistakes"))
    printed = run_checked(*COMMAND, "predict", tmp_path / "model", "=1+1", "--csv", cwd=data).stdout
    header, *rows = csv.reader(printed.splitlines())
    assert header[:4] == ["path", "prediction", "label_1", "probability_1"] and len(rows) == 6
    assert all(row[0].startswith("'=1+1/") and "=1+1" not in row for row in rows)


def test_a_label_that_no_font_can_draw_gets_its_number(monkeypatch):
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", list)
    fonts = FontSelector(["cat", "猫"])
    assert fonts.label("cat", 0) == "cat" and fonts.label("猫", 1) == "class 1"
