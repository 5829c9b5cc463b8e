"""Detectors, U-Nets, several inputs and 1D maps keep working as their owners wrote them."""

import json

import numpy as np
import pytest

from senet_gluon import accelerate, add_se, export, import_gluoncv, record_gates
from senet_gluon.backends.runners import create_onnx_runtime_runner
from senet_gluon.graph.tracing import flatten_outputs, get_named_parameters
from senet_gluon.runtime import gluon, mx, nn
from tests.helpers import (
    FIXTURES,
    assert_close,
    create_random_tensor,
    create_small_network,
    randomize_parameters,
)
from tests.support.equivalence import assert_each_close, outputs_and_gradients
from tests.support.random_networks import create_sequential

X = create_random_tensor(2, 3, 64, 64)


def unit(width, kind=nn.Conv2D):
    return create_sequential(kind(width, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"))


class UNet(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.down, self.bottom, self.up, self.head = unit(8), unit(16), unit(8), nn.Conv2D(2, 1)
        self.pool, self.grow = nn.MaxPool2D(), nn.Conv2DTranspose(8, 2, 2)

    def hybrid_forward(self, F, x):
        skip = self.down(x)
        return self.head(self.up(F.concat(skip, self.grow(self.bottom(self.pool(skip))))))


def ssd():
    net = import_gluoncv().model_zoo.get_model("ssd_512_resnet18_v1_voc", pretrained_base=False)
    box_loss = import_gluoncv().loss.SSDMultiBoxLoss()

    def loss(net):
        classes, boxes, _ = net(X)
        expected = mx.nd.zeros(classes.shape[:2])
        expected[:, 5] = 3
        return box_loss(classes, boxes, expected, mx.nd.ones_like(boxes))[0][0]

    return net, loss


def yolo():
    def loss(net):
        box, label = mx.nd.array([[[8, 8, 40, 50]]] * 2), mx.nd.ones((2, 1, 1))
        with mx.autograd.pause(train_mode=True):
            _, anchors, offsets, maps, *_ = net(X)
            generator = import_gluoncv().model_zoo.yolo.yolo_target.YOLOV3PrefetchTargetGenerator(20)
            targets = generator(X, maps, anchors, offsets, box, label)
        return sum(net(X, box, *targets))

    return import_gluoncv().model_zoo.get_model("yolo3_mobilenet0.25_voc", pretrained_base=False), loss


def unet():
    return UNet(), lambda net: gluon.loss.SoftmaxCrossEntropyLoss(axis=1)(net(X), X[:, 0] > 0)


@pytest.mark.parametrize("make", [ssd, yolo, unet])
def test_the_copy_is_the_users_network_in_both_modes_and_trains_and_exports(make, tmp_path):
    net, loss = make()
    net.initialize()
    gated = add_se(net, X)
    assert type(gated) is type(net) and "AddedGate" in str(gated) and len(record_gates(gated, X)) >= 2
    assert (
        len(gated.collect_params(".*batchnorm").keys()) == len(net.collect_params(".*batchnorm").keys()) > 0
    )
    for scope, x in (
        (mx.autograd.predict_mode, X),
        (mx.autograd.predict_mode, create_random_tensor(1, 3, 96, 128)),
        (mx.autograd.train_mode, X),
    ):
        with scope():
            for actual, expected in zip(flatten_outputs(gated(x)), flatten_outputs(net(x)), strict=True):
                np.testing.assert_allclose(actual.asnumpy(), expected.asnumpy(), rtol=1e-3, atol=1e-3)
    trainer, losses = gluon.Trainer(gated.collect_params(), "adam", {"learning_rate": 3e-4}), []
    for _ in range(5):
        with mx.autograd.record(), mx.autograd.train_mode():
            value = loss(gated)
        value.backward()
        trainer.step(2, ignore_stale_grad=True)
        losses.append(value.sum().asscalar())
    assert losses[-1] < losses[0]
    assert json.loads((export(gated, tmp_path, example=X) / "model.json").read_text())["labels"] == []


def test_a_pyramids_merges_get_no_gates():
    class Pyramid(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.fine, self.coarse, self.head = (
                unit(8),
                create_sequential(nn.Conv2D(8, 3, 2, 1), unit(8)),
                nn.Conv2D(2, 1),
            )

        def hybrid_forward(self, F, x):
            fine = self.fine(x)
            return self.head(fine + F.UpSampling(self.coarse(fine), scale=2, sample_type="nearest"))

    assert list(record_gates(add_se(randomize_parameters(Pyramid(), X), X), X)) == [
        "fine.2.se",
        "coarse.1.2.se",
    ]


def test_a_unet_keeps_a_free_size_in_onnx(tmp_path):
    net, other = add_se(randomize_parameters(UNet(), X), X), create_random_tensor(3, 3, 20, 36)
    run = create_onnx_runtime_runner(
        (export(net, tmp_path, example=X, format="onnx") / "model.onnx").read_bytes()
    )
    assert_close(run(other.asnumpy())[0], net(other))


class TwoInputs(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.images, self.numbers = create_small_network(reduction=None), nn.Dense(3)

    def hybrid_forward(self, F, images, numbers):
        first, second = self.images(images), self.numbers(numbers)
        return first + second, [first, second]


def test_several_inputs_and_nested_outputs(tmp_path):
    inputs, net = (create_random_tensor(4, 3, 8, 8), create_random_tensor(4, 5)), TwoInputs()
    net.initialize(mx.init.Xavier())
    gated = add_se(net, inputs)
    assert [gates.shape for gates in record_gates(gated, inputs).values()] == [(4, 8), (4, 16)]
    fast = accelerate(gated, inputs)
    with mx.autograd.record():
        total, (first, second) = fast(*inputs)
        assert_close(total, net(*inputs)[0])
    assert_close(first + second, total)
    assert not fast.fell_back
    run = create_onnx_runtime_runner(
        (export(gated, tmp_path / "onnx", example=inputs, format="onnx") / "model.onnx").read_bytes()
    )
    for actual, expected in zip(
        run(*(x.asnumpy() for x in inputs)), flatten_outputs(gated(*inputs)), strict=True
    ):
        assert_close(actual, expected)
    assert '"data1"' in (export(gated, tmp_path / "symbol", example=inputs) / "model-symbol.json").read_text()


@pytest.mark.parametrize(("kind", "shape"), [(nn.Conv1D, (4, 3, 12)), (nn.Conv3D, (2, 3, 4, 6, 5))])
def test_1d_and_3d_networks(kind, shape, tmp_path):
    x, net = (
        create_random_tensor(*shape),
        create_sequential(unit(16, kind), kind(16, 3, 2), nn.BatchNorm(), nn.Dense(3)),
    )
    net.initialize(mx.init.Xavier())
    gated = add_se(net, x, reduction=4)
    assert_close(gated(x), net(x))
    assert len(record_gates(gated, x)) == 2
    export(gated, tmp_path, example=x, format="onnx")
    fast = accelerate(gated, x)
    actual = outputs_and_gradients(fast, x)
    gated.cast("float64")
    assert_each_close(actual, outputs_and_gradients(gated, x.astype("float64")))
    assert not fast.fell_back


def test_parameter_files_from_release_0_1_still_load():
    stored, x = FIXTURES / "release_0_1", create_random_tensor(2, 3, 8, 8)
    gated = add_se(randomize_parameters(create_small_network(reduction=None), x), x, 4)
    gated.load_parameters(str(stored / "add_se.params"))
    assert_close(gated(x), json.loads((stored / "add_se.json").read_text()))
    assert "features.3.0.bn2.batchnorm.se.1.weight" in get_named_parameters(gated)
