"""Starting from a model that has the data's classes, or some of them."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from senet_gluon import SenetError, evaluate, fit, load, load_data, train
from senet_gluon.data.dataset_probe import probe_dataset
from senet_gluon.graph.tracing import get_parameter_values
from senet_gluon.objective import SINGLE_LABEL
from senet_gluon.training.calibration import cross_validate_calibration
from senet_gluon.training.interpolation import compute_trained_fraction
from senet_gluon.training.preprocessing_selection import choose_preprocessing
from senet_gluon.training.state import Predictions


@pytest.fixture(scope="module")
def sample():
    data = load_data()
    return [(part.pixels(), np.array(data.labels)[part.labels]) for part in (data.train, data.val)]


@pytest.fixture(scope="module")
def start(sample, tmp_path_factory):
    """A model of all classes but Bag."""
    images, labels = (values[:1200] for values in sample[0])
    return train(
        (images[labels != "Bag"], labels[labels != "Bag"]),
        epochs=3,
        ctx="cpu",
        out=tmp_path_factory.mktemp("start") / "run",
    )[1]


def select(data, excluded, start=0, count=None):
    return tuple(values[~np.isin(data[1], excluded)][start:][:count] for values in data)


def test_a_few_new_images_do_no_harm_even_if_they_lack_a_class(start, sample):
    test, few = select(sample[1], ["Bag"]), select(sample[0], ["Bag", "Coat"], 2000, 40)
    model = fit(load(start), few, epochs=4, ctx="cpu")
    assert model.labels == load(start).labels
    assert evaluate(model, test)["top1"] >= evaluate(start, test)["top1"] - 0.01


def test_the_result_is_the_average_by_image_count(start, sample):
    new, options = select(sample[0], ["Bag"], 2000, 100), {"epochs": 1, "ctx": "cpu"}
    first, last, result = (
        get_parameter_values(model.net)
        for model in (
            load(start),
            fit(load(start), new, interpolate=False, **options),
            fit(load(start), new, **options),
        )
    )
    fraction = 100 / (100 + len(load(start).trained_on))
    for name in first:
        np.testing.assert_allclose(
            result[name], (1 - fraction) * first[name] + fraction * last[name], atol=1e-6
        )
    assert not np.array_equal(first["output.weight"], last["output.weight"])


def test_a_diverged_run_returns_its_start(start, sample):
    model = fit(
        load(start), select(sample[0], ["Bag"], 2000, 100), epochs=2, lr=0.3, optimizer="adam", ctx="cpu"
    )
    assert np.array_equal(*(get_parameter_values(each.net)["output.weight"] for each in (model, load(start))))


def test_data_that_surprises_the_model_gets_the_trained_weights():
    logits = np.tile([4.0, 0.0], (50, 1))
    assert compute_trained_fraction(50, 950, Predictions(logits, np.zeros(50, int)), SINGLE_LABEL) == 0.05
    assert compute_trained_fraction(50, 950, Predictions(logits, np.arange(50) % 2), SINGLE_LABEL) == 1


def test_a_new_class_keeps_what_the_head_knows(start, sample, tmp_path):
    images, labels = (values[2000:] for values in sample[0])
    chosen = np.concatenate([np.flatnonzero(labels == name)[:30] for name in set(labels)])
    chosen.sort()
    model, _ = train(
        (images[chosen], labels[chosen]),
        weights=start,
        quick=True,
        out=tmp_path / "run",
    )
    old_classes = select(sample[1], ["Bag"])
    assert evaluate(model, old_classes)["top1"] > evaluate(start, old_classes)["top1"] - 0.02
    assert evaluate(model, sample[1])["per_class"]["Bag"]["recall"] > 0.5
    with pytest.raises(SenetError, match="also give images of the model's classes"):
        train((images[labels == "Bag"], labels[labels == "Bag"]), weights=start, out=tmp_path / "other")


def test_the_calibration_error_is_out_of_fold():
    """Only the first image is wrong. Without it the fitted temperature is lower, so its error weighs more."""
    logits, labels = np.tile([1.0, 0.0], (5, 1)), np.array([1, 0, 0, 0, 0])
    confidences = 1 / (1 + np.exp(-(np.log([5, 2]) ** (4 / 14))))  # Platt's targets, shrunk towards T = 1
    expected = (confidences[0] + 4 * (1 - confidences[1])) / 5
    assert cross_validate_calibration(logits, labels, SINGLE_LABEL) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("has_mirrored_pair", [True, False])
def test_flips_are_off_if_two_classes_differ_in_a_small_mirrored_detail(has_mirrored_pair):
    random, images = np.random.default_rng(0), []
    for index in range(240):
        image = Image.fromarray(random.integers(90, size=(48, 48, 3), dtype=np.uint8))
        draw, (x, y) = ImageDraw.Draw(image), random.integers(8, 40, 2).tolist()
        draw.rectangle(
            (x - 6, y - 6, x + 6, y + 6),
            ["red", "lime", "blue", "blue" if has_mirrored_pair else "white"][index % 4],
        )
        draw.line((x - 2, y + 2 * (-1) ** index, x + 2, y - 2 * (-1) ** index), "white")
        images.append(np.asarray(image))
    data = load_data((np.array(images), np.arange(240) % 4), holdout=0)
    assert (
        probe_dataset(data.train, choose_preprocessing(data.statistics), 4).is_flip_safe != has_mirrored_pair
    )
