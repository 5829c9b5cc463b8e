"""Training on smaller images first."""

import numpy as np
import pytest

from senet_gluon import Callback, Preprocessing, SenetError, SEResidual, fit
from senet_gluon.data.progressive_resizing import ProgressiveResizing
from senet_gluon.runtime import gluon, nn
from tests.helpers import create_color_dataset
from tests.support.random_networks import create_sequential


def pooled_net():
    return create_sequential(nn.Conv2D(8, 3, 2), SEResidual(8), nn.GlobalAvgPool2D(), nn.Dense(3))


def weights(model):
    return model.weights.get_graph().get_parameters()


@pytest.mark.parametrize(
    ("full", "first_size", "expected"),
    [
        ((224, 224), 0.3, [(64, 64), (96, 96), (160, 160), (224, 224)]),
        ((32, 32), 0.5, [(16, 16), (20, 20), (24, 24), (32, 32)]),
        ((12, 400), 0.3, [(12, 128), (12, 192), (12, 256), (12, 400)]),
    ],
)
def test_sizes_grow_to_the_full_one_and_never_vanish(full, first_size, expected):
    stages = ProgressiveResizing(Preprocessing(*full, (0,), (1,)), first_size, epochs=5).list_stages()
    assert [(stage.height, stage.width) for stage in stages] == expected


def test_a_run_trains_on_each_size_and_validates_on_the_full_one():
    net, data, sides = pooled_net(), create_color_dataset(80, 32), []
    net.register_forward_pre_hook(lambda _, inputs: sides.append(getattr(inputs[0], "shape", [0] * 4)))
    fit(
        net,
        data,
        val=create_color_dataset(7, 32, seed=1),
        epochs=2,
        batch_size=8,
        first_size=0.5,
        accelerate=False,
    )
    assert [shape[2] for shape in sides if shape[0] == 8] == [16] * 5 + [20] * 6 + [24] * 5 + [32] * 4
    assert {shape[2] for shape in sides if shape[0] == 7} == {32}


def test_a_resumed_run_grows_at_the_same_steps(tmp_path):
    options = {"epochs": 4, "batch_size": 8, "first_size": 0.5, "ctx": "cpu"}
    expected = weights(fit(pooled_net(), create_color_dataset(24, 32), **options))

    def crash(run):
        if run.epoch == 2:
            raise OSError

    with pytest.raises(OSError):
        fit(pooled_net(), create_color_dataset(24, 32), out=tmp_path, callbacks=[crash], **options)
    actual = weights(fit(pooled_net(), create_color_dataset(24, 32), out=tmp_path, resume=True, **options))
    assert all(np.array_equal(actual[name], expected[name]) for name in expected)


def test_what_needs_one_size_is_named():
    images, labels = create_color_dataset(16, 32)
    loader = gluon.data.DataLoader(gluon.data.ArrayDataset(images, labels), 8)
    for net, data, options, reason in [
        (create_sequential(nn.Conv2D(4, 3), nn.Dense(3)), (images, labels), {}, "smaller images"),
        (pooled_net(), loader, {}, "DataLoader"),
        (pooled_net(), (images, labels), {"focus": 2}, "focus"),
        (pooled_net(), (images, labels), {"freeze": "backbone"}, "frozen"),
    ]:
        with pytest.raises(SenetError, match=f"first_size must be 1.*{reason}"):
            fit(net, data, epochs=1, first_size=0.5, **options)


@pytest.mark.parametrize(
    ("build", "first_size", "epochs"),
    [(pooled_net, 0.3, 45), (lambda: create_sequential(nn.Conv2D(4, 3, 8), nn.Dense(3)), 1, 30)],
)
def test_large_images_grow_by_default_if_the_network_allows(build, first_size, epochs):
    class First(Callback):
        def after_step(self, run):
            self.recipe = run.recipe
            return True

    fit(build(), create_color_dataset(900, 66), callbacks=[first := First()], flip=False)
    assert (first.recipe.first_size, first.recipe.epochs) == (first_size, epochs)
