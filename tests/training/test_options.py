"""Every option is applied or refused, for every kind of input, and `fit` and `train` resolve them alike."""

import json
import random
from functools import cache

import numpy as np
import pytest

from senet_gluon import SenetError, compare, evaluate, export, fit, train
from senet_gluon.graph.tracing import get_parameter_values
from senet_gluon.runtime import gluon, mx, nn
from senet_gluon.training.options import RecipeOptions
from tests.helpers import (
    assert_same_weights,
    create_color_dataset,
    create_small_classifier,
    create_small_network,
    write_image_directory,
)
from tests.support.random_networks import create_sequential

IMAGES, LABELS = create_color_dataset(24, 20)
LABELS = np.minimum(LABELS, np.arange(24) % 4)  # imbalanced, so that "balanced" has an effect
TENSORS = (IMAGES.transpose(0, 3, 1, 2) / 255).astype("float32")
QUICK = {"epochs": 1, "ctx": "cpu"}


def create_loader(images=IMAGES, labels=LABELS, **options):
    return gluon.data.DataLoader(gluon.data.ArrayDataset(images, labels), 8, **options)


SOURCES = {
    "arrays": (IMAGES, LABELS),
    "dataset": gluon.data.ArrayDataset(IMAGES, LABELS),
    "tensors": (TENSORS, LABELS),
    "loader": create_loader(),
}
CHANGES = {
    **{
        "epochs": 2,
        "batch_size": 6,
        "lr": 0.01,
        "momentum": 0.5,
        "weight_decay": 0.1,
        "conv_rate": 0.1,
        "conv_decay": 0.01,
    },
    **{
        "gate_rate": 2,
        "norm_rate": 2,
        "warmup": 0.5,
        "label_smoothing": 0.3,
        "flip": True,
        "shift": 2,
        "erase": 4,
    },
    **{
        "min_crop_area": 0.5,
        "mixup": 1.0,
        "focus": 2,
        "first_size": 0.5,
        "head_first": True,
        "freeze": "backbone",
    },
    **{"cutmix": 1.0, "rotation": 20, "color_jitter": 0.3, "schedule": "cosine", "ema": 0.5},
    **{"fixed_statistics": True, "class_weight": "balanced"},
}
IMAGE_OPTIONS = {"flip", "shift", "erase", "min_crop_area", "first_size", "rotation", "color_jitter"}
REFUSED = {"tensors": IMAGE_OPTIONS, "loader": IMAGE_OPTIONS | {"focus", "batch_size"}}


@cache
def train_head_weight(source, option=None):
    options = QUICK | {"batch_size": 8, "flip": False} | ({option: CHANGES[option]} if option else {})
    return get_parameter_values(fit(create_small_network(), SOURCES[source], **options).net)["output.weight"]


def test_the_table_covers_every_recipe_option():
    assert CHANGES.keys() | {"interpolate", "early_stopping"} == RecipeOptions.__annotations__.keys()


@pytest.mark.parametrize("source", SOURCES)
def test_each_option_changes_the_weights_or_is_refused(source):
    for option in CHANGES:
        if option in REFUSED.get(source, ()):
            with pytest.raises(SenetError, match=f"{option} must be"):
                train_head_weight(source, option)
        else:
            assert not np.array_equal(train_head_weight(source, option), train_head_weight(source)), option


def create_scheduled_sgd(milestones=(3, 6)):
    return mx.optimizer.SGD(
        momentum=0.8, wd=1e-4, lr_scheduler=mx.lr_scheduler.MultiFactorScheduler([*milestones], 0.1)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": create_scheduled_sgd(), "lr": 0.1}, "lr must be 0.01.*lr_scheduler"),
        ({"optimizer": create_scheduled_sgd(), "warmup": 0.2}, "warmup must be off"),
        ({"optimizer": create_scheduled_sgd(), "weight_decay": 0.2}, "weight_decay must be 0.0001"),
        ({"optimizer": "adam", "momentum": 0.5}, "momentum must be off"),
        ({"optimizer": "sgd", "gate_rate": 2}, "gate_rate must be off"),
        ({"loss": gluon.loss.SoftmaxCrossEntropyLoss(), "label_smoothing": 0.2}, "class indices"),
        ({"accelerate": False, "precision": "bfloat16"}, "accelerate=True"),
        ({"checkpoint_seconds": 5}, "without out="),
        ({"head_first": True, "epochs": 0, "lr": 0.1}, "lr can't be applied"),
        ({"size": 8}, "Unknown option size"),
    ],
)
def test_conflicting_options_are_refused(options, message):
    with pytest.raises(SenetError, match=message):
        fit(create_small_network(), SOURCES["arrays"], **QUICK | options)


def test_train_refuses_options_that_it_would_drop(tmp_path):
    for options, message in [
        ({"model": create_small_classifier(), "weights": "other"}, "Omit weights"),
        ({"model": create_small_classifier(), "reduction": 2}, "has gates already"),
    ]:
        with pytest.raises(SenetError, match=message):
            train(SOURCES["arrays"], out=tmp_path, **options)


def test_run_json_records_the_optimizer_instances_own_settings(tmp_path):
    fit(create_small_network(), SOURCES["arrays"], optimizer=create_scheduled_sgd(), out=tmp_path, **QUICK)
    stored = json.loads((tmp_path / "run.json").read_text())
    assert [stored[key] for key in ("lr", "momentum", "weight_decay", "warmup")] == [0.01, 0.8, 1e-4, 0]
    assert stored["optimizer_settings"]["SGD"]["lr_scheduler"]["MultiFactorScheduler"]["step"] == [3, 6]


@pytest.mark.parametrize(
    "create_model",
    [create_small_network, create_small_classifier, lambda: create_small_classifier(classes=3, size=12)],
)
@pytest.mark.parametrize("class_names", [("blue", "green", "red"), ("x", "y", "z")])
def test_fit_and_train_give_the_same_weights(create_model, class_names, tmp_path):
    names = np.array(class_names)
    data, val = (IMAGES, names[LABELS]), (IMAGES[:9, ::-1], names[LABELS[:9]])
    trained, _ = train(data, val=val, model=create_model(), out=tmp_path, **QUICK)
    assert_same_weights(fit(create_model(), data, val=val, **QUICK).net, trained.net)


def test_class_indices_keep_the_classifiers_names():
    assert fit(create_small_classifier(), SOURCES["arrays"], **QUICK).labels == ["blue", "green", "red"]


def test_a_loaders_training_images_are_all_recorded():
    loader = create_loader(IMAGES[:21], LABELS[:21], shuffle=True, last_batch="discard")
    model = fit(create_small_network(), loader, val=create_loader(), **QUICK)
    assert (len(model.trained_on), model.scores["count"]) == (21, 3)
    assert evaluate(model, (IMAGES[:21], LABELS[:21]))["is_training_accuracy"]


def test_a_loader_with_random_transforms_records_no_ids():
    dataset = gluon.data.ArrayDataset(TENSORS, LABELS).transform_first(
        lambda x: x * np.float32(np.random.rand())
    )
    assert not len(fit(create_small_network(), gluon.data.DataLoader(dataset, 8), **QUICK).trained_on)


def test_a_validation_loader_disables_the_holdout_and_keeps_skip_bad(tmp_path):
    photos = write_image_directory(tmp_path / "photos", 30)
    (photos / "red/bad.png").write_bytes(b"x")
    model, _ = train(photos, val=create_loader(), skip_bad=True, out=tmp_path / "run", **QUICK)
    assert (len(model.trained_on), model.scores["count"]) == (30, 24)


def test_a_multi_label_loader_may_start_with_one_hot_rows():
    labels = np.eye(3, dtype="float32")[LABELS]
    labels[20] = 1
    assert fit(create_small_network(), create_loader(labels=labels), **QUICK).objective.name == "multi_label"


def test_a_short_last_batch_is_counted_exactly(caplog):
    fit(create_small_network(), create_loader(IMAGES[:21], LABELS[:21]), **QUICK)
    assert "21 images" in caplog.text


def test_accelerate_false_calls_the_block_even_with_frozen_layers():
    net, batch_sizes = create_small_network(), []
    net.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(getattr(inputs[0], "shape", [0])[0]))
    fit(net, SOURCES["arrays"], accelerate=False, freeze="backbone", batch_size=8, **QUICK)
    assert batch_sizes.count(8) == 3


def test_head_first_needs_a_bias():
    net = create_sequential(nn.Conv2D(4, 3), nn.GlobalAvgPool2D(), nn.Dense(3, use_bias=False))
    with pytest.raises(SenetError, match="with a bias"):
        fit(net, SOURCES["arrays"], head_first=True, **QUICK)


def test_fit_leaves_the_callers_generators_unchanged():
    random.seed(1)
    np.random.seed(1)
    fit(create_small_network(), SOURCES["loader"], **QUICK)
    assert (random.random(), np.random.rand()) == (random.Random(1).random(), np.random.RandomState(1).rand())


def test_repeated_vary_options_accumulate(tmp_path):
    result = compare(
        SOURCES["arrays"],
        model="se_resnet_small",
        vary=["reduction=2", "reduction=8"],
        seeds=1,
        out=tmp_path,
        **QUICK,
    )
    assert [variant.name for variant in result.variants] == ["plain", "reduction=2", "reduction=8"]


def test_export_refuses_labels_that_it_cannot_apply(tmp_path):
    model = create_small_classifier()
    with pytest.raises(SenetError, match="3 outputs, but there are 2 labels"):
        export(model.net, tmp_path, example=mx.nd.zeros((1, 3, 12, 12)), labels=["a", "b"])
    with pytest.raises(SenetError, match="Classifier has its own"):
        export(model, tmp_path, labels=["a", "b", "c"])


@pytest.mark.parametrize("shape", [(2, 2), (8, 8, 3, 3)])
def test_muon_clips_the_rescaled_gradient(shape):
    def update(gradient, **options):
        weight = mx.nd.zeros(shape)
        mx.optimizer.create("muon", learning_rate=1, **options).update(
            0, weight, mx.nd.array(gradient), 0 * weight
        )
        return weight.asnumpy()

    gradient = np.random.default_rng(0).normal(0, 10, shape)
    expected = update(np.clip(gradient / 2, -1, 1))
    np.testing.assert_allclose(update(gradient, clip_gradient=1, rescale_grad=0.5), expected, atol=1e-4)
