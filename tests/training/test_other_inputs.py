"""Signals, volumes, bands and regression, from training to the exports."""

import json
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

from senet_gluon import (
    SenetError,
    accelerate,
    add_se,
    compare,
    compute_complexity,
    evaluate,
    export,
    fit,
    get_model,
    load,
    load_data,
    report_gates,
    se_resnet,
    train,
)
from senet_gluon.blocks.dimensions import CONVOLUTIONS
from senet_gluon.models.heads import adapt_stem
from senet_gluon.runtime import gluon, mx, nn
from tests.helpers import (
    assert_close,
    create_random_tensor,
    create_small_network,
    randomize_parameters,
    run_checked,
)

SHAPES = {1: (2, 40), 3: (1, 6, 8, 8)}
BACKENDS = ["mxnet", "torch"]


def create_tensors(shape, count=96, seed=0):
    """The class is the amplitude of the last channel's noise, on a large offset."""
    labels, tensors = np.arange(count) % 2, np.random.default_rng(seed).standard_normal((count, *shape), "f4")
    tensors[labels == 1, -1] *= 3
    return 500 + 20 * tensors, labels


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dims", SHAPES)
def test_signals_and_volumes(dims, backend, tmp_path):
    (x, y), (test_x, test_y) = create_tensors(SHAPES[dims]), create_tensors(SHAPES[dims], 30, seed=1)
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=test_x, y_test=test_y)
    model, directory = train(
        tmp_path / "data.npz", epochs=12, backend=backend, ctx="cpu", out=tmp_path / "run"
    )
    assert (
        model.scores["top1"] > 0.9 and evaluate(directory, (test_x, test_y))["top1"] == model.scores["top1"]
    )
    assert (
        evaluate(directory, (x, y))["is_training_accuracy"] and load(directory).net.spec.spatial_dims == dims
    )
    for format in ("symbol", "onnx"):
        exported = load(export(directory, tmp_path / format, format=format))
        assert_close(exported.logits(test_x), model.logits(test_x), 1e-3)
        assert exported.predict(test_x[1]).label == model.predict(test_x)[1].label
    if backend == "mxnet":
        assert len(report_gates(directory, tmp_path / "data.npz", tmp_path / "gates").sites) == 3
        assert evaluate(directory, (test_x, 1 - test_y), out=tmp_path / "report")["top1"] < 0.1


@pytest.mark.parametrize("bottleneck", [False, True])
@pytest.mark.parametrize("dims", SHAPES)
def test_the_builder_trains_in_a_plain_loop_and_accelerates(dims, bottleneck):
    x = create_random_tensor(4, *SHAPES[dims])
    net = randomize_parameters(
        se_resnet((1, 1), (16, 32), 2, "pooled", 4, spatial_dims=dims, bottleneck=bottleneck), x
    )
    net.hybridize()
    gradients = []
    for block in (net, accelerate(net, x)):
        with mx.autograd.record():
            loss = block(x).square().sum()
        loss.backward()
        gradients.append(net.output.weight.grad().asnumpy())
    assert_close(*gradients, 1e-3)
    baseline = randomize_parameters(se_resnet((1, 1), (16, 32), 2, "small", None, spatial_dims=dims), x)
    assert_close(add_se(baseline, x)(x), baseline(x))


def test_a_signal_network_matches_pytorch_and_an_own_1d_network_fits():
    import torch

    x = create_random_tensor(2, 3, 20)
    net = randomize_parameters(se_resnet((1,), (8,), 2, "imagenet", spatial_dims=1), x)
    weight = torch.tensor(net.features[1].weight.data().asnumpy()[:, :, 0])
    assert_close(
        net.features[:2](x)[:, :, 0],
        torch.conv1d(torch.tensor(x.asnumpy()), weight, stride=2, padding=3).numpy(),
    )
    own = nn.HybridSequential()
    own.add(nn.Conv1D(8, 3), nn.BatchNorm(), nn.Activation("relu"), nn.GlobalAvgPool1D(), nn.Dense(2))
    x, y = create_tensors(SHAPES[1])
    assert evaluate(fit(own, ((x - 500) / 20, y), epochs=10), ((x - 500) / 20, y))["top1"] > 0.9


def test_an_ambiguous_layout_is_refused():
    for shape in [(4, 28, 28), (4, 100, 6), (4, 8, 8, 8, 1)]:
        with pytest.raises(SenetError, match="Signals are floats"):
            load_data((np.zeros(shape, "f4"), [0, 1, 0, 1]))


@pytest.mark.parametrize("band_count", [4, 13])
def test_bands_keep_their_full_depth(band_count, trained, tmp_path):
    tensors, labels = create_tensors((band_count, 12, 12))
    bands = (tensors + 4000 * np.arange(band_count)[:, None, None]).astype(np.uint16)
    for index, (values, label) in enumerate(zip(bands, labels)):
        (tmp_path / f"data/{label}").mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(
            tmp_path / f"data/{label}/{index}.tif", values, photometric="minisblack", planarconfig="separate"
        )
    model, directory = train(tmp_path / "data", epochs=12, model="se_resnet_small", out=tmp_path / "run")
    np.testing.assert_allclose(model.preprocessing.mean, bands.mean(axis=(0, 2, 3)), rtol=1e-3)
    np.testing.assert_allclose(model.preprocessing.std, bands.std(axis=(0, 2, 3)), rtol=0.05)
    assert evaluate(directory, tmp_path / "data")["top1"] > 0.8
    exported = load(export(directory, tmp_path / "e", format="onnx"))
    for sample in (tmp_path / "data/1/1.tif", bands[1], bands[1].transpose(1, 2, 0)):
        assert_close(exported.predict(sample).probabilities, model.predict(bands)[1].probabilities, 1e-3)
    adapted, _ = train((bands, labels), weights=trained, epochs=1, out=tmp_path / "adapted")
    assert adapted.preprocessing.channels == band_count and adapted.predict(bands[0]).label in "01"
    rgb = create_random_tensor(2, 3, 8, 8)
    net = randomize_parameters(create_small_network(), rgb)
    assert_close(
        adapt_stem(net, rgb.shape, band_count)(rgb.take(mx.nd.arange(band_count) % 3, axis=1)), net(rgb)
    )


def create_bars(count, seed=0):
    """The targets are a bar's brightness, in the thousands, and its height, in hundredths."""
    random = np.random.default_rng(seed)
    images, levels, heights = (
        random.integers(30, size=(count, 16, 16), dtype=np.uint8),
        random.integers(100, 256, count),
        random.integers(2, 14, count),
    )
    for image, level, height in zip(images, levels, heights):
        image[:height, 4:12] = level
    return images, np.column_stack([5000 + 10 * levels, heights / 100])


@pytest.mark.parametrize("backend", BACKENDS)
def test_regression_returns_the_targets_units(backend, tmp_path):
    (images, targets), test = create_bars(300), create_bars(50, seed=1)
    net, options = create_small_network(2), {"objective": "regression", "backend": backend, "ctx": "cpu"}
    model = fit(net, (images, targets), val=test, epochs=15, **options)
    assert evaluate(model, test)["rmse"] == pytest.approx(model.scores["rmse"], rel=1e-2)
    model.trained_on = model.trained_on[:0]  # so that no image is left out as a near-duplicate
    values = np.array([each.values for each in model.predict(test[0])])
    errors, scores = values - test[1], evaluate(model, test, out=tmp_path / "report")
    assert scores["r2"] == pytest.approx(
        np.mean(1 - (errors**2).mean(axis=0) / test[1].var(axis=0)), abs=1e-4
    )
    assert scores["per_target"]["0"]["mae"] == pytest.approx(abs(errors[:, 0]).mean(), rel=1e-3)
    assert scores["r2"] > 0.9
    assert (tmp_path / "report/predictions.png").exists()
    for format in ("symbol", "onnx"):
        np.testing.assert_allclose(
            load(export(model, tmp_path / format, format=format)).predict(test[0][0]).values,
            values[0],
            rtol=1e-3,
        )
    for again in (net, model):
        assert fit(again, (images, targets), val=test, epochs=1, lr=1e-4, **options).scores["r2"] > 0.8


def test_regression_from_a_table_with_a_ridge_head(trained, tmp_path):
    images, targets = create_bars(120)
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    rows = [
        f"{index}.png;{'' if index == 7 else str(height).replace('.', ',')}"
        for index, height in enumerate(targets[:, 1])
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["image;height", *rows]))
    command = [sys.executable, "-m", "senet_gluon"]
    arguments = [
        "train",
        "labels.csv",
        "--objective",
        "regression",
        "--weights",
        trained,
        "--quick",
        "--out",
        "run",
    ]
    assert "R² 0.9" in run_checked(*command, *arguments, cwd=tmp_path).stdout.replace("1.000", "0.9")
    result = json.loads(run_checked(*command, "predict", "run", "7.png", "--json", cwd=tmp_path).stdout)
    assert result["labels"] == ["height"] and result["values"] == pytest.approx([targets[7, 1]], abs=0.02)
    assert report_gates(tmp_path / "run", tmp_path / "labels.csv", tmp_path / "gates").top1 > 0.9
    with pytest.raises(SenetError, match="label_smoothing must be off"):
        train(tmp_path / "labels.csv", objective="regression", label_smoothing=0.1, out=tmp_path / "other")


def test_compare_varies_a_recipe_option_on_signals(tmp_path):
    result = compare(create_tensors(SHAPES[1]), out=tmp_path, vary="schedule=cosine", seeds=1, epochs=1)
    assert [each.name for each in result.variants] == ["baseline", "schedule=cosine"]
    assert json.loads((tmp_path / "schedule=cosine/seed-0/run.json").read_text())["schedule"] == "cosine"
    with pytest.raises(SenetError, match="lr must be above 0"):
        compare(out=tmp_path / "other", vary="lr=-1")


@pytest.mark.parametrize(
    ("name", "millions", "billions"), [("resnet50", 25.6, 3.86), ("se_resnet50", 28.1, 3.87)]
)
def test_complexity_agrees_with_the_paper(name, millions, billions):
    complexity = compute_complexity(get_model(name, variant="original"), mx.nd.zeros((2, 3, 224, 224)))
    assert complexity.parameter_count / 1e6 == pytest.approx(millions, abs=0.05)
    assert complexity.mac_count / 1e9 == pytest.approx(billions, abs=0.015)


class Imperative(gluon.Block):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(x.reshape(x.shape))


def test_complexity_of_any_block():
    body, x = nn.HybridSequential(), mx.nd.zeros((2, 4, 10))
    body.add(
        nn.Conv1D(6, 3, groups=2), nn.BatchNorm(), nn.Conv1DTranspose(2, 2, 2), nn.Dense(5, flatten=False)
    )
    body.initialize()
    body.hybridize()
    body(x)
    expected = (42 + 12 + 26 + 85, 8 * 6 * 6 + 8 * 6 * 4 + 2 * 16 * 5)
    assert compute_complexity(body, x) == compute_complexity(Imperative(body), x) == expected


@pytest.mark.parametrize("is_accelerated", [True, False])
def test_the_gradient_of_a_strided_3d_filter_matches_pytorch(is_accelerated):
    import torch

    x = create_random_tensor(8, 32, 3, 4, 4)
    layer = randomize_parameters(
        (nn.Conv3D if is_accelerated else CONVOLUTIONS[3])(64, 3, 2, 1, use_bias=False), x
    )
    block = accelerate(layer, x) if is_accelerated else layer
    with mx.autograd.record():
        loss = block(x).square().sum()
    loss.backward()
    weight = torch.tensor(layer.weight.data().asnumpy(), requires_grad=True)
    torch.conv3d(torch.tensor(x.asnumpy()), weight, stride=2, padding=1).square().sum().backward()
    assert_close(layer.weight.grad(), weight.grad.numpy())
