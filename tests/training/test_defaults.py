"""The defaults keep whatever tells the classes apart."""

import numpy as np
import pytest
from PIL import Image

from senet_gluon import SenetError, SEResidual, evaluate, export, fit, load, load_data, train
from senet_gluon.data.dataset_probe import ProbeResult, probe_dataset
from senet_gluon.data.scanning import DatasetStatistics
from senet_gluon.runtime import nn
from senet_gluon.training.preprocessing_selection import choose_preprocessing
from senet_gluon.training.recipe import choose_recipe
from tests.helpers import create_color_dataset, create_small_classifier
from tests.support.random_networks import create_sequential


def small_net():
    return create_sequential(
        nn.Conv2D(16, 3, 2),
        nn.BatchNorm(),
        nn.Activation("relu"),
        SEResidual(16),
        nn.GlobalAvgPool2D(),
        nn.Dense(2),
    )


def write_classes(root, make, count=60, suffix="png"):
    random = np.random.default_rng(0)
    for number, name in enumerate("ab"):
        (root / name).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(make(number, random)).save(root / name / f"{index}.{suffix}")
    return root


def stripes(number, side=16):
    pattern = np.zeros((side, side))
    pattern[::2] = 1
    return pattern.T if number else pattern


@pytest.mark.parametrize(
    ("low", "step", "dtype", "suffix"),
    [
        (1050, 60, "uint16", "png"),
        (10, 80, "uint16", "png"),
        (-1000, 50, "int32", "tif"),
        (0.2, 0.01, "float32", "tif"),
    ],
)
def test_high_bit_depth_images_get_one_range_that_travels_with_the_model(low, step, dtype, suffix, tmp_path):
    def make(number, random):
        return (low + step * (stripes(number) + random.uniform(0, 0.3, (16, 16)))).astype(dtype)

    data = write_classes(tmp_path / "data", make, suffix=suffix)
    model = fit(small_net(), data, epochs=6, ctx="cpu")
    exported = load(export(model, tmp_path / "e", format="onnx"))
    assert np.ptp(exported.preprocessing.load_image(data / f"a/0.{suffix}")) > 200
    assert evaluate(exported, data)["top1"] == 1


def test_classes_that_a_mirror_swaps_are_not_flipped(tmp_path, caplog):
    def ramp(number, random):
        image, top = random.normal(60, 8, (16, 16, 3)), random.integers(2, 6)
        image[top : top + 8, 4:12] += np.linspace(0, 130, 8)[:: 2 * number - 1, None]
        return image.astype("uint8")

    assert fit(small_net(), write_classes(tmp_path, ramp), ctx="cpu").scores["top1"] == 1
    assert "Flips are off" in caplog.text


def test_the_probe_allows_flips_of_clothes_whatever_they_are_called():
    sample = load_data().train
    data = load_data((sample.store[:1500], (sample.labels[:1500] + 3) % 10), holdout=0)
    found = probe_dataset(data.train, choose_preprocessing(data.statistics), 10)
    assert found.is_flip_safe and found.accuracy > 0.75


@pytest.mark.parametrize("color", [False, True])
@pytest.mark.parametrize(
    ("count", "accuracy", "focus"), [(60_000, 0.83, 4), (60_000, 0.2, 1), (2000, 0.83, 1)]
)
def test_focus_is_for_large_easy_sets_of_any_kind(color, count, accuracy, focus):
    statistics = DatasetStatistics(28, 28, color, "", (1, 1, 1))
    recipe = choose_recipe(count, statistics, lambda: ProbeResult(accuracy, accuracy, True), False, {})
    assert (recipe.focus, recipe.flip, recipe.epochs < 12) == (focus, True, focus > 1)


@pytest.mark.parametrize("turned", [0, 0.5])
def test_a_class_at_the_ends_of_a_strip_is_seen(turned, tmp_path):
    def strip(number, random):
        image = random.normal(100, 8, (32, 160))
        image[:, :32] += 100 * number * (np.arange(32)[:, None] // 8 % 2)
        return (image.T if random.random() < turned else image).astype("uint8")

    model = fit(small_net(), write_classes(tmp_path, strip), epochs=12, ctx="cpu")
    assert model.scores["top1"] == 1
    assert model.preprocessing.stretch if turned else model.preprocessing.shape == (1, 32, 160)


def test_a_size_can_be_height_by_width_and_a_fixed_network_keeps_its_square(tmp_path):
    data = write_classes(
        tmp_path / "data", lambda _, random: random.integers(255, size=(40, 90), dtype="uint8"), 6
    )
    assert train(data, size="12x20", epochs=1, out=tmp_path / "run")[0].preprocessing.shape == (1, 12, 20)
    assert fit(create_sequential(nn.Dense(2, in_units=1600)), data, epochs=1).preprocessing.shape == (
        1,
        40,
        40,
    )
    with pytest.raises(SenetError, match="HxW"):
        train(data, size="large", out=tmp_path / "other")


def test_floats_that_are_pixels_and_a_lone_chw_image_are_named():
    model, (images, labels) = create_small_classifier(), create_color_dataset(9, 16)
    for scale in (255, 1):
        with pytest.raises(SenetError, match=r"like pixels.*uint8"):
            evaluate(model, (images.transpose(0, 3, 1, 2) / scale, labels))
    with pytest.raises(SenetError, match=r"\(H, W, 3\)"):
        model.predict(images[0].transpose(2, 0, 1))
