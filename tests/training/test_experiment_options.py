"""Schedules, augmentation, the moving average, config files and TensorBoard, against references."""

import json
import struct
import sys
import tomllib

import numpy as np
import pytest
import torch
from scipy import ndimage
from tensorboardX.proto.event_pb2 import Event

from senet_gluon import Callback, SenetError, fit, load, train
from senet_gluon.data.augmentation import Augmentation, AugmentationParameters
from senet_gluon.graph.tracing import get_parameter_values
from senet_gluon.training.recipe import Recipe
from tests.helpers import (
    assert_same_weights,
    create_color_dataset,
    create_small_network,
    run_checked,
    write_image_directory,
)

DATA = create_color_dataset(24)
QUICK = {"epochs": 2, "batch_size": 8, "flip": False, "ctx": "cpu", "precision": "float32"}


@pytest.mark.parametrize(
    ("schedule", "create_reference"),
    [
        ("cosine", lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)),
        ("step", lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 60)),
        ("linear", lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 200)),
        ("constant", lambda optimizer: torch.optim.lr_scheduler.ConstantLR(optimizer, 1)),
    ],
)
def test_schedules_match_pytorch(schedule, create_reference):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    reference, recipe = create_reference(optimizer), Recipe(1, 1, lr=0.1, warmup=0, schedule=schedule)
    for half_step in range(200):
        if half_step % 2:
            assert recipe.get_learning_rate(half_step // 2, 100) == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


@pytest.mark.parametrize("shape", [(1, 50), (3, 12, 16), (1, 6, 6, 6)])
def test_cutmix_weighs_labels_by_the_pasted_box(shape):
    draws, ones = AugmentationParameters(Augmentation(cutmix=1), 2, 0, 0), np.ones((2, *shape))
    for step in range(20):
        mixed, weight = draws.mix(ones, 0 * ones, step)
        assert mixed.mean() == pytest.approx(weight)
        assert all(not mixed[box].any() for box in ndimage.find_objects((mixed == 0).astype(int)))


def test_rotation_and_color_jitter_cover_their_range():
    count, indices = 200, np.arange(200)
    bars = np.full((count, 41, 41, 1), 128, np.uint8)
    bars[:, 20, 21:38] = 255
    rotated = AugmentationParameters(Augmentation(rotation=30), count, 0, 0).apply(bars, indices)
    angles = [
        np.degrees(np.arctan2(*np.subtract(ndimage.center_of_mass(image[:, :, 0] - 128.0), 20)))
        for image in rotated
    ]
    np.testing.assert_allclose(np.quantile(angles, [0, 0.5, 1]), [-30, 0, 30], atol=4)
    gray = np.full((count, 4, 4, 3), 100, np.uint8)
    jittered = AugmentationParameters(Augmentation(color_jitter=0.4), count, 0, 0).apply(gray, indices)
    np.testing.assert_allclose(np.quantile(jittered, [0, 0.5, 1]), [60, 100, 140], atol=5)


class Recorder(Callback):
    def __init__(self, stop_step=None):
        self.values, self.stop_step = [], stop_step

    def after_step(self, run):
        self.values.append(get_parameter_values(run.net))
        return run.step == self.stop_step


@pytest.mark.parametrize("backend", ["mxnet", "torch"])
def test_the_moving_average_weighs_steps_exponentially(backend):
    recorder = Recorder()
    model = fit(create_small_network(), DATA, ema=0.7, callbacks=[recorder], backend=backend, **QUICK)
    for name, actual in get_parameter_values(model.net).items():
        expected = np.average(
            [step[name] for step in recorder.values], axis=0, weights=0.7 ** np.arange(6)[::-1]
        )
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def add_noise(image):
    return image ^ np.random.randint(16, size=image.shape, dtype=np.uint8)


def test_every_option_resumes_exactly_and_agrees_across_backends(tmp_path):
    options = QUICK | {
        "optimizer": "nag",
        "schedule": "cosine",
        "cutmix": 1.0,
        "mixup": 0.2,
        "ema": 0.8,
        "rotation": 10,
        "color_jitter": 0.2,
        "transform": add_noise,
    }
    results = []
    for backend in ("mxnet", "torch"):
        options["backend"] = backend
        results.append(fit(create_small_network(), DATA, **options))
        fit(create_small_network(), DATA, out=tmp_path / backend, callbacks=[Recorder(4)], **options)
        assert_same_weights(
            fit(create_small_network(), DATA, out=tmp_path / backend, resume=True, **options).net,
            results[-1].net,
        )
    assert_same_weights(results[0].net, results[1].net, 1e-3)
    with pytest.raises(SenetError, match="another transform"):
        fit(
            create_small_network(), DATA, out=tmp_path / "mxnet", resume=True, **options | {"transform": None}
        )


def test_a_transform_equals_transformed_data_and_must_keep_the_shape():
    options = QUICK | {"shift": 0}
    inverted = fit(create_small_network(), (255 - DATA[0], DATA[1]), **options)
    assert_same_weights(fit(create_small_network(), DATA, transform=np.invert, **options).net, inverted.net)
    with pytest.raises(SenetError, match="must keep both"):
        fit(create_small_network(), DATA, transform=lambda image: image / 255, **options)


def test_the_papers_recipe(tmp_path):
    fit(
        create_small_network(),
        create_color_dataset(12, size=72),
        recipe="paper",
        epochs=1,
        batch_size=8,
        out=tmp_path,
    )
    expected = {
        "optimizer": "sgd",
        "lr": 0.6 * 8 / 1024,
        "momentum": 0.9,
        "schedule": "step",
        "warmup": 0,
        "min_crop_area": 0.08,
        "flip": True,
        "label_smoothing": 0,
        "first_size": 1,
    }
    assert json.loads((tmp_path / "run.json").read_text()).items() >= expected.items()


def test_a_run_writes_the_config_that_repeats_it(tmp_path):
    write_image_directory(tmp_path / "photos")
    (tmp_path / "a.toml").write_text(
        'data = "photos"\nepochs = 9\nlabel-smoothing = 0\ndevice = "cpu"\nseed = 3\n'
    )
    run_checked(
        sys.executable,
        "-m",
        "senet_gluon",
        "train",
        "--config",
        "a.toml",
        "--epochs",
        "2",
        "--out",
        "first",
        cwd=tmp_path,
    )
    assert (
        tomllib.loads((tmp_path / "first/config.toml").read_text()).items()
        >= {"epochs": 2, "label_smoothing": 0}.items()
    )
    assert_same_weights(
        train(config=tmp_path / "first/config.toml", out=tmp_path / "second")[0].net,
        load(tmp_path / "first").net,
    )
    for text, message in [
        ("epoch = 1", "Did you mean epochs"),
        ('lr = "high"', "wrong type"),
        ("lr =", "Can't read"),
    ]:
        (tmp_path / "a.toml").write_text(text)
        with pytest.raises(SenetError, match=message):
            train(config=tmp_path / "a.toml")


@pytest.mark.parametrize("backend", ["mxnet", "torch"])
def test_tensorboard_gets_scalars_and_gate_histograms(backend, tmp_path):
    model, values = fit(create_small_network(), DATA, tensorboard=tmp_path, backend=backend, **QUICK), {}
    for path in tmp_path.iterdir():
        content = path.read_bytes()
        while content:  # TFRecord: a length, its checksum, the event, its checksum
            (length,) = struct.unpack_from("<Q", content)
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            values |= {(value.tag, event.step): value for value in event.summary.value}
    assert values["train/loss", 2].simple_value == pytest.approx(model.history[1]["train_loss"])
    histograms = [
        value.histo for (tag, step), value in values.items() if tag.startswith("gates/") and step == 1
    ]
    assert [each.num for each in histograms] == [24 * 8, 24 * 16] and all(
        0 < h.min < h.max < 1 for h in histograms
    )
