import json

import numpy as np
import pytest

from senet_gluon import SenetError, add_se, evaluate, fit, load, load_data
from senet_gluon.backends.mxnet.training import MxnetTrainingBackend
from senet_gluon.backends.protocol import TrainingBatch
from senet_gluon.backends.task import partition_parameters
from senet_gluon.devices import resolve_devices
from senet_gluon.muon import Muon, ParameterGroup
from senet_gluon.runtime import gluon, mx, nn
from tests.helpers import (
    assert_close,
    assert_same_weights,
    create_color_dataset,
    create_random_tensor,
    create_small_network,
    create_training_task,
    get_parameter_values,
    randomize_parameters,
)

QUICK = {"epochs": 10, "batch_size": 8, "ctx": "cpu"}
IMAGES, LABELS = create_color_dataset(48)
DATASET = gluon.data.ArrayDataset(mx.nd.array(IMAGES, dtype="uint8"), LABELS)
TENSORS = DATASET.transform_first(gluon.data.vision.transforms.ToTensor())
SOURCES = {
    "arrays": (IMAGES, LABELS),
    "NCHW NDArrays": (mx.nd.array(IMAGES.transpose(0, 3, 1, 2), dtype="uint8"), mx.nd.array(LABELS)),
    "load_data": load_data((IMAGES, LABELS)),
    "dataset": DATASET,
    "tensor dataset": TENSORS,
    "loader": gluon.data.DataLoader(TENSORS, 8, shuffle=True),
}


@pytest.mark.parametrize("source", SOURCES)
def test_learns_from_each_kind_of_data_and_predicts_on_images(source):
    model = fit(create_small_network(), SOURCES[source], **QUICK)
    assert evaluate(model, create_color_dataset(30, seed=1))["top1"] > 0.9


def test_the_default_model_learns_the_sample_and_leaves_its_records(trained):
    rows = [json.loads(line) for line in (trained / "metrics.jsonl").read_text().splitlines()]
    assert [row["epoch"] for row in rows] == [1, 2] and rows[1]["val_top1"] > 0.8
    assert evaluate(trained)["top1"] == pytest.approx(rows[1]["val_top1"], abs=0.002)
    assert (trained / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.fallback(1)
def test_a_network_that_cannot_be_hybridized_trains_but_is_not_saved(tmp_path):
    class Imperative(nn.Block):
        def __init__(self):
            super().__init__()
            self.dense, self.unused = nn.Dense(3), nn.Dense(2, in_units=2)

        def forward(self, x):
            return self.dense(x.reshape((x.shape[0], 3, -1)).mean(axis=2))

    assert evaluate(fit(Imperative(), (IMAGES, LABELS), **QUICK), (IMAGES, LABELS))["top1"] > 0.9
    with pytest.raises(SenetError, match="not saved"):
        fit(Imperative(), (IMAGES, LABELS), out=tmp_path, **QUICK)


def test_an_add_se_result_trains_saves_and_loads(tmp_path):
    x = create_random_tensor(1, 3, 12, 12)
    model = fit(
        add_se(randomize_parameters(create_small_network(reduction=None), x), x),
        (IMAGES, LABELS),
        out=tmp_path,
        **QUICK,
    )
    assert_close(load(tmp_path).net(x), model.net(x))
    assert evaluate(tmp_path, (IMAGES, LABELS))["top1"] > 0.9


def test_tensors_of_unknown_preprocessing_reject_images():
    model = fit(create_small_network(), (create_random_tensor(8, 3, 12, 12), LABELS[:8]), epochs=1, ctx="cpu")
    assert model.logits(create_random_tensor(2, 3, 12, 12)).shape == (2, 3)
    with pytest.raises(SenetError, match="preprocessing="):
        model.predict(IMAGES[0])


def test_one_seed_fixes_the_run():
    first, second, other = (
        fit(create_small_network(), (IMAGES, LABELS), seed=seed, **QUICK).net for seed in (1, 1, 2)
    )
    assert_same_weights(first, second)
    assert (
        get_parameter_values(first)["output.weight"] != get_parameter_values(other)["output.weight"]
    ).all()


@pytest.mark.parametrize(("ctx", "batch_size"), [("cpu", 5), ("cpu:0,1", 4), ("cpu:0,1,2", 12)])
def test_each_validation_image_counts_once(ctx, batch_size, caplog):
    val = create_color_dataset(13, seed=1)
    model = fit(create_small_network(), (IMAGES, LABELS), val=val, epochs=1, batch_size=batch_size, ctx=ctx)
    assert model.history[0]["val_count"] == 13 and "Training on cpu(0)" in caplog.text
    assert model.history[0]["val_loss"] == pytest.approx(evaluate(model, val)["loss"], rel=1e-4)


def test_several_devices_give_the_gradient_of_one_batch_even_when_some_are_idle():
    def gradients(contexts, sizes):
        net = randomize_parameters(
            create_small_network(norm_layer=nn.InstanceNorm), create_random_tensor(1, 3, 8, 8)
        )
        net.collect_params().reset_ctx(contexts)
        backend = MxnetTrainingBackend(create_training_task(net, (8, 3, 8, 8), contexts=contexts))
        for size in sizes:
            inputs = create_random_tensor(size, 3, 8, 8, seed=size).asnumpy()
            backend.run_step(TrainingBatch(inputs, np.eye(3)[LABELS[:size]], None), 0.05, 0)
            yield np.concatenate(
                [p.grad(contexts[-1]).asnumpy().ravel() for p in partition_parameters(net)[0].values()]
            )

    sizes = [7, 1, 2, *np.random.default_rng(0).integers(1, 9, 5).tolist()]
    for one, many in zip(
        gradients(resolve_devices("cpu"), sizes), gradients(resolve_devices("cpu:0,1,2"), sizes), strict=True
    ):
        assert_close(many, one, 1e-3)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((IMAGES, LABELS + 1), {}, "label 3, which is out of range"),
        ((IMAGES, LABELS - 1), {}, "label -1"),
        ((IMAGES, LABELS[1:]), {}, "48 images and 47 labels"),
        ((IMAGES / 255, LABELS), {}, "CHW"),
        (gluon.data.DataLoader(gluon.data.ArrayDataset(IMAGES, np.arange(48) // 8), 8), {}, "label 5"),
        ((IMAGES, LABELS), {"epoch": 3}, "Unknown option epoch"),
        ((IMAGES, LABELS), {"lr": -1}, "lr must be above 0"),
        ((IMAGES, LABELS), {"ctx": "gpu:99"}, r"no gpu\(99\).*--device cpu"),
        ((IMAGES, LABELS), {"ctx": "tpu"}, "Unknown device"),
    ],
)
def test_invalid_arguments_are_named(data, options, message):
    with pytest.raises(SenetError, match=message):
        fit(create_small_network(), data, **QUICK | options)


@pytest.mark.parametrize("shape", [(8, 16, 3, 3), (32, 8, 1, 1)])
def test_muon_steps_along_the_orthogonalized_gradient(shape):
    grad, weight = create_random_tensor(*shape), mx.nd.zeros(shape)
    optimizer = mx.optimizer.create("muon", learning_rate=1, conv_rate=1)
    optimizer.update(0, weight, grad, optimizer.create_state(0, weight))
    left, values, right = np.linalg.svd(grad.asnumpy().reshape(shape[0], -1), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert_close(-weight.reshape((shape[0], -1)), (left * values) @ right, 1e-3)


def test_pretrained_filters_move_by_the_same_fraction_at_any_scale():
    shares = []
    for scale in (0.01, 10):
        start, optimizer = (
            scale * create_random_tensor(8, 8, 3, 3),
            Muon(learning_rate=0.1, conv_decay=0, pretrained=True),
        )
        weight = start.copy()
        optimizer.update(0, weight, mx.nd.sin(mx.nd.arange(576) ** 2).reshape(start.shape), 0 * start)
        shares.append(((weight - start).norm() / start.norm()).asscalar())
    assert shares[0] == pytest.approx(shares[1], rel=1e-3) and shares[0] == pytest.approx(0.025, rel=0.3)


def test_gates_take_their_own_rate_and_no_decay():
    optimizer, moved = (
        Muon(learning_rate=0.1, wd=0.1, momentum=0, gate_rate=10, parameter_groups={0: ParameterGroup.GATE}),
        [],
    )
    for index in (0, 1):
        weight = mx.nd.ones((2, 2))
        optimizer.update(index, weight, mx.nd.ones((2, 2)), mx.nd.zeros((2, 2)))
        moved.append(1 - weight[0, 0].asscalar())
    assert moved == pytest.approx([1, 0.11])


def test_only_weights_decay():
    optimizer = Muon(learning_rate=0.1, wd=0.1)
    for index, (shape, decays) in enumerate([((4,), False), ((4, 4), True), ((8, 8, 3, 3), True)]):
        weight = mx.nd.ones(shape)
        optimizer.update(index, weight, mx.nd.zeros(shape), mx.nd.zeros(shape))
        assert (weight.asnumpy() < 1).all() == decays


def test_norm_rate_speeds_up_batch_norm_and_nothing_else():
    def moved(norm_rate):
        net = randomize_parameters(create_small_network(), create_random_tensor(1, 3, 12, 12))
        before = get_parameter_values(net)
        fit(net, create_color_dataset(16), epochs=1, flip=False, norm_rate=norm_rate, ctx="cpu")  # one step
        return {name: value - before[name] for name, value in get_parameter_values(net).items()}

    slow, fast = moved(1), moved(8)
    for name in slow:
        factor = 8 if name.endswith(("gamma", "beta")) else 1
        np.testing.assert_allclose(fast[name], factor * slow[name], atol=1e-5)
