"""An incorrect pass or an untraceable block causes a fallback, never an incorrect result."""

import random

import numpy as np
import pytest

from senet_gluon import Attention, accelerate, evaluate, fit, get_model, load
from senet_gluon.equivalence import GRADIENTS, find_mismatch
from senet_gluon.graph import ir
from senet_gluon.graph.ir import op
from senet_gluon.graph.passes import pipelines
from senet_gluon.graph.tracing import trace_structure
from senet_gluon.runtime import mx, nn
from tests.helpers import (
    assert_close,
    assert_same_weights,
    create_color_dataset,
    create_random_tensor,
    create_small_network,
    randomize_parameters,
    replace_sigmoid_with_softsign,
)
from tests.support.equivalence import assert_each_close, outputs_and_gradients, wrap_classifier
from tests.support.networks import build
from tests.support.random_networks import create_sequential


def halve_one_gradient(graph):
    """The outputs stay the same, and so does every gradient but that of one small bias."""
    node = next(node for node in graph.sort_topologically() if node.name == "features.4.0.weight.1.bias")
    bias = node.clone()
    half = op("_mul_scalar", "half", bias, scalar=0.5)
    node.replace_with(op("elemwise_add", "", half, op("BlockGrad", "other half", half)))
    node.name = "halved"


def crash(graph):
    graph.outputs = [op("no_such_operator", "x", *graph.outputs)]


@pytest.mark.parametrize("faulty", [replace_sigmoid_with_softsign, halve_one_gradient, crash])
@pytest.mark.fallback(1)
def test_a_wrong_training_pass_is_caught(faulty, monkeypatch, caplog):
    monkeypatch.setattr(pipelines, "CPU_TRAINING", (*pipelines.CPU_TRAINING, faulty))
    (net, x), (reference_net, _) = build("blog"), build("blog")
    fast = accelerate(reference_net, x)
    for batch in (x, x[:3], x):
        assert_each_close(outputs_and_gradients(fast, batch), outputs_and_gradients(net, batch), 1e-5)


@pytest.mark.fallback(1)
@pytest.mark.parametrize("faulty", [replace_sigmoid_with_softsign, halve_one_gradient])
def test_a_faulty_pass_is_caught_at_a_reduced_batch_size(faulty, monkeypatch, caplog):
    monkeypatch.setattr(ir, "_VERIFICATION_MACS", 1)
    monkeypatch.setattr(pipelines, "CPU_TRAINING", (*pipelines.CPU_TRAINING, faulty))
    net, x = build("blog")
    assert ir.reduce_batch_size(trace_structure(net, x.shape)).input_shape[0] == 2 < len(x)
    outputs_and_gradients(accelerate(net, x), x)
    assert "is off by" in caplog.text


@pytest.mark.parametrize("seed", range(5))
def test_gradient_check_tolerates_relu_sign_flip(seed):
    mx.random.seed(seed)
    net, x = get_model("se_resnet20", classes=3), mx.nd.ones((8, 3, 32, 32))
    net.initialize(mx.init.MSRAPrelu())
    fast = accelerate(net, x)
    with mx.autograd.record():
        fast(x)
    assert not fast.fell_back


@pytest.mark.fallback(1)
def test_a_wrong_gradient_is_caught_behind_a_layer_that_starts_at_zero(monkeypatch):
    monkeypatch.setattr(pipelines, "CPU_TRAINING", (halve_one_gradient,))
    net, x = build("blog")
    net.features[4][0].weight[3].weight.data()[:] = 0
    fast = accelerate(net, x)
    outputs_and_gradients(fast, x)
    assert fast.fell_back


@pytest.mark.parametrize("faulty", [replace_sigmoid_with_softsign, crash])
@pytest.mark.fallback(1)
def test_a_wrong_prediction_pass_is_caught(faulty, monkeypatch, caplog):
    monkeypatch.setattr(pipelines, "PREDICTION", (*pipelines.PREDICTION, faulty))
    net, x = build("ours")
    model = wrap_classifier(net, x.shape)
    for batch in (x, x[:1]):
        assert_close(model.logits(batch), net(batch))


def test_the_check_leaves_weights_statistics_and_random_streams_alone():
    def after_one_step(use_acceleration):
        x = create_random_tensor(4, 3, 8, 8)
        net = randomize_parameters(
            create_sequential(nn.Conv2D(16, 3), nn.Dropout(0.3), create_small_network()), x
        )
        for seed in (mx.random.seed, np.random.seed, random.seed):
            seed(1)
        with mx.autograd.record():
            y = (accelerate(net, x) if use_acceleration else net)(x)
        y.backward()
        mx.nd.waitall()
        draws = mx.nd.random.uniform().asscalar(), np.random.rand(), random.random()
        return net, draws

    (fast, fast_draws), (plain, plain_draws) = after_one_step(True), after_one_step(False)
    assert_same_weights(fast, plain, 1e-6)
    assert fast_draws == plain_draws


@pytest.mark.parametrize(
    ("base", "draw_uniform"),
    [
        (nn.Block, lambda block: random.random()),
        (nn.HybridBlock, lambda block: np.random.rand()),
        (nn.HybridBlock, lambda block: block.generator.random()),
    ],
)
@pytest.mark.parametrize("use_acceleration", [True, False])
@pytest.mark.fallback
def test_stochastic_depth_trains_every_block_and_saves(base, draw_uniform, use_acceleration, tmp_path):
    class StochasticDepth(base):
        def __init__(self, seed):
            super().__init__()
            self.branch = create_sequential(nn.Conv2D(8, 3, padding=1), nn.BatchNorm())
            self.generator = np.random.default_rng(seed)

        def hybrid_forward(self, F, x):
            if mx.autograd.is_training():
                return x if draw_uniform(self) < 0.5 else x + self.branch(x)
            return x + 0.5 * self.branch(x)

    if base is nn.Block:
        StochasticDepth.forward = lambda self, x: self.hybrid_forward(mx.nd, x)
    blocks, net, data = (
        [StochasticDepth(seed) for seed in range(6)],
        nn.Sequential(),
        create_color_dataset(48, 8),
    )
    net.add(nn.Conv2D(8, 3), *blocks, nn.GlobalAvgPool2D(), nn.Dense(3))
    model = fit(net, data, epochs=4, batch_size=8, accelerate=use_acceleration, ctx="cpu", out=tmp_path)
    assert all((block.branch[1].running_var.data().asnumpy() != 1).all() for block in blocks)
    inputs = model.preprocessing.normalise(data[0])
    assert_close(load(tmp_path).logits(inputs), net(mx.nd.array(inputs)))


@pytest.mark.parametrize("base", [nn.Block, nn.HybridBlock])
@pytest.mark.fallback
def test_a_block_that_broadcasts_with_a_star_trains_and_saves(base, tmp_path):
    class Starred(base):
        def __init__(self):
            super().__init__()
            self.gate = Attention(8)

        def hybrid_forward(self, F, x):
            return x * self.gate(x).reshape((0, 0, 1, 1))

    if base is nn.Block:
        Starred.forward = lambda self, x: self.hybrid_forward(mx.nd, x)
    net = nn.Sequential()
    net.add(nn.Conv2D(8, 3), Starred(), nn.GlobalAvgPool2D(), nn.Dense(3))
    fit(net, create_color_dataset(48), epochs=6, batch_size=8, ctx="cpu", out=tmp_path)
    assert evaluate(tmp_path, create_color_dataset(30, seed=1))["top1"] > 0.9


@pytest.mark.fallback(1)
def test_a_block_that_treats_symbols_differently_runs_unoptimized(caplog):
    x = create_random_tensor(2, 3, 8, 8)
    mode_dependent = nn.HybridLambda(lambda F, x: x if F is mx.nd else 2 * x)
    net = randomize_parameters(create_sequential(nn.Conv2D(4, 3), mode_dependent, nn.Dense(3)), x)
    assert_close(wrap_classifier(net, x.shape).logits(x), net(x))
    assert_close(accelerate(net, x)(x), net(x))
    assert "other results when hybridized" in caplog.text


@pytest.mark.parametrize(("error", "is_mismatch"), [(1e-7, False), (1e-4, True)])
def test_a_zero_gradient_may_have_a_constant_rounding_error(error, is_mismatch):
    expected = {"weight": np.ones((4, 4), "f"), "bias": np.full(4, error, "f")}
    actual = expected | {"bias": np.zeros(4, "f")}
    mismatch = find_mismatch([actual], lambda x: expected, [np.ones(1, "f")], GRADIENTS)
    assert (mismatch is not None) == is_mismatch
