"""No score counts an image that was trained on, and probabilities mean what they say."""

import json
import shutil

import numpy as np
import pytest

from senet_gluon import Classifier, SenetError, evaluate, export, fit, load, load_data, train
from senet_gluon.objective import MULTI_LABEL, SINGLE_LABEL, softmax
from senet_gluon.training import finalization
from senet_gluon.training.calibration import fit_inverse_temperature
from tests.helpers import (
    FIXTURES,
    assert_close,
    assert_same_weights,
    create_color_dataset,
    create_small_network,
    write_image_directory,
)

QUICK = {"epochs": 2, "ctx": "cpu"}


def test_training_images_are_left_out_of_every_score(tmp_path, caplog):
    photos = write_image_directory(tmp_path / "photos", 90)
    first, directory = train(photos, out=tmp_path / "first", **QUICK)
    held = first.scores["count"]
    scores = evaluate(directory, photos)
    assert (scores["count"], scores["trained_on"], scores["is_training_accuracy"]) == (held, 90 - held, False)
    assert evaluate(directory, create_color_dataset(90))["count"] == held  # the same images, as arrays

    # Another seed would hold out images that the first run has seen.
    second, directory = train(photos, weights=directory, seed=1, out=tmp_path / "second", **QUICK)
    assert second.scores["count"] <= held and set(first.trained_on) <= set(load(directory).trained_on)

    third, directory = train(photos, val=photos, out=tmp_path / "third", **QUICK)
    assert third.scores["is_training_accuracy"] and "is training accuracy" in caplog.text
    scores = evaluate(directory, photos)
    assert (scores["count"], scores["is_training_accuracy"]) == (90, True)

    mixed = [np.concatenate(pair) for pair in zip(create_color_dataset(9), create_color_dataset(6, seed=1))]
    assert len(load_data(photos, val=mixed).val) == 6
    exported = export(first, tmp_path / "e", format="onnx")
    assert evaluate(exported, photos)["count"] == held
    assert (
        evaluate(Classifier(first.net, first.labels, first.preprocessing), photos)["is_training_accuracy"]
        is None
    )


def test_an_unfinished_run_of_format_1_resumes_on_its_old_split(tmp_path, caplog):
    stored = FIXTURES / "release_0_1/stopped_train"
    shutil.copytree(stored / "run", tmp_path / "run")
    model, _ = train(stored / "photos", ctx="cpu", out=tmp_path / "run", resume=True)
    expected = json.loads((stored / "expected.json").read_text())
    assert "Resuming" in caplog.text and model.history[-1]["val_count"] == expected["val_count"]
    assert model.history[-1]["train_loss"] == pytest.approx(expected["train_loss"], rel=1e-3)


@pytest.mark.parametrize("true_scale", [0.5, 2])
def test_the_temperature_of_known_logits_is_found(true_scale):
    random = np.random.default_rng(0)
    logits = 2 * random.standard_normal((20_000, 5))
    labels = (true_scale * logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_inverse_temperature(logits, labels, SINGLE_LABEL) == pytest.approx(true_scale, rel=0.04)
    several = true_scale * logits + random.logistic(size=logits.shape) > 0
    assert fit_inverse_temperature(logits, several, MULTI_LABEL) == pytest.approx(true_scale, rel=0.04)


def test_a_small_perfect_set_does_not_ask_for_certainty():
    logits = 3 * np.eye(3)[[0, 1, 2] * 2]
    assert (
        0.8
        < softmax(fit_inverse_temperature(logits, logits.argmax(axis=1), SINGLE_LABEL) * logits).max()
        < 0.95
    )


def test_calibration_scales_the_logits_and_nothing_else(trained, monkeypatch):
    assert evaluate(trained)["calibration_error"] < 0.04
    # Heavy smoothing leaves the model too unsure.
    options = {"val": create_color_dataset(60, seed=1), "epochs": 6, "label_smoothing": 0.4, "ctx": "cpu"}
    calibrated = fit(create_small_network(), create_color_dataset(48), **options)
    monkeypatch.setattr(finalization, "calibrate", lambda *arguments: 1)
    plain = fit(create_small_network(), create_color_dataset(48), **options)
    inputs = plain.preprocessing.normalise(create_color_dataset(9)[0])
    ratio = calibrated.logits(inputs).std() / plain.logits(inputs).std()
    assert ratio > 1.1
    assert_close(calibrated.logits(inputs), ratio * plain.logits(inputs))


def test_class_weights_lift_a_rare_class():
    def create_imbalanced_data(seed):
        random, labels = np.random.default_rng(seed), (np.arange(800) % 10 == 0).astype(int)
        brightness = 110 + 20 * labels + random.normal(0, 15, 800)
        return (brightness[:, None, None] + random.normal(0, 3, (800, 4, 4))).astype("uint8"), labels

    plain, balanced = (
        fit(
            create_small_network(2),
            create_imbalanced_data(0),
            val=create_imbalanced_data(1),
            class_weight=w,
            **QUICK,
        )
        for w in (None, "balanced")
    )
    assert balanced.scores["per_class"]["1"]["recall"] > plain.scores["per_class"]["1"]["recall"] + 0.3
    by_name = fit(
        create_small_network(2),
        create_imbalanced_data(0),
        val=create_imbalanced_data(1),
        class_weight={"0": 800 / 1440, 1: 5},
        **QUICK,
    )
    assert_same_weights(by_name.net, balanced.net, 1e-4)
    with pytest.raises(SenetError, match="class_weight names dog"):
        fit(create_small_network(2), create_imbalanced_data(0), class_weight="dog=2")


def test_several_labels_from_training_to_an_export(tmp_path):
    def create_multi_label_data(seed):
        random = np.random.default_rng(seed)
        labels = random.random((150, 3)) < 0.4
        return (150 * labels[:, None, None] + random.integers(90, size=(150, 8, 8, 3))).astype(
            "uint8"
        ), labels

    model = fit(
        create_small_network(),
        create_multi_label_data(0),
        val=create_multi_label_data(1),
        epochs=10,
        mixup=0.1,
        ctx="cpu",
        out=tmp_path / "run",
    )
    assert model.scores["f1"] > 0.97
    images, labels = create_multi_label_data(2)
    for options in ({}, {"format": "onnx"}, {"int8": create_multi_label_data(0)}):
        exported = load(export(tmp_path / "run", tmp_path / f"e{list(options)}", **options))
        scores = evaluate(exported, (images, labels))
        assert scores["f1"] > 0.97 and scores["per_class"]["2"]["count"] == labels[:, 2].sum()
    both = exported.predict(images[(labels == [1, 0, 1]).all(axis=1)][0])
    assert sorted(both.chosen) == ["0", "2"] and sum(both.probabilities) > 1.5
